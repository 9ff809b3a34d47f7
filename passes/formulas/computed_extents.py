"""What can be told of an extent that the model computes with its own arithmetic: an exact form, or a bound."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from onnx_strata.dialects import index, scalar
from onnx_strata.dialects.dtypes import INDEX
from onnx_strata.dialects.evaluation import Evaluator
from onnx_strata.dialects.expr import Expr, rewrite, walk

_MOST_VALUES = 1 << 20
_LARGEST_DIVISOR = 1 << 10
_SAMPLE = 256


def in_integers(extent: Expr) -> Expr:
    """floor(f32(n) * 0.33333334)  ->  n // 3,  if they are equal for every n within its bounds"""
    if extent.op in ("const", "symbol") or extent.reads:
        return extent
    if "in_integers" not in extent.memo:
        extent.memo["in_integers"] = rewrite([extent], _fitted)[0]
    return extent.memo["in_integers"]


def _fitted(expr: Expr) -> Expr | None:
    """A conversion to an index, as a function of the one index that it starts from, or else of its one symbol."""
    if expr.op != "cast" or expr.dtype is not INDEX:
        return None
    steps = list(walk(expr.args, lambda each: each.dtype is not INDEX))
    starts = {arg for step in steps for arg in step.args if arg.dtype is INDEX and arg.vars}
    if not any(step.dtype.is_float for step in steps):
        return None
    fits = (_fit(expr, *found) for found in (starts, expr.vars) if len(found) == 1)
    return next((fit for fit in fits if fit is not None), None)


def _fit(expr: Expr, n: Expr) -> Expr | None:
    """(p * n + b) // d, if that equals `expr` for every value of n."""
    if not 0 < n.hi - n.lo <= _MOST_VALUES:
        return None
    size, sizes = index.symbol("n", n.lo, n.hi), np.arange(n.lo, n.hi + 1)
    (values,) = Evaluator({size: sizes}, lambda _: None)(rewrite([expr], given={n: size}))
    values = np.broadcast_to(values, sizes.shape).astype(np.int64)
    slope = (values[-1] - values[0]) / (sizes[-1] - sizes[0])
    for d in range(1, _LARGEST_DIVISOR + 1):
        p = round(slope * d)
        # d * value <= p * n + b < d * (value + 1). The first sizes rule out most divisors.
        if all(np.ptp(d * values[:count] - p * sizes[:count]) < d for count in (_SAMPLE, len(sizes))):
            lowest = d * values - p * sizes
            b = min(max(0, int(lowest.max())), int(lowest.min()) + d - 1)
            return index.floordiv(n * p + b, index.lift(d))
    return None


def derived_bound(value: Expr, earlier: Mapping[Expr, Expr]) -> float:
    """What an extent such as 256 * frames reaches with the earlier ones at their bounds; 0 if it needs other data.

    `earlier` gives the symbol of each extent that depends on data.
    """
    ends = {}
    for data, symbol in earlier.items():
        while (inner := _unrounded(data)) is not None:
            data = inner
        if not math.isinf(symbol.hi) and symbol.hi <= data.dtype.limits[1]:
            ends[data] = scalar.cast(index.lift(symbol.hi), data.dtype)
    (largest,) = rewrite([value], given=ends)
    return 0 if largest.reads or largest.hi >= scalar.INDEX_LIMIT // 2 else max(largest.hi, 0)


def _unrounded(data: Expr) -> Expr | None:
    """The operand of a step that leaves a large whole number as it is."""
    read = [arg for arg in data.args if arg.reads]
    keeps = data.op in ("cast", "ceil", "floor", "max") or (data.op == "sub" and data.args[1] == 0)
    return read[0] if keeps and len(read) == 1 else None
