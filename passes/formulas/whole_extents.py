"""Extents that exporters compute in floats, such as floor(n * 0.3333), as the integer expressions that they equal."""

from __future__ import annotations

import math

import numpy as np

from onnx_strata.dialects import index
from onnx_strata.dialects.dtypes import INDEX
from onnx_strata.dialects.evaluation import Evaluator
from onnx_strata.dialects.expr import Expr, rewrite, walk

_MOST_VALUES = 1 << 20
_LARGEST_DIVISOR = 1 << 10
_SAMPLE = 256


def in_integers(extent: Expr) -> Expr:
    """The same value for every size within the bounds, in a form that the index algebra can reason about."""
    if extent.op in ("const", "symbol") or extent.reads:
        return extent
    if "in_integers" not in extent.memo:
        extent.memo["in_integers"] = rewrite([extent], _fitted)[0]
    return extent.memo["in_integers"]


def _fitted(expr: Expr) -> Expr | None:
    """(p * n + b) // d, if a conversion to an index equals that for every value of its only symbol n."""
    if expr.op != "cast" or expr.dtype is not INDEX or len(expr.vars) != 1:
        return None
    if "whole" not in expr.memo:
        (n,) = expr.vars
        bounded = n.op == "symbol" and not math.isinf(n.hi) and 0 < n.hi - n.lo <= _MOST_VALUES
        expr.memo["whole"] = _fit(expr, n) if bounded and any(each.dtype.is_float for each in walk([expr])) else None
    return expr.memo["whole"]


def _fit(expr: Expr, symbol: Expr) -> Expr | None:
    sizes = np.arange(symbol.lo, symbol.hi + 1)
    values = np.broadcast_to(Evaluator({symbol: sizes}, lambda _: None)([expr])[0], sizes.shape).astype(np.int64)
    slope = (values[-1] - values[0]) / (sizes[-1] - sizes[0])
    for d in range(1, _LARGEST_DIVISOR + 1):
        p = round(slope * d)
        # d * value <= p * n + b < d * (value + 1). The first sizes rule out most divisors.
        if all(np.ptp(d * values[:count] - p * sizes[:count]) < d for count in (_SAMPLE, len(sizes))):
            lowest = d * values - p * sizes
            b = min(max(0, int(lowest.max())), int(lowest.min()) + d - 1)
            return index.floordiv(symbol * p + b, index.lift(d))
    return None
