"""Reductions along axes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from onnx_strata.dialects.dtypes import BOOL, F64, I64, U64
from onnx_strata.dialects.expr import Expr, Op
from onnx_strata.dialects.scalar import const
from onnx_strata.passes.formulas.language import (
    Tensor,
    cast,
    compute,
    elementwise,
    equal,
    exp,
    is_infinite,
    is_nan,
    log,
    log1p,
    maximum,
    reduce_axes,
    reduce_over,
    require,
    size,
    sqrt,
    where,
)
from onnx_strata.passes.formulas.operands import Integers, axes_of, axis_of
from onnx_strata.passes.formulas.registry import lowers

Reducer = Callable[[Tensor, Sequence[int], bool], Tensor]


def reduction(op_type: str, reducer: Reducer) -> None:
    @lowers(op_type)
    def apply(x: Tensor, axes: Integers | None, *, keepdims: int, noop_with_empty_axes: int = 0) -> Tensor:
        listed = axes_of(axes or (), x.rank)
        return reducer(x, listed if listed or noop_with_empty_axes else range(x.rank), bool(keepdims))


def in_floats(reducer: Reducer) -> Reducer:
    """Extends a reducer of floats to integers, which go through doubles and are truncated."""
    return lambda x, axes, keepdims: reducer(x if x.dtype.is_float else x.astype(F64), axes, keepdims).astype(x.dtype)


def total(x: Tensor, axes: Sequence[int], keepdims: bool = True) -> Tensor:
    return reduce_axes("add", x, axes, keepdims)


def extreme(op: Op, x: Tensor, axes: Sequence[int], keepdims: bool = True) -> Tensor:
    on_bools: Op = "and" if op == "min" else "or"
    return reduce_axes(on_bools if x.dtype is BOOL else op, x, axes, keepdims)


def average(x: Tensor, axes: Sequence[int], keepdims: bool = True) -> Tensor:
    """Integers are summed in 64 bits, and their mean is truncated. That of nothing is 0, as in ONNX Runtime."""
    wide = {"int": I64, "uint": U64}.get(x.dtype.kind, x.dtype)
    count = maximum(size(x.shape[d] for d in axes), 1)
    return (total(x.astype(wide), axes, keepdims) / cast(count, wide)).astype(x.dtype)


def l1_norm(x: Tensor, axes: Sequence[int], keepdims: bool = True) -> Tensor:
    return total(elementwise(abs, x), axes, keepdims)


def l2_norm(x: Tensor, axes: Sequence[int], keepdims: bool = True) -> Tensor:
    return elementwise(sqrt, total(x * x, axes, keepdims))


def log_sum(x: Tensor, axes: Sequence[int], keepdims: bool = True) -> Tensor:
    return elementwise(log, total(x, axes, keepdims))


def log_sum_exp_shifted(shifted: Tensor, axes: Sequence[int], keepdims: bool = True) -> Tensor:
    """For elements whose peak is 0. Its power, 1, stays out of the sum, where it would round the small ones away."""
    peaks = total(elementwise(lambda v: where(equal(v, 0), const(1, v.dtype), 0), shifted), axes, keepdims)
    rest = total(elementwise(lambda v: where(equal(v, 0), 0, exp(v)), shifted), axes, keepdims)
    return elementwise(log1p, rest + (peaks - 1))


def log_sum_exp(x: Tensor, axes: Sequence[int], keepdims: bool = True) -> Tensor:
    """Shifted by the largest element, so that no power overflows."""
    shift = elementwise(lambda peak: where(is_infinite(peak), 0, peak), extreme("max", x, axes))
    shifted = log_sum_exp_shifted(x - shift, axes, keepdims)
    return shifted + shift.reshape(*shifted.shape)


reduction("ReduceSum", total)
reduction("ReduceProd", partial(reduce_axes, "mul"))
reduction("ReduceMax", partial(extreme, "max"))
reduction("ReduceMin", partial(extreme, "min"))
reduction("ReduceMean", average)
reduction("ReduceSumSquare", lambda x, axes, keepdims: total(x * x, axes, keepdims))
reduction("ReduceL1", l1_norm)
reduction("ReduceL2", in_floats(l2_norm))
reduction("ReduceLogSum", in_floats(log_sum))
reduction("ReduceLogSumExp", in_floats(log_sum_exp))


def position_of(
    op: Op, x: Tensor, axis: int, keepdims: bool = True, last: bool = False, checked: bool = True
) -> Tensor:
    """Where the "min" or the "max" along an axis is, the first or the last time. NaN wins, as in NumPy."""
    best, extent = extreme(op, x, [axis], keepdims), x.shape[axis]
    if checked:  # a caller whose result keeps the axis reads no position along an empty one
        require(~equal(extent, 0) | equal(best.size, 0), f"axis {axis} of {x} is empty")

    def element(*i: Expr) -> Expr:
        def candidate(k: Expr) -> Expr:
            value = x.at(*i[:axis], k, *i[axis + keepdims :])
            return where(equal(value, best.at(*i)) | is_nan(value), k, 0 if last else extent - 1)

        return reduce_over("max" if last else "min", extent, candidate)

    return compute(best.shape, element)


def search(op_type: str, op: Op) -> None:
    @lowers(op_type)
    def apply(x: Tensor, *, axis: int, keepdims: int, select_last_index: int = 0) -> Tensor:
        return position_of(op, x, axis_of(axis, x.rank), bool(keepdims), bool(select_last_index))


search("ArgMax", "max")
search("ArgMin", "min")
