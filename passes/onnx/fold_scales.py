"""The `fold-scales` pass."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from onnx_strata.dialects.core import constant_of, nodes_of
from onnx_strata.dialects.onnx import OnnxOp, is_op, onnx_op
from onnx_strata.dialects.settings import Settings
from onnx_strata.dialects.types import tensor_type
from onnx_strata.passes.base import Pass, erase, erase_dead, insert_before, replace
from onnx_strata.passes.onnx.affine import Affine, as_affine, constant_before


@dataclass(frozen=True)
class FoldScales(Pass):
    """Moves a scale, a shift or a BatchNormalization per output channel into the weights and bias before it.

    That is after Conv, ConvTranspose, Gemm and MatMul. It reassociates, so it does nothing under `--strict-float`.
    """

    name = "fold-scales"
    levels = ("onnx",)

    def run(self, module: ModuleOp) -> None:
        if Settings.of(module).strict_float:
            return
        for op in list(module.walk()):
            if (affine := as_affine(op)) is not None and affine.source.has_one_use():
                _fold(op, affine)
        erase_dead(module)


def _per_channel(array: Any, axis: int, shape: tuple[Any, ...]) -> Any:
    """One value per channel, or None if the array varies along another axis."""
    padded = (1,) * (len(shape) - array.ndim) + array.shape
    return np.broadcast_to(array.reshape(-1), shape[axis]) if array.size == padded[axis] else None


def _scaled_weight(layer: OnnxOp, weight: Any, scale: Any) -> Any:
    if layer.op_type == "ConvTranspose":  # [C, M / group, ...]
        group = layer.attr("group", 1)
        factors = np.repeat(scale.reshape(group, -1), len(weight) // group, axis=0)
        return weight * factors.reshape(*factors.shape, *[1] * (weight.ndim - 2))
    filters_first = layer.op_type == "Conv" or layer.attr("transB", 0)
    return weight * (scale.reshape(-1, *[1] * (weight.ndim - 1)) if filters_first else scale)


def _fold(op: Operation, affine: Affine) -> None:
    layer, shape = affine.source.owner, tensor_type(affine.source).shape
    if (
        not isinstance(layer, OnnxOp)
        or not is_op(layer, "Conv", "ConvTranspose", "Gemm", "MatMul")
        or layer.opset() < 7
    ):
        return
    x, weight, bias = [*layer.inputs, None][:3]
    beta = layer.attr("beta", 1.0)
    weights, biases = constant_of(weight), np.zeros(()) if bias is None or beta == 0 else constant_of(bias)
    if weight is None or weights is None or weights.ndim < 2 or biases is None or layer.parent is not op.parent:
        return
    axis = 1 if layer.op_type.startswith("Conv") else -1
    scale, shift = _per_channel(affine.scale, axis, shape), _per_channel(affine.shift, axis, shape)
    if scale is None or shift is None or (layer.op_type == "MatMul" and (scale == 1).all()):
        return
    if (scale != 1).any():
        if (
            not weight.has_one_use()
            or not np.isfinite(scaled := _scaled_weight(layer, weights, scale.astype(weights.dtype))).all()
        ):
            return  # a shared weight would be stored twice
        weight = constant_before(op, scaled, weight)
    attributes = {key: value for key, value in layer.written.items() if key != "beta"}
    biases = beta * biases * scale + shift
    if layer.op_type != "MatMul":
        inputs = [x, weight, constant_before(op, biases, weight)]
        replace(op, type(layer).make(inputs, op.result_types, attributes, opset=layer.own_opset), [layer])
    elif shift.any():
        insert_before(op, product := type(layer).make([x, weight], op.result_types).tag(nodes_of([layer])))
        replace(op, onnx_op("Add").make([product.results[0], constant_before(op, biases, weight)], op.result_types))
    else:
        replace(op, type(layer).make([x, weight], op.result_types), [layer])
    erase(layer)
