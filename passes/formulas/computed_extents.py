"""What can be told of an extent that the model computes with its own arithmetic: an exact form, or a bound."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import lru_cache

import numpy as np

from onnx_strata.dialects import index, scalar
from onnx_strata.dialects.dtypes import I32, I64, INDEX
from onnx_strata.dialects.evaluation import Evaluator
from onnx_strata.dialects.expr import Expr, rewrite, walk
from onnx_strata.passes.formulas.intervals import ENDLESS, interval

_MOST_VALUES = 1 << 20
_LARGEST_DIVISOR = 1 << 10
_SAMPLE = 256


def in_integers(extent: Expr, symbols: Mapping[Expr, Expr]) -> Expr:
    """An extent that reads no data, in the index algebra as far as it goes. `symbols` stand for parts of it."""

    def simpler(expr: Expr) -> Expr:
        expr = _converted(expr) if expr.op == "cast" else expr
        if expr.op == "cast" and expr.args[0] in symbols:
            return scalar.cast(symbols[expr.args[0]], expr.dtype)
        return symbols.get(expr, expr)

    return rewrite([extent], simpler)[0] if not extent.reads and may_be_loose(extent) else extent


def may_be_loose(extent: Expr) -> bool:
    """Whether it has a step for which the index algebra's bounds can be far too wide."""
    if "loose" not in extent.memo:
        extent.memo["loose"] = any(each.op == "cast" or _divides_by_an_extreme(each) for each in walk([extent]))
    return extent.memo["loose"]


def _divides_by_an_extreme(expr: Expr) -> bool:
    """As h * 32 // max(h, w) does."""
    atoms = index.atoms(expr.args[1]) if expr.op == "floordiv" else ()
    return any(atom.op in ("min", "max", "select") and all(arg.vars for arg in atom.args) for atom in atoms)


@lru_cache(maxsize=1 << 10)
def _converted(conversion: Expr) -> Expr:
    """i64(x)  ->  i64(index(x))  for a float within an index's range, so that sums of such sizes can cancel."""
    if conversion.dtype is INDEX:
        return _fitted(conversion)
    (source,) = conversion.args
    if not (source.dtype.is_float and conversion.dtype in (I32, I64)) or max(map(abs, interval(source))) >= ENDLESS:
        return conversion
    return scalar.cast(_fitted(scalar.cast(source, INDEX)), conversion.dtype)


def _fitted(expr: Expr) -> Expr:
    """floor(f32(n) * 0.33333334)  ->  n // 3,  if they are equal for every n within its bounds.

    n is the one index that the conversion starts from, or else its one symbol.
    """
    steps = list(walk(expr.args, lambda each: each.dtype is not INDEX))
    starts = {arg for step in steps for arg in step.args if arg.dtype is INDEX and arg.vars}
    if not any(step.dtype.is_float for step in steps):
        return expr
    fits = (_fit(expr, *found) for found in (starts, expr.vars) if len(found) == 1)
    return next((fit for fit in fits if fit is not None), expr)


def _fit(expr: Expr, n: Expr) -> Expr | None:
    """(p * n + b) // d * unit, if that equals `expr` for every value of n."""
    if not 0 < n.hi - n.lo <= _MOST_VALUES:
        return None
    size, sizes = index.symbol("n", n.lo, n.hi), np.arange(n.lo, n.hi + 1)
    (values,) = Evaluator({size: sizes}, lambda _: None)(rewrite([expr], given={n: size}))
    values = np.broadcast_to(values, sizes.shape).astype(np.int64)
    unit = max(int(np.gcd.reduce(values)), 1)
    values //= unit
    slope = (values[-1] - values[0]) / (sizes[-1] - sizes[0])
    for d in range(1, _LARGEST_DIVISOR + 1):
        p = round(slope * d)
        # d * value <= p * n + b < d * (value + 1). The first sizes rule out most divisors.
        if all(np.ptp(d * values[:count] - p * sizes[:count]) < d for count in (_SAMPLE, len(sizes))):
            lowest = d * values - p * sizes
            b = min(max(0, int(lowest.max())), int(lowest.min()) + d - 1)
            return index.floordiv(n * p + b, index.lift(d)) * unit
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
            ends[data] = scalar.cast(index.lift(int(symbol.hi)), data.dtype)
    (largest,) = rewrite([value], given=ends)
    return 0 if largest.reads or largest.hi >= ENDLESS else max(largest.hi, 0)


def _unrounded(data: Expr) -> Expr | None:
    """The operand of a step that leaves a large whole number as it is."""
    read = [arg for arg in data.args if arg.reads]
    keeps = data.op in ("cast", "ceil", "floor", "max") or (data.op == "sub" and data.args[1] == 0)
    return read[0] if keeps and len(read) == 1 else None
