"""A loop's counters, and how many runs its condition allows them."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import NamedTuple, TypeAlias

import numpy as np
from xdsl.ir import SSAValue

from onnx_strata.dialects import index, scalar
from onnx_strata.dialects.core import returned
from onnx_strata.dialects.dtypes import BOOL
from onnx_strata.dialects.expr import Expr, find, rewrite, walk
from onnx_strata.dialects.tensor import IfOp
from onnx_strata.dialects.types import tensor_type
from onnx_strata.passes.formulas.builder import current
from onnx_strata.passes.formulas.intervals import ENDLESS, Interval, Known, hull, interval

Place: TypeAlias = SSAValue | Expr
"""Where a loop's body finds a number: in a tensor of one element, or in a symbol."""

_ZERO = Interval(0.0, 0.0)
_FLOAT_PRECISION_BITS = 23
_DEEPEST = 8
"""The most operations between a counter and its next value."""


class Counter(NamedTuple):
    """A number that each run adds a `stride` to, or else multiplies by a `factor`."""

    start: Interval
    stride: Interval = _ZERO
    factor: float = 1

    def after(self, runs: int) -> Interval:
        with np.errstate(all="ignore"):
            scale = np.float64(self.factor) ** runs
            ends = [(x * scale if x else 0) + (runs * d if runs else 0) for x, d in zip(self.start, self.stride)]
        return Interval(*ends)

    def up_to(self, runs: int) -> Interval:
        return hull([self.start, self.after(runs)])


class Count(NamedTuple):
    """The most runs of a loop, which may be infinite. It `is_reached` if no data can end the loop sooner."""

    runs: float
    is_reached: bool
    counters: Mapping[Place, Counter]


def count_runs(going: Expr, step: Expr, numbers: Mapping[Place, tuple[Expr, Expr]]) -> Count:
    """`going` says whether another run follows. `numbers` gives the first and the next value of each carried one."""
    tests = scalar.conjuncts(_through_branches(going))
    unclamped = _unclamped(tests)
    assumed = dict.fromkeys(tests, index.TRUE) | {~test: index.FALSE for test in tests} | unclamped
    tests = rewrite(tests, given=unclamped)
    following = {place: rewrite([_through_branches(new)], given=assumed)[0] for place, (_, new) in numbers.items()}
    known = dict(current().ranges)
    starts = {place: interval(first, known) for place, (first, _) in numbers.items()}
    known |= {place: starts[place] for place, new in following.items() if _is_read_of(place, new)}
    counters = {place: _counter(place, starts[place], new, known) for place, new in following.items()}
    found = {place: counter for place, counter in counters.items() if counter}
    found[step] = Counter(_ZERO, Interval(1.0, 1.0))

    def at(run: int) -> Known:
        return known | {place: counter.after(run) for place, counter in found.items()}

    condition = scalar.all_of(_as_inequality(test, at(0), at(1)) for test in tests)

    def is_last(run: int) -> bool:
        return interval(condition, at(run)).hi == 0

    loads = find([condition], "load")
    past = next((1 << n for n in range(ENDLESS.bit_length() - 1) if is_last(1 << n)), None)
    if past is None:
        return Count(math.inf, False, found)
    runs = bisect_left(range(past), True, key=is_last) + 1
    if any(load.dtype.is_float and load.tensor in found for load in loads):  # each sum is rounded
        runs += 1 + (runs * runs >> _FLOAT_PRECISION_BITS)
    return Count(runs, all(load.tensor in found for load in loads), found)


def _through_branches(expr: Expr) -> Expr:
    """With a select for each result of an If, which is how `and` and `break` are exported."""

    def rule(each: Expr) -> Expr | None:
        if each.op != "load" or not isinstance(op := each.tensor.owner, IfOp) or tensor_type(each.tensor).size != 1:
            return None
        known, position = current().known, op.results.index(each.tensor)
        paths = [known.elements(returned(region.block)[position])[0] for region in op.regions]
        test, then, otherwise = map(_through_branches, [op.bound()[0], *paths])
        then, otherwise = (
            rewrite([x], given={test: holds})[0] for x, holds in ((then, index.TRUE), (otherwise, index.FALSE))
        )
        if each.dtype is BOOL:
            return (test & then) | (~test & otherwise)
        return scalar.select(test, then, otherwise)

    return rewrite([expr], rule)[0]


def _unclamped(tests: Sequence[Expr]) -> dict[Expr, Expr]:
    """min(i + 3, n)  ->  i + 3,  if the loop ends once it is n. Likewise for max."""
    found = {}
    for extreme in (each for each in walk(tests) if each.op in ("min", "max")):
        for free, end in (extreme.args, extreme.args[::-1]):
            if scalar.all_of(rewrite(tests, given={extreme: end})) is index.FALSE:
                found[extreme] = free
    return {extreme: rewrite([free], given=found)[0] for extreme, free in found.items()}


def _is_read_of(place: Place, expr: Expr) -> bool:
    while expr.op == "cast":
        expr = expr.args[0]
    return expr is place or (expr.op == "load" and expr.tensor is place)


def _counter(place: Place, start: Interval, new: Expr, known: Known) -> Counter | None:
    if isinstance(place, Expr):
        return Counter(start, interval(new - place, known))
    if stride := _stride(place, new, known, _DEEPEST):
        return Counter(start, stride)
    while new.op == "cast":
        new = new.args[0]
    if new.op in ("mul", "div"):
        old, factor = new.args[::-1] if new.op == "mul" and new.args[0].op == "const" else new.args
        if _is_read_of(place, old) and factor.op == "const" and factor.number > 1:
            return Counter(start, factor=factor.number if new.op == "mul" else 1 / factor.number)
    return None


def _stride(place: SSAValue, new: Expr, known: Known, depth: int) -> Interval | None:
    """What it adds to the number in that place, if it is such a sum."""
    if _is_read_of(place, new):
        return _ZERO
    if depth == 0 or new.op not in ("add", "sub", "select", "cast"):
        return None
    match new.op, [_stride(place, arg, known, depth - 1) for arg in new.args]:
        case "add" | "sub", [Interval(lo, hi), _]:
            other = interval(new.args[1], known)
            return Interval(lo + other.lo, hi + other.hi) if new.op == "add" else Interval(lo - other.hi, hi - other.lo)
        case "add", [_, Interval(lo, hi)]:
            other = interval(new.args[0], known)
            return Interval(lo + other.lo, hi + other.hi)
        case "select", [_, Interval() as then, Interval() as otherwise]:
            return hull([then, otherwise])
        case "cast", [stride]:
            return stride
    return None


def _as_inequality(test: Expr, first: Known, second: Known) -> Expr:
    """i != n  ->  i < n,  if i starts at n or below, and goes up by one. Likewise downwards."""
    if (
        test.op != "not"
        or test.args[0].op not in ("eq", "zero")
        or test.args[0].args[0].dtype.kind not in ("int", "index")
    ):
        return test
    difference = reduce(Expr.__sub__, test.args[0].args)
    for rising in (difference, -difference):
        before, after = interval(rising, first), interval(rising, second)
        if before.hi <= 1 and (after.lo - before.lo, after.hi - before.hi) == (1, 1):
            return rising < 0
    return test
