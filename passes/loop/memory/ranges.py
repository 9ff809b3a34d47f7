"""Bounds on indices, for many runs of loop iterations at once."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from onnx_strata.dialects import index
from onnx_strata.dialects.expr import Expr

_UNBOUNDED = float(1 << 62)
"""Stands for infinity, which a factor of zero would turn into NaN."""


class Range(NamedTuple):
    """From `lo` to `hi`, both included. Each is a float, or an array with an entry per run of iterations."""

    lo: Any
    hi: Any


class Ranges:
    """Bounds the indices where each loop counter is within its given range. Symbols and data may be anything."""

    def __init__(self, counters: Mapping[Expr, Range]) -> None:
        self.counters = counters
        self._known = dict(counters)

    def __call__(self, expr: Expr) -> Range:
        if expr not in self._known:
            self._known[expr] = self._bound(expr)
        return self._known[expr]

    def _bound(self, expr: Expr) -> Range:
        if expr.op == "poly":
            terms = [self._term(factor, atoms) for atoms, factor in index.terms(expr).items()]
            return Range(sum(term.lo for term in terms), sum(term.hi for term in terms))
        if expr.op in ("min", "max"):
            pick, (a, b) = np.minimum if expr.op == "min" else np.maximum, map(self, expr.args)
            return Range(pick(a.lo, b.lo), pick(a.hi, b.hi))
        if expr.op in ("floordiv", "mod") and expr.args[1].op == "const" and (divisor := expr.args[1].integer) > 0:
            lo, hi = self(expr.args[0])
            first, last = lo // divisor, hi // divisor
            if expr.op == "floordiv":
                return Range(first, last)
            return Range(np.where(first == last, lo % divisor, 0), np.where(first == last, hi % divisor, divisor - 1))
        return Range(float(max(expr.lo, -_UNBOUNDED)), float(min(expr.hi, _UNBOUNDED)))

    def _term(self, factor: int, atoms: tuple[Expr, ...]) -> Range:
        if len(atoms) == 1:
            lo, hi = self(atoms[0])
            return Range(factor * lo, factor * hi) if factor > 0 else Range(factor * hi, factor * lo)
        product = Range(float(factor), float(factor))
        for atom in atoms:
            corners = np.broadcast_arrays(*(a * b for a in product for b in self(atom)))
            product = Range(np.min(corners, 0), np.max(corners, 0))
        return product
