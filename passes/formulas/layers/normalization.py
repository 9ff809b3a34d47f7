"""Softmax and the normalisations."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnx_strata.dialects.dtypes import F64, INDEX
from onnx_strata.dialects.expr import Dim, Expr
from onnx_strata.passes.formulas.language import (
    Tensor,
    cast,
    compute,
    elementwise,
    equal,
    exp,
    is_infinite,
    mean,
    power,
    reduce_axes,
    replaced,
    require,
    size,
    sqrt,
    sum_over,
    where,
)
from onnx_strata.passes.formulas.numeric.reductions import l1_norm, l2_norm, log_sum_exp_shifted, position_of
from onnx_strata.passes.formulas.operands import axes_of, axis_of, chosen, require_positive, require_shape, stash_dtype
from onnx_strata.passes.formulas.registry import lowers


def softmax(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Each step is rounded to the type of x, as in the operator's function body, except a sum that would overflow."""
    wide = x.dtype.widened
    powers = elementwise(exp, x - reduce_axes("max", x.astype(wide), axes).astype(x.dtype)).astype(wide)
    total = reduce_axes("add", powers, axes)
    if wide is not x.dtype:
        total = elementwise(lambda v: where(is_infinite(own := cast(v, x.dtype)), v, cast(own, wide)), total)
    return powers / total


def log_softmax(x: Tensor, axes: Sequence[int]) -> Tensor:
    shifted = x - reduce_axes("max", x, axes)
    return shifted - log_sum_exp_shifted(shifted, axes)


def hardmax(x: Tensor, axes: Sequence[int]) -> Tensor:
    """The axes are adjacent, and are searched as one."""
    axis = axes[0]
    rows = x.reshape(*x.shape[:axis], size(x.shape[d] for d in axes), *x.shape[axes[-1] + 1 :])
    best = position_of("max", rows, axis, checked=False) if x.size != 0 else rows
    marks = compute(rows.shape, lambda *i: equal(cast(best.at(*replaced(i, axis, 0)), INDEX), i[axis]))
    return marks.astype(x.dtype).reshape(*x.shape)


def axes_from(x: Tensor, axis: int) -> range:
    return range(axis_of(axis, x.rank), x.rank)


def softmax_axes(x: Tensor, axis: int, opset: int) -> range:
    """Before opset 13, all axes from `axis` on count as one."""
    return axes_from(x, axis)[:1] if opset >= 13 else axes_from(x, axis)


def softmax_family(op_type: str, formula: Callable[[Tensor, Sequence[int]], Tensor], widen: bool = True) -> None:
    @lowers(op_type, widen=widen)
    def apply(x: Tensor, *, axis: int, opset: int) -> Tensor:
        return formula(x, softmax_axes(x, axis, opset)).astype(x.dtype)


softmax_family("Softmax", softmax, widen=False)
softmax_family("LogSoftmax", log_softmax)
softmax_family("Hardmax", hardmax)


def _moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """x less its mean along the axes, that mean, and the variance."""
    centre = mean(x, axes)
    offset = x - centre
    return offset, centre, mean(offset * offset, axes)


def _inverse_root(x: Tensor, epsilon: float) -> Tensor:
    return elementwise(lambda v: 1 / sqrt(v + epsilon), x)


