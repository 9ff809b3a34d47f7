"""Running totals along an axis."""

from __future__ import annotations

from onnx_strata.dialects import scalar
from onnx_strata.dialects.expr import Op
from onnx_strata.passes.formulas.language import Tensor, equal, exp, inserted, log, maximum, primitive, replaced, where
from onnx_strata.passes.formulas.operands import axis_of, one_axis
from onnx_strata.passes.formulas.registry import lowers
from onnx_strata.passes.formulas.routine import Routine


def _cumulative(op: Op, x: Tensor, d: int, exclusive: int, reverse: int) -> Tensor:
    """Each element combined by the primitive `op` with those before it. Memory is walked in order on any axis."""
    n = x.shape[d]
    r = Routine()
    y = r.array(x.dtype, x.shape)
    for outer in r.ranges(x.shape[:d]):
        for inner in r.ranges(x.shape[d + 1 :]):
            first = [*outer, n - 1 if reverse else 0, *inner]
            y[first] = scalar.identity(op, x.dtype) if exclusive else x[first]
        for k in r.range(maximum(n - 1, 0)):
            for inner in r.ranges(x.shape[d + 1 :]):
                before, here = ([*outer, n - 1 - step if reverse else step, *inner] for step in (k, k + 1))
                y[here] = primitive(op)(y[before], x.at(*(before if exclusive else here)))
    return r.finish(y)[0]


@lowers("CumSum")
def cum_sum(x: Tensor, axis: Tensor, *, exclusive: int, reverse: int) -> Tensor:
    return _cumulative("add", x, one_axis(axis, x.rank), exclusive, reverse)


@lowers("CumProd")
def cum_prod(x: Tensor, axis: Tensor, *, exclusive: int, reverse: int) -> Tensor:
    return _cumulative("mul", x, one_axis(axis, x.rank), exclusive, reverse)


@lowers("LogCumSumExp")
def log_cum_sum_exp(x: Tensor, *, axis: int) -> Tensor:
    """The sum is kept relative to the largest element so far, so it cannot overflow."""
    d = axis_of(axis, x.rank)
    r = Routine()
    y = r.array(x.dtype, x.shape)
    for line in r.ranges(replaced(x.shape, d)):
        peak, total = r.variable(scalar.identity("max", x.dtype)), r.variable(scalar.zero(x.dtype))
        for k in r.range(x.shape[d]):
            here = inserted(line, d, k)
            value = x.at(*here)
            ratio = r.let(where(equal(value, peak.get), 1.0, exp(-abs(value - peak.get))))  # inf - inf is NaN
            total.set(where(value > peak.get, total.get * ratio + 1, total.get + ratio))
            peak.set(maximum(peak.get, value))
            y[here] = peak.get + log(total.get)
    return r.finish(y)[0]
