"""ONNX Runtime's QLinear operators that are a float operator between a dequantisation and a quantisation."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from onnx_strata.dialects.dtypes import DType
from onnx_strata.passes.formulas.language import Tensor, elementwise, equal, floor, require, size, where
from onnx_strata.passes.formulas.layers.normalization import softmax, softmax_axes
from onnx_strata.passes.formulas.layers.pooling import average_pool, global_average_pool, max_pool, pool
from onnx_strata.passes.formulas.layers.window import Window
from onnx_strata.passes.formulas.numeric.activations import leaky_relu, sigmoid
from onnx_strata.passes.formulas.quantized.linear import dequantize, quantize
from onnx_strata.passes.formulas.registry import lowers_contrib
from onnx_strata.passes.formulas.structure.movement import channels_first, channels_restored, concat


def per_tensor(p: Any) -> Any:
    """A scale or zero point of one element as a scalar; None stays None."""
    if p is None:
        return None
    require(equal(p.size, 1), f"a scale or zero point must have one element here, and is {p}")
    return p.reshape()


def _real(q: Tensor, scale: Tensor, zero_point: Tensor | None) -> Tensor:
    return dequantize(q, per_tensor(scale), per_tensor(zero_point))


def requantize(y: Tensor, scale: Tensor, zero_point: Tensor | None, dtype: DType) -> Tensor:
    """An operator's float result, quantised with one scale."""
    return quantize(y, per_tensor(scale), per_tensor(zero_point), dtype)


def _binary(op_type: str, formula: Callable[[Tensor, Tensor], Tensor]) -> None:
    @lowers_contrib(op_type)
    def apply(
        a: Tensor,
        a_scale: Tensor,
        a_zero: Tensor | None,
        b: Tensor,
        b_scale: Tensor,
        b_zero: Tensor | None,
        y_scale: Tensor,
        y_zero: Tensor | None,
    ) -> Tensor:
        return requantize(formula(_real(a, a_scale, a_zero), _real(b, b_scale, b_zero)), y_scale, y_zero, a.dtype)


_binary("QLinearAdd", operator.add)
_binary("QLinearMul", operator.mul)


@lowers_contrib("QLinearWhere")
def qlinear_where(
    condition: Tensor,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    y = elementwise(where, condition, _real(a, a_scale, a_zero), _real(b, b_scale, b_zero))
    return requantize(y, y_scale, y_zero, a.dtype)


@lowers_contrib("QLinearSigmoid")
def qlinear_sigmoid(x: Tensor, scale: Tensor, zero: Tensor | None, y_scale: Tensor, y_zero: Tensor | None) -> Tensor:
    return requantize(elementwise(sigmoid, _real(x, scale, zero)), y_scale, y_zero, x.dtype)


@lowers_contrib("QLinearLeakyRelu")
def qlinear_leaky_relu(
    x: Tensor, scale: Tensor, zero: Tensor | None, y_scale: Tensor, y_zero: Tensor | None, *, alpha: float = 0.01
) -> Tensor:
    return requantize(leaky_relu(_real(x, scale, zero), alpha=alpha), y_scale, y_zero, x.dtype)


@lowers_contrib("QLinearSoftmax")
def qlinear_softmax(
    x: Tensor, scale: Tensor, zero: Tensor | None, y_scale: Tensor, y_zero: Tensor, *, opset: int, axis: int = -1
) -> Tensor:
    """`opset` is an attribute: that of the Softmax it replaces. ONNX Runtime fits a whole number of steps into 1."""
    y = softmax(_real(x, scale, zero), softmax_axes(x, axis, opset))
    return requantize(y, elementwise(lambda step: 1 / floor(1 / step), y_scale), y_zero, x.dtype)


@lowers_contrib("QLinearAveragePool")
def qlinear_average_pool(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor | None,
    *,
    channels_last: int = 0,
    count_include_pad: int = 0,
    **geometry: Any,
) -> Tensor:
    """Unlike AveragePool's, its `count_include_pad` also counts the taps that `ceil_mode` puts past the padding."""
    real = _real(channels_first(x, channels_last), scale, zero)
    if count_include_pad:
        window = Window(real.shape[2:], **geometry)
        y = pool("add", real, window) / size(window.kernel)
    else:
        y = average_pool(real, **geometry)
    return channels_restored(requantize(y, y_scale, y_zero, x.dtype), channels_last)


@lowers_contrib("QLinearGlobalAveragePool")
def qlinear_global_average_pool(
    x: Tensor, scale: Tensor, zero: Tensor, y_scale: Tensor, y_zero: Tensor, *, channels_last: int = 0
) -> Tensor:
    y = global_average_pool(_real(channels_first(x, channels_last), scale, zero))
    return channels_restored(requantize(y, y_scale, y_zero, x.dtype), channels_last)


@lowers_contrib("NhwcMaxPool")
def nhwc_max_pool(x: Tensor, **geometry: Any) -> Tensor:
    """A maximum needs no scale. ONNX Runtime puts this one between its channels-last convolutions."""
    return channels_restored(max_pool(channels_first(x), **geometry), channels_last=True)


@lowers_contrib("QLinearConcat")
def qlinear_concat(y_scale: Tensor, y_zero: Tensor, *operands: Tensor, axis: int) -> Tensor:
    require(len(operands) > 0 and len(operands) % 3 == 0, "each part must come with a scale and a zero point")
    parts = (_real(*operands[n : n + 3]) for n in range(0, len(operands), 3))
    return concat(*(requantize(part, y_scale, y_zero, y_zero.dtype) for part in parts), axis=axis)
