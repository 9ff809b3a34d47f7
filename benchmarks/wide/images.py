"""Classification, segmentation, detection and diffusion: published architectures with seeded weights."""

import diffusers
import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torchvision import models

from benchmarks.wide.exporting import Calling, exported, normal, with_statistics


def classifier(name, batch=1):
    return exported(with_statistics(models.get_model(name), normal(2, 3, 224, 224)), {"x": normal(batch, 3, 224, 224)})


def segmenter(name, bound=None):
    network = with_statistics(models.get_model(name, weights_backbone=None), normal(2, 3, 256, 256))
    module, feeds = Calling(network, lambda network, x: network(x)["out"]), {"x": normal(1, 3, 320, 320)}
    if bound is None:
        return exported(module, feeds)
    flags = f"--dim height=32..{bound} --dim width=32..{bound}"
    return exported(module, feeds, flags, dynamic_axes={"x": {2: "height", 3: "width"}})


def faster_rcnn():
    network = models.get_model("fasterrcnn_mobilenet_v3_large_320_fpn", weights_backbone=None, box_score_thresh=0.012)
    with_statistics(network.backbone, normal(2, 3, 320, 320))
    image = np.random.default_rng(0).random((3, 320, 320), np.float32)
    module = Calling(network, lambda network, x: tuple(network([x])[0].values()))
    return exported(module, {"x": image}, "--max-extent 8192 --open-outputs")


def ssdlite():
    """Up to its boxes and scores, as it is exported for runtimes that suppress overlaps themselves."""
    network = models.get_model("ssdlite320_mobilenet_v3_large", weights_backbone=None)
    module = Calling(network, lambda network, x: tuple(network.head(list(network.backbone(x).values())).values()))
    return exported(with_statistics(module, normal(4, 3, 320, 320)), {"x": normal(1, 3, 320, 320)})


def upsampling_head():
    module = nn.Sequential(nn.Conv2d(128, 21, 1), nn.Upsample(scale_factor=8, mode="bilinear"))
    return exported(module, {"x": normal(1, 128, 64, 64)})


def box_head():
    return exported(nn.Linear(9216, 1024), {"x": normal(200, 9216)})


def flow_warp():
    """One level of an optical flow network: it predicts a flow, and warps the features by it."""

    def warp(predict, features, grid):
        return functional.grid_sample(features, grid + predict(features).permute(0, 2, 3, 1) / 8, align_corners=False)

    grid = np.float32(np.stack(np.meshgrid(np.linspace(-1, 1, 128), np.linspace(-1, 1, 96)), -1))[None]
    return exported(Calling(nn.Conv2d(32, 2, 3, padding=1), warp), {"x": normal(1, 32, 96, 128), "grid": grid})


def diffusion_unet():
    blocks = {"down_block_types": ["DownBlock2D"] * 2 + ["AttnDownBlock2D"], "block_out_channels": [64, 128, 128]}
    network = diffusers.UNet2DModel(up_block_types=["AttnUpBlock2D"] + ["UpBlock2D"] * 2, layers_per_block=1, **blocks)
    module = Calling(network, lambda network, x, time: network(x, time).sample)
    return exported(module, {"x": normal(1, 3, 64, 64), "time": np.float32([500])})


def latent_decoder():
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 3, "up_block_types": ["UpDecoderBlock2D"] * 3}
    network = diffusers.AutoencoderKL(block_out_channels=[32, 64, 128], **blocks)
    return exported(Calling(network, lambda network, z: network.decode(z).sample), {"z": normal(1, 4, 32, 32)})


def graph_network():
    """Three layers that add each edge's message to the node at its end."""

    def propagate(layers, x, sources, ends):
        for layer in layers:
            messages = layer(x)[sources]
            x = torch.zeros_like(x).scatter_add(0, ends[:, None].expand_as(messages), messages).relu()
        return x

    sources, ends = np.random.default_rng(0).integers(0, 2708, (2, 10556))
    layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(3))
    return exported(Calling(layers, propagate), {"x": normal(2708, 64), "sources": sources, "ends": ends})