def standardize(x: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """x with mean 0 and variance 1 along the axes, its mean, and the inverse of its standard deviation."""
    offset, centre, variance = _moments(x, axes)
    inverse = _inverse_root(variance, epsilon)
    return offset * inverse, centre, inverse


def rms_normalize(x: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Tensor, Tensor]:
    """x with a mean square of 1 along the axes, and the factor that made it so."""
    inverse = _inverse_root(mean(x * x, axes), epsilon)
    return x * inverse, inverse


def stashed(x: Tensor, stash_type: int) -> Tensor:
    """x at the precision that `stash_type` asks for, unless its own is higher."""
    return x.astype(F64) if stash_dtype(stash_type) is F64 else x


def _require_shapes(shape: Sequence[Dim], **operands: Tensor) -> None:
    for role, operand in operands.items():
        require_shape(operand, shape, f"the {role}")


def channels_of(x: Tensor) -> Dim:
    require(x.rank >= 2, f"the input is {x}, and must have a batch axis and a channel axis")
    return x.shape[1]


@lowers("LayerNormalization", widen=False)
def layer_normalization(
    x: Tensor, scale: Tensor, bias: Tensor | None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Tensor]:
    """ONNX Runtime has it before opset 17 too, with these defaults, and with a result of the scale's type."""
    wide, stash = scale.dtype.widened, stash_dtype(stash_type)
    y, centre, inverse = standardize(stashed(x.astype(x.dtype.widened), stash_type), axes_from(x, axis), epsilon)
    y = y.astype(wide) * scale.astype(wide).expand(x.shape)
    y = y if bias is None else y + bias.astype(wide).expand(x.shape)
    return [y.astype(scale.dtype), centre.astype(stash), inverse.astype(stash)]


@lowers("RMSNormalization")
def rms_normalization(x: Tensor, scale: Tensor, *, axis: int, epsilon: float, stash_type: int) -> Tensor:
    y, _ = rms_normalize(stashed(x, stash_type), axes_from(x, axis), epsilon)
    return y.astype(scale.dtype) * scale.expand(x.shape)


@lowers("InstanceNormalization")
def instance_normalization(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float) -> Tensor:
    _require_shapes([channels_of(x)], scale=scale, bias=bias)
    return standardize(x, range(2, x.rank), epsilon)[0] * scale.along(1, x.rank) + bias.along(1, x.rank)


@lowers("GroupNormalization")
def group_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float, num_groups: int, stash_type: int = 1, opset: int
) -> Tensor:
    """The scale and the bias are per group before opset 21, and per channel from there on."""
    channels = channels_of(x)
    require_positive("num_groups", num_groups)
    require(equal(channels % num_groups, 0), f"{channels} channels make no {num_groups} equal groups")
    _require_shapes([channels if opset >= 21 else num_groups], scale=scale, bias=bias)
    groups = stashed(x, stash_type).reshape(*replaced(x.shape, 1, num_groups, channels // num_groups))
    y = standardize(groups, range(2, groups.rank), epsilon)[0].astype(x.dtype)
    y = y.reshape(*x.shape) if opset >= 21 else y
    return (y * scale.along(1, y.rank) + bias.along(1, y.rank)).reshape(*x.shape)


@lowers("BatchNormalization")
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    centre: Tensor,
    variance: Tensor,
    *,
    epsilon: float,
    momentum: float,
    spatial: int = 1,
    is_test: int = 0,
    training_mode: int = 0,
    opset: int,
    outputs: int,
) -> list[Tensor]:
    """Training is chosen by `is_test` before opset 7, by the number of outputs before 14, then by `training_mode`."""
    training = not is_test if opset < 7 else outputs > 1 if opset < 14 else training_mode
    # Without `spatial`, each element of a sample has statistics of its own.
    features = x.shape[1:2] if spatial or (scale.rank == 1 and not training) else x.shape[1:]
    _require_shapes(features or [1], scale=scale, bias=bias, mean=centre, variance=variance)
    statistics = []
    if training:
        _, *batch = _moments(x, [0, *range(1 + len(features), x.rank)])
        batch = [each.reshape(*scale.shape) for each in batch]
        running = [
            old * momentum + new.astype(old.dtype) * (1 - momentum) for old, new in zip((centre, variance), batch)
        ]
        statistics, (centre, variance) = running + batch, batch
    gain = elementwise(lambda s, v: s / sqrt(v + epsilon), scale.astype(x.dtype), variance.astype(x.dtype))
    centre, gain, bias = (each.astype(x.dtype).along(1, x.rank) for each in (centre, gain, bias))
    return [(x - centre) * gain + bias, *statistics]


@lowers("MeanVarianceNormalization")
def mean_variance_normalization(
    x: Tensor,
    *,
    axes: Sequence[int] | None = None,
    epsilon: float = 1e-9,
    across_channels: int = 0,
    normalize_variance: int = 1,
) -> Tensor:
    """The last two attributes are those of ONNX Runtime's operator before opset 9, which has no `axes`."""
    if axes is None:
        axes = [d for d in ((0, 1, 2, 3) if across_channels else (0, 2, 3)) if d < x.rank]
    offset, _, variance = _moments(x, axes_of(axes, x.rank) or range(x.rank))
    return offset / (elementwise(sqrt, variance) + epsilon) if normalize_variance else offset


@lowers("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int, p: int) -> Tensor:
    norm = chosen("p", p, {1: l1_norm, 2: l2_norm})(x, [axis_of(axis, x.rank)])
    return elementwise(lambda v, n: where(equal(n, 0), 0, v / n), x, norm)


@lowers("LRN")
def local_response_normalization(x: Tensor, *, alpha: float, beta: float, bias: float, size: int) -> Tensor:
    require_positive("size", size)

    def energy(n: Expr, c: Expr, *place: Expr) -> Expr:
        return sum_over(size, lambda k: (v := x[(n, c + k - (size - 1) // 2, *place)]) * v)

    sums = compute(replaced(x.shape, 1, channels_of(x)), energy)
    return x / elementwise(power, bias + alpha / size * sums, beta)
