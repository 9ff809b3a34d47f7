"""The PyTorch modules that are exported, with seeded weights."""

import torch
from torch import nn


def normalised_convolution(inputs, outputs, size, stride):
    norm = nn.BatchNorm2d(outputs)
    nn.init.normal_(norm.bias, std=0.1)
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), norm)


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.first = normalised_convolution(inputs, outputs, 3, stride)
        self.second = normalised_convolution(outputs, outputs, 3, 1)
        self.skip = nn.Identity() if stride == 1 else normalised_convolution(inputs, outputs, 1, stride)

    def forward(self, x):
        return (self.second(self.first(x).relu()) + self.skip(x)).relu()


class ResNet18(nn.Sequential):
    def __init__(self):
        widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
        stem = normalised_convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
        head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)
        super().__init__(*stem, *map(Residual, widths, widths[1:]), *head)


class VisionTransformer(nn.Module):
    """ViT-Ti/16."""

    def __init__(self, width=192, heads=3, depth=12):
        super().__init__()
        self.patches = nn.Conv2d(3, width, 16, 16)
        self.token, self.positions = (nn.Parameter(torch.randn(1, count, width) / 50) for count in (1, 197))
        options = {"activation": "gelu", "batch_first": True, "norm_first": True}
        layers = [nn.TransformerEncoderLayer(width, heads, 4 * width, **options) for _ in range(depth)]
        self.encoder = nn.Sequential(*layers, nn.LayerNorm(width))
        self.head = nn.Linear(width, 1000)

    def forward(self, x):
        tokens = torch.cat([self.token.expand(x.shape[0], -1, -1), self.patches(x).flatten(2).transpose(1, 2)], 1)
        return self.head(self.encoder(tokens + self.positions)[:, 0])


class Tagger(nn.Module):
    """Two LSTM layers, and scores for each step."""

    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(64, 128, 2, batch_first=True), nn.Linear(128, 10)

    def forward(self, x):
        return self.head(self.lstm(x)[0])


NETWORKS = {"resnet18": ResNet18, "vit": VisionTransformer, "lstm": Tagger}


def export(network, shape, axes, dynamo, file):
    """Writes the module of that name. `axes` names the input's open axes by their places."""
    torch.manual_seed(0)
    # torch.export takes an example's extent of 1 for a constant.
    example = torch.randn([max(size, 2) for size in shape])
    options = {"dynamic_shapes": (axes,)} if dynamo else {"dynamic_axes": {"x": axes}}
    module = NETWORKS[network]().eval()
    torch.onnx.export(module, (example,), file, input_names=["x"], dynamo=dynamo, verbose=False, **options)
