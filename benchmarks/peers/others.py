"""Writes models that no pass was tuned on, with seeded weights: python -m benchmarks.peers.others FOLDER"""

from itertools import pairwise
from pathlib import Path

import onnx
import torch
from torch import nn
from torch.nn import functional

from benchmarks.measuring import command_line


def unit(inputs, outputs, size=3, stride=1, groups=1, activation=nn.ReLU):
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    nn.init.kaiming_normal_(convolution.weight)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), activation())


def classifier(width):
    return nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 100)


class Joined(nn.Module):
    """`join` of the results of some branches."""

    def __init__(self, join, *branches):
        super().__init__()
        self.join, self.branches = join, nn.ModuleList(branches)

    def forward(self, x):
        return self.join(*(branch(x) for branch in self.branches))


def stacked(*branches):
    return Joined(lambda *parts: torch.cat(parts, 1), *branches)


def residual(*layers):
    return Joined(torch.add, nn.Identity(), nn.Sequential(*layers))


def odd_vgg():
    widths = [3, 21, 45, 91, 150]
    stages = [(unit(a, b), unit(b, b), nn.MaxPool2d(2)) for a, b in pairwise(widths)]
    return nn.Sequential(*(layer for stage in stages for layer in stage), *classifier(150)), (8, 3, 50, 50)


def densenet():
    layers, width = [unit(3, 48, 7, 2), nn.MaxPool2d(3, 2, 1)], 48
    for depth in (4, 6, 8):
        for _ in range(depth):
            grown = nn.Sequential(nn.BatchNorm2d(width), nn.ReLU(), unit(width, 96, 1), unit(96, 24))
            layers.append(stacked(nn.Identity(), grown))
            width += 24
        layers += [unit(width, width := width // 2, 1), nn.AvgPool2d(2)]
    return nn.Sequential(*layers, *classifier(width)), (1, 3, 160, 160)


def efficientnet():
    def block(inputs, outputs, size, stride):
        wide = 4 * inputs
        gate = nn.AdaptiveAvgPool2d(1), nn.Conv2d(wide, inputs // 4, 1), nn.SiLU(), nn.Conv2d(inputs // 4, wide, 1)
        layers = unit(inputs, wide, 1, activation=nn.SiLU), unit(wide, wide, size, stride, wide, nn.SiLU)
        layers += (
            Joined(torch.mul, nn.Identity(), nn.Sequential(*gate, nn.Sigmoid())),
            unit(wide, outputs, 1, activation=nn.Identity),
        )
        return residual(*layers) if inputs == outputs else nn.Sequential(*layers)

    stages = [(16, 24, 3), (24, 40, 5), (40, 80, 3), (80, 112, 5)]
    blocks = [each for a, b, size in stages for each in (block(a, b, size, 2), block(b, b, size, 1))]
    return nn.Sequential(unit(3, 16, 3, 2, activation=nn.SiLU), *blocks, *classifier(112)), (1, 3, 224, 224)


def inception():
    def block(inputs, n):
        towers = [nn.Sequential(unit(inputs, 3 * n, 1), unit(3 * n, 4 * n, size)) for size in (3, 5)]
        return stacked(unit(inputs, 4 * n, 1), *towers, nn.Sequential(nn.MaxPool2d(3, 1, 1), unit(inputs, 2 * n, 1)))

    blocks = block(64, 10), block(140, 14), nn.MaxPool2d(3, 2), block(196, 22), block(308, 26)
    network = nn.Sequential(unit(3, 32, 3, 2), unit(32, 64), nn.MaxPool2d(3, 2), *blocks, *classifier(364))
    return network, (1, 3, 149, 149)


def unet():
    def level(width, depth):
        if not depth:
            return unit(width, width)
        up = nn.ConvTranspose2d(2 * width, width, 2, 2)
        below = nn.Sequential(nn.MaxPool2d(2), unit(width, 2 * width), level(2 * width, depth - 1), up)
        return nn.Sequential(unit(width, width), stacked(nn.Identity(), below), unit(2 * width, width))

    return nn.Sequential(unit(1, 20), level(20, 3), nn.Conv2d(20, 3, 1)), (1, 1, 128, 128)


class _ConvNeXtBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.mix, self.norm = nn.Conv2d(width, width, 7, padding=3, groups=width), nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(functional.gelu(self.up(self.norm(self.mix(x).permute(0, 2, 3, 1))))).permute(0, 3, 1, 2)


def convnext():
    stages = [
        (nn.Conv2d(a, b, n, n), _ConvNeXtBlock(b), _ConvNeXtBlock(b))
        for a, b, n in [(3, 40, 4), (40, 80, 2), (80, 160, 2)]
    ]
    return nn.Sequential(*(layer for stage in stages for layer in stage), *classifier(160)), (8, 3, 96, 96)


def encoder():
    layers = [nn.TransformerEncoderLayer(200, 5, 520, batch_first=True) for _ in range(3)]
    return nn.Sequential(*layers), (8, 75, 200)


def write(make, folder):
    torch.manual_seed(0)
    (module, shape), data = make(), folder / "test_data_set_0"
    data.mkdir(parents=True, exist_ok=True)
    example = torch.randn(shape)
    torch.onnx.export(module.eval(), (example,), folder / "model.onnx", input_names=["x"], dynamo=False)
    for name, tensor in (("input_0", example), ("output_0", module(example).detach())):
        onnx.save_tensor(onnx.numpy_helper.from_array(tensor.numpy()), data / f"{name}.pb")


def main():
    parser = command_line(__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    for make in (odd_vgg, densenet, efficientnet, inception, unet, convnext, encoder):
        write(make, folder / make.__name__)


if __name__ == "__main__":
    main()
