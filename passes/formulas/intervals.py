"""Interval arithmetic on expressions, through floats and through the tensors that they read.

An expression's own `lo` and `hi` take each operand alone, so they bound h * 32 / max(h, w) by far more than 32. Here
the symbols' ranges are cut into cells, and all cells are evaluated at once. A cell of one point gives the exact value.
Wrapping of wide integers and NaN in data are left out, so whoever relies on an interval checks it at run time.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache, reduce
from itertools import product
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from xdsl.ir import SSAValue

from onnx_strata.dialects import index, scalar
from onnx_strata.dialects.core import ShapeOp, constant_of, returned
from onnx_strata.dialects.dtypes import BOOL, DType
from onnx_strata.dialects.expr import Expr, Op, walk
from onnx_strata.dialects.primitives import MATH
from onnx_strata.dialects.tensor import ComputeOp, IfOp

ENDLESS = scalar.INDEX_LIMIT // 2
"""A bound from here on only says that the number is an index."""
_MOST_STEPS = 1 << 24
"""Cells times operations, for one expression."""
_DEEPEST = 16
_LIBRARY_ERROR = 2.0**-20
"""How far, relatively, the C's value of a function in `_APPROXIMATE` may be from NumPy's."""


class Interval(NamedTuple):
    """Each end is a number, or an array with one for each cell."""

    lo: Any
    hi: Any


Known: TypeAlias = Mapping[SSAValue | Expr, Interval]
"""The intervals of some tensors' elements, and of some symbols."""

_ANY = Interval(-math.inf, math.inf)
_APPROXIMATE: dict[str, Callable[..., Any]] = {"pow": np.power} | {op: MATH[op] for op in ("exp", "log", "tanh")}
_MONOTONE: dict[str, Callable[..., Any]] = {
    **_APPROXIMATE,
    **{op: MATH[op] for op in ("floor", "ceil", "round", "sqrt")},
    "add": np.add,
    "sub": np.subtract,
    "mul": lambda a, b: np.where((a == 0) | (b == 0), 0.0, a * b),
    "neg": np.negative,
    "min": np.minimum,
    "max": np.maximum,
    "lt": np.less,
    "le": np.less_equal,
    "nonneg": lambda a: a >= 0,
    "select": np.where,
}
"""These rise or fall with each operand, so their extremes are at the corners."""
_LOGIC: dict[str, Callable[..., Any]] = {"and": np.minimum, "or": np.maximum, "not": np.logical_not}


def interval(expr: Expr, known: Known | None = None) -> Interval:
    """The lowest and the highest value. An end that cannot be told is infinite."""
    if expr.reads or not expr.vars.isdisjoint(known or ()):
        return _overall(_Intervals(known or {}).of(expr))
    return _over_cells(expr)


def hull(intervals: Iterable[Interval]) -> Interval:
    lows, highs = zip(*intervals)
    return Interval(reduce(np.fmin, lows), reduce(np.fmax, highs))


@lru_cache(maxsize=1 << 10)
def _over_cells(expr: Expr) -> Interval:
    symbols = sorted((s for s in index.symbols([expr]) if 0 <= s.lo <= s.hi < math.inf), key=lambda s: s.hi - s.lo)
    room, cells = _MOST_STEPS // len(list(walk([expr]))), dict[SSAValue | Expr, Interval]()
    for axis, symbol in enumerate(symbols):
        count = max(int(room ** (1 / (len(symbols) - axis))), 1)
        if symbol.hi - symbol.lo < count:
            points = np.arange(symbol.lo, symbol.hi + 1.0).reshape(-1, *[1] * axis)
            cells[symbol] = Interval(points, points)
        else:  # each as wide as the next, relative to its values
            edges = np.unique(np.rint(np.geomspace(symbol.lo + 1, symbol.hi + 2, count + 1)) - 1)
            cells[symbol] = Interval(*(ends.reshape(-1, *[1] * axis) for ends in (edges[:-1], edges[1:] - 1)))
        room //= len(cells[symbol].lo)
    return _overall(_Intervals(cells).of(expr))


def _overall(cells: Interval) -> Interval:
    lo, hi = float(np.fmin.reduce(cells.lo, None)), float(np.fmax.reduce(cells.hi, None))
    return Interval(lo, hi) if lo <= hi else _ANY


class _Intervals:
    def __init__(self, known: Known) -> None:
        self._found = dict(known)

    def of(self, root: Expr, depth: int = _DEEPEST) -> Interval:
        with np.errstate(all="ignore"):
            for expr in walk([root], lambda expr: expr not in self._found):
                if expr.op == "load":
                    stored = self._of_tensor(expr.tensor, depth)
                    found = stored if expr.args[-1] is index.TRUE else hull([stored, Interval(0.0, 0.0)])
                else:
                    found = _apply(expr, [self._found[arg] for arg in expr.args])
                self._found[expr] = _as_stored(expr, found)
        return self._found[root]

    def _of_tensor(self, value: SSAValue, depth: int) -> Interval:
        if value not in self._found:
            self._found[value] = hull(self._sources(value, depth - 1) or [_ANY]) if depth else _ANY
        return self._found[value]

    def _sources(self, value: SSAValue, depth: int) -> list[Interval]:
        """Each element of a tensor lies in one of these."""
        op = value.owner
        if (array := constant_of(value)) is not None:
            is_real = array.size and array.dtype.kind in "biuf"
            return [Interval(float(array.min()), float(array.max()))] if is_real else []
        if isinstance(op, ShapeOp):
            return [self.of(item, depth) for item in op.expressions()]
        if isinstance(op, ComputeOp):
            write = op.writes[op.results.index(value)]
            start = [] if write.destination is None else [self._of_tensor(write.destination, depth)]
            return [self.of(write.args[0], depth), *start]
        if isinstance(op, IfOp):
            return [self._of_tensor(returned(each.block)[op.results.index(value)], depth) for each in op.regions]
        return []


