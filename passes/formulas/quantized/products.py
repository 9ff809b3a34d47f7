"""Matrix products and convolutions of quantised tensors. They sum the products of operands less their zero points."""

from __future__ import annotations

from typing import Any

import numpy as np

from onnx_strata.dialects import index
from onnx_strata.dialects.dtypes import F32, I16, I32, I64, U16, U32, DType
from onnx_strata.dialects.expr import Dim
from onnx_strata.passes.formulas.language import Tensor, cast, elementwise, require, size
from onnx_strata.passes.formulas.layers.convolution import conv
from onnx_strata.passes.formulas.numeric.products import matmul
from onnx_strata.passes.formulas.operands import require_shape
from onnx_strata.passes.formulas.quantized.layers import per_tensor, requantize
from onnx_strata.passes.formulas.quantized.linear import centre, dynamic_quantize
from onnx_strata.passes.formulas.registry import lowers, lowers_contrib
from onnx_strata.passes.formulas.structure.movement import channels_first, channels_restored


def _centred(q: Tensor, zero_point: Tensor | None) -> Tensor:
    if zero_point is None:
        return elementwise(lambda v: centre(v, None), q)
    require(zero_point.dtype is q.dtype, f"{q} and its zero point {zero_point} must have the same element type")
    zero_point.require_broadcasts_to(q.shape)
    return elementwise(centre, q, zero_point)


def _rescaled(total: Tensor, scale: Tensor) -> Tensor:
    """A sum of products as float32. `scale` is the product of its operands' scales."""
    scale.require_broadcasts_to(total.shape)
    return elementwise(lambda v, step: cast(v, F32) * cast(step, F32), total, scale)


def _per_row(p: Any) -> Any:
    """A scale or zero point of a left operand, or None, shaped to broadcast against that and against the product."""
    if p is None or p.size == 1:
        return per_tensor(p)
    require(p.rank == 1 or p.shape[-1] == 1, f"the left operand's scale or zero point {p} must be one per row")
    return p.along(0, 2) if p.rank == 1 else p


def _per_column(p: Any) -> Any:
    """As `_per_row`, for a right operand."""
    if p is None or p.size == 1:
        return per_tensor(p)
    require(p.rank == 1 or p.shape[-2] == 1, f"the right operand's scale or zero point {p} must be one per column")
    return p


def _per_filter(p: Any, w: Tensor, rank: int) -> Any:
    """A scale or zero point of a convolution's weight, or None, with the filters along the first of `rank` axes."""
    if p is None or p.size == 1:
        return per_tensor(p)
    require_shape(p, w.shape[:1], "the weight's scale or zero point")
    return p.along(0, rank)


def _sum_type(depth: Dim, bias: Tensor | None = None) -> DType:
    """What holds `depth` products of bytes and a bias. One that is not a constant counts as any int32."""
    known = 0 if bias is None else bias.known()
    start = I32.limits[1] if known is None else np.abs(np.asarray(known, np.int64)).max(initial=0)
    return I32 if index.largest(depth) * 255 * 255 + int(start) <= I32.limits[1] else I64


@lowers("MatMulInteger")
def matmul_integer(a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None) -> Tensor:
    """The result is the sum itself, which the specification lets wrap at 32 bits."""
    return _matmul_sum(a, b, a_zero, b_zero, I32)


@lowers_contrib("MatMulInteger16")
def matmul_integer_16(a: Tensor, b: Tensor) -> Tensor:
    """The sum wraps at 32 bits. It is unsigned if both operands are."""
    require({a.dtype, b.dtype} <= {I16, U16}, f"{a} and {b} must be int16 or uint16")
    wide = U32 if a.dtype is b.dtype is U16 else I32
    return matmul(a.astype(wide), b.astype(wide))


def _matmul_sum(
    a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None, dtype: DType | None = None
) -> Tensor:
    """With a float8 operand, which only QLinearMatMul allows, the sum is float32."""
    left = _centred(a, _per_row(a_zero))
    right = _centred(b, _per_column(b_zero) if b.rank > 1 else per_tensor(b_zero))
    wide = (dtype or _sum_type(size(a.shape[-1:]))) if left.dtype is right.dtype is I32 else F32
    return matmul(left.astype(wide), right.astype(wide))


