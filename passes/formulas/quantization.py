"""Quantisation and its inverse."""

from __future__ import annotations

from onnx_strata.dialects.dtypes import F32, I32
from onnx_strata.passes.formulas.language import Tensor, axis_of, require_shape
from onnx_strata.passes.formulas.registry import lowers


def spread(parameter: Tensor, x: Tensor, axis: int) -> Tensor:
    """A scale or zero point, per tensor or per axis, shaped to broadcast against `x`."""
    if parameter.size == 1:
        return parameter.reshape()
    d = axis_of(axis, x.rank)
    require_shape(parameter, [x.shape[d]], "a scale or zero point")
    return parameter.along(d, x.rank)


@lowers("DequantizeLinear")
def dequantize_linear(x: Tensor, scale: Tensor, zero_point: Tensor | None, *, axis: int = 1) -> Tensor:
    wide = F32 if x.dtype.is_float else I32
    offset = x.astype(wide) if zero_point is None else x.astype(wide) - spread(zero_point, x, axis).astype(wide)
    return offset.astype(F32) * spread(scale, x, axis)