def _as_stored(expr: Expr, found: Interval) -> Interval:
    """Rounded to the expression's type, and within its own range."""
    lo, hi = _each_end(lambda end: _rounded(end, expr.dtype), found)
    if expr.dtype.is_float:
        return Interval(lo, hi)
    if expr.dtype.is_integer and expr.dtype.bits < 32 and _overall(found) != _overall(Interval(lo, hi)):
        return Interval(float(expr.lo), float(expr.hi))  # it may wrap
    least, most = expr.lo if expr.lo > -ENDLESS else -math.inf, expr.hi if expr.hi < ENDLESS else math.inf
    return _each_end(lambda end: np.clip(end, least, most), Interval(lo, hi))


def _rounded(values: Any, dtype: DType) -> Any:
    values = np.asarray(values, np.float64)
    if dtype.is_float:
        return values.astype(dtype.numpy).astype(np.float64)
    values = np.trunc(np.where(np.isnan(values), 0.0, values))
    return np.clip(values, *dtype.limits) if dtype.is_integer and dtype.bits < 32 else values


def _each_end(function: Callable[[Any], Any], x: Interval) -> Interval:
    """Ends that are one object stay so, which is how points are told from wider cells."""
    return Interval(lo := function(x.lo), lo if x.hi is x.lo else function(x.hi))


def _corners(function: Callable[..., Any], *operands: Interval) -> Interval:
    ends = [[x.lo] if x.lo is x.hi else x for x in operands]
    values = [np.asarray(function(*corner), np.float64) for corner in product(*ends)]
    return hull(Interval(value, value) for value in values)


def _where(condition: Any, found: Interval) -> Interval:
    """`found` in the cells where the condition holds."""
    return found if np.all(condition) else Interval(*(np.where(condition, *ends) for ends in zip(found, _ANY)))


def _apply(expr: Expr, operands: Sequence[Interval]) -> Interval:
    """The interval of an operation on real numbers, from those of its operands."""
    op, (a, b, *_) = expr.op, (*operands, _ANY, _ANY)
    if any(each.dtype.kind in ("string", "complex") for each in (expr, *expr.args)):
        return _ANY
    if op == "const":
        return Interval(value := float(expr.number), value)
    if op == "cast":
        return a
    if op == "poly":
        terms = [
            [Interval(factor, factor), *(operands[place] for place in places)] for factor, places in expr.monomials
        ]
        return _folded("add", [_folded("mul", term) for term in terms])
    if op == "reduce":
        return _reduced(expr, a)
    if op in ("div", "floordiv"):
        return _quotient(expr, a, b)
    if op in ("rem", "mod"):
        at_points = (a.lo == a.hi) & (b.lo == b.hi) & (b.lo != 0)
        return _where(at_points, _corners(np.fmod if op == "rem" else np.mod, a, b))
    if op in ("eq", "zero"):
        b = b if op == "eq" else Interval(0.0, 0.0)
        return Interval((a.lo >= b.hi) & (a.hi <= b.lo), (a.lo <= b.hi) & (b.lo <= a.hi))
    if op == "abs":
        return Interval(np.maximum(np.maximum(a.lo, -a.hi), 0.0), np.maximum(-a.lo, a.hi))
    if op in ("sin", "cos"):
        return Interval(-1.0, 1.0)
    if op in _LOGIC and expr.dtype is BOOL:
        return _corners(_LOGIC[op], *operands)
    if op not in _MONOTONE:
        return _ANY
    if op in ("sqrt", "log"):
        operands = [_each_end(lambda end: np.maximum(end, 0.0), a)]
    found = _corners(_MONOTONE[op], *operands)
    if op in _APPROXIMATE and expr.dtype.is_float:
        found = _corners(np.multiply, found, Interval(1 - _LIBRARY_ERROR, 1 + _LIBRARY_ERROR))
    return _where(a.lo >= 0, found) if op == "pow" else found


def _folded(op: Op, operands: Sequence[Interval]) -> Interval:
    return reduce(lambda a, b: _corners(_MONOTONE[op], a, b), operands)


def _quotient(expr: Expr, a: Interval, b: Interval) -> Interval:
    if expr.dtype.is_float:
        return _where((b.lo >= 0) | (b.hi < 0), _corners(np.divide, a, b))
    whole = np.floor if expr.op == "floordiv" else np.trunc
    found = _corners(lambda x, d: np.where(d == 0, 0.0, whole(np.divide(x, d))), a, b)
    return _where((b.lo > 0) | (b.hi < 0) | (b.lo == b.hi), found)


def _reduced(total: Expr, term: Interval) -> Interval:
    count = index.lift(index.points(total.args[1:]))
    if total.reducer == "add":
        return _corners(_MONOTONE["mul"], term, Interval(float(count.lo), float(count.hi)))
    if total.reducer not in ("min", "max"):
        return _ANY
    empty = math.inf if total.reducer == "min" else -math.inf
    return term if count.lo > 0 else hull([term, Interval(empty, empty)])