@lowers_contrib("MatMulIntegerToFloat", widen=False)
def matmul_integer_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None,
    b_zero: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    """Both scales broadcast against the product, so a vector is one per column even as `a_scale`."""
    require(a_zero is None or a_zero.size == 1, f"the left operand's zero point {a_zero} must have one element")
    left, right = (per_tensor(scale) if scale.size == 1 else scale for scale in (a_scale, b_scale))
    product = _rescaled(_matmul_sum(a, b, a_zero, b_zero), left.astype(F32) * right.astype(F32))
    return (product if bias is None else product + bias.astype(F32).expand(product.shape)).astype(a_scale.dtype)


@lowers_contrib("DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None, bias: Tensor | None
) -> Tensor:
    quantized, a_scale, a_zero = dynamic_quantize(a)
    return matmul_integer_to_float(quantized, b, a_scale, b_scale, a_zero, b_zero, bias)


@lowers("QLinearMatMul", widen=False)
def qlinear_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    rows = _per_row(a_scale) if min(a.rank, b.rank) > 1 else per_tensor(a_scale)
    columns = _per_column(b_scale) if b.rank > 1 and (a.rank > 1 or b_scale.rank == 1) else per_tensor(b_scale)
    y = _rescaled(_matmul_sum(a, b, a_zero, b_zero), rows.astype(F32) * columns.astype(F32))
    return requantize(y, y_scale, y_zero, y_zero.dtype)


@lowers_contrib("QGemm")
def qgemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None,
    c: Tensor | None,
    y_scale: Tensor | None,
    y_zero: Tensor | None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    """C has the scale of the sum. Without a scale of its own the result is float32."""
    require(a.rank == b.rank == 2, f"{a} and {b} must be matrices")
    require((y_scale is None) == (y_zero is None), "the output needs both a scale and a zero point, or neither")
    wide = _sum_type(a.shape[0 if transA else 1], c)
    total = _matmul_sum(a.T if transA else a, b.T if transB else b, per_tensor(a_zero), b_zero, wide)
    total = total if c is None else total + c.astype(wide).expand(total.shape)
    y = _rescaled(total, alpha * per_tensor(a_scale) * _per_column(b_scale))
    return y if y_scale is None or y_zero is None else requantize(y, y_scale, y_zero, y_zero.dtype)


def _conv_sum(
    x: Tensor,
    w: Tensor,
    x_zero: Tensor | None,
    w_zero: Tensor | None,
    bias: Tensor | None,
    wide: DType,
    **geometry: Any,
) -> Tensor:
    """The input is centred before it is padded, so the padding stands for a real zero."""
    x, w = _centred(x, per_tensor(x_zero)), _centred(w, _per_filter(w_zero, w, w.rank))
    return conv(x.astype(wide), w.astype(wide), None if bias is None else bias.astype(wide), **geometry)


@lowers("ConvInteger")
def conv_integer(x: Tensor, w: Tensor, x_zero: Tensor | None, w_zero: Tensor | None, **geometry: Any) -> Tensor:
    return _conv_sum(x, w, x_zero, w_zero, None, I32, **geometry)


@lowers("QLinearConv")
@lowers_contrib("QLinearConv")
def qlinear_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    bias: Tensor | None,
    *,
    channels_last: int = 0,
    **geometry: Any,
) -> Tensor:
    """The bias has the scale of the sum. `channels_last` applies to the input and the result, not to the weight."""
    wide = _sum_type(size(w.shape[1:]), bias)
    total = _conv_sum(channels_first(x, channels_last), w, x_zero, w_zero, bias, wide, **geometry)
    y = _rescaled(total, per_tensor(x_scale) * _per_filter(w_scale, w, w.rank - 1))
    return channels_restored(requantize(y, y_scale, y_zero, y_zero.dtype), channels_last)
