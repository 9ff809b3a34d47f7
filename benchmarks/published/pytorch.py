"""ResNet-18, a ViT and an LSTM, by both of PyTorch's exporters, with open batch and sequence axes."""

from functools import partial
from typing import NamedTuple

import numpy as np

from benchmarks.published.case import Case


class Axis(NamedTuple):
    name: str
    size: int
    bound: int


SHAPES = {
    "resnet18": [Axis("batch", 1, 4), 3, 224, 224],
    "vit": [Axis("batch", 1, 4), 3, 224, 224],
    "lstm": [Axis("batch", 1, 8), Axis("steps", 50, 200), 64],
}


def exported(network, shape, dynamo, folder):
    axes = {place: axis for place, axis in enumerate(shape) if isinstance(axis, Axis)}
    sizes = [getattr(axis, "size", axis) for axis in shape]
    if not (file := folder / "model.onnx").exists():
        from benchmarks.published import torch_networks  # PyTorch takes seconds to import

        torch_networks.export(network, sizes, {place: axis.name for place, axis in axes.items()}, dynamo, file)
    return Case(
        file,
        {"x": np.random.default_rng(0).standard_normal(sizes, np.float32)},
        flags=" ".join(f"--dim {axis.name}=1..{axis.bound}" for axis in axes.values()),
        fixed_flags=" ".join(f"--dim {axis.name}={axis.size}" for axis in axes.values()),
    )


MODELS = {
    f"{name}_{exporter}": partial(exported, name, shape, exporter == "dynamo")
    for name, shape in SHAPES.items()
    for exporter in ("dynamo", "torchscript")
}
