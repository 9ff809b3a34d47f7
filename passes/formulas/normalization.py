"""Softmax and the normalisations."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnx_strata.dialects import dtypes
from onnx_strata.passes.formulas.language import (
    Tensor,
    axis_of,
    elementwise,
    exp,
    log,
    mean,
    reduce_axes,
    require_shape,
    sqrt,
)
from onnx_strata.passes.formulas.registry import lowers


def softmax(x: Tensor, axes: Sequence[int]) -> Tensor:
    powers = elementwise(exp, x - reduce_axes("max", x, axes))
    return powers / reduce_axes("add", powers, axes)


def log_softmax(x: Tensor, axes: Sequence[int]) -> Tensor:
    shifted = x - reduce_axes("max", x, axes)
    return shifted - elementwise(log, reduce_axes("add", elementwise(exp, shifted), axes))


def softmax_family(op_type: str, formula: Callable[[Tensor, Sequence[int]], Tensor]) -> None:
    def apply(x: Tensor, *, axis: int, opset: int) -> Tensor:
        """Before opset 13, all axes from `axis` on count as one."""
        first = axis_of(axis, x.rank)
        return formula(x, [first] if opset >= 13 else range(first, x.rank))

    lowers(op_type)(apply)


softmax_family("Softmax", softmax)
softmax_family("LogSoftmax", log_softmax)


def standardize(x: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """x with mean 0 and variance 1 along the axes, its mean, and the inverse of its standard deviation."""
    centre = mean(x, axes)
    offset = x - centre
    inverse = elementwise(lambda variance: 1 / sqrt(variance + epsilon), mean(offset * offset, axes))
    return offset * inverse, centre, inverse


@lowers("LayerNormalization")
def layer_normalization(
    x: Tensor, scale: Tensor, bias: Tensor | None, *, axis: int, epsilon: float, stash_type: int
) -> list[Tensor]:
    y, centre, inverse = standardize(x, range(axis_of(axis, x.rank), x.rank), epsilon)
    y = y * scale.expand(x.shape)
    stash = dtypes.from_onnx(stash_type)
    return [y if bias is None else y + bias.expand(x.shape), centre.astype(stash), inverse.astype(stash)]


@lowers("BatchNormalization", since=7)
def batch_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, centre: Tensor, variance: Tensor, *, epsilon: float, momentum: float
) -> Tensor:
    for role, operand in {"scale": scale, "bias": bias, "mean": centre, "variance": variance}.items():
        require_shape(operand, x.shape[1:2], f"the {role}")
    gain = elementwise(lambda s, v: s / sqrt(v + epsilon), scale.astype(x.dtype), variance.astype(x.dtype))
    centre, gain, bias = (each.astype(x.dtype).along(1, x.rank) for each in (centre, gain, bias))
    return (x - centre) * gain + bias
