"""Winograd's minimal filtering along one axis, by evaluating polynomials at 0, at pairs of points, and at infinity."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from onnx_strata.dialects import scalar
from onnx_strata.dialects.expr import Expr

PAIRS = {4: (1.0,), 6: (0.625, 1.5)}
"""By the number of points. Points whose product is near 1 round least, and floats hold these ones' powers exactly."""


def _combination(terms: Iterable[tuple[float, Expr]]) -> Expr:
    """The sum of factor * value. It starts with a term that needs no multiplication, if there is one."""
    (factor, total), *others = sorted(((float(f), v) for f, v in terms if f), key=lambda term: term[0] != 1)
    total = total * factor
    for factor, value in others:
        total = _plus(total, factor, value)
    return total


def _plus(total: Expr, factor: float, value: Expr) -> Expr:
    """total + factor * value, as one operation."""
    if abs(factor) == 1:
        return total + value if factor > 0 else total - value
    return scalar.apply("fma", value, factor, total)


@dataclass(frozen=True)
class Filter:
    """Gives `outputs` neighbouring results of a kernel of `taps` from `points` multiplications."""

    outputs: int
    taps: int

    @property
    def points(self) -> int:
        return self.outputs + self.taps - 1

    def _finite(self) -> list[float]:
        return [0.0, *(sign * point for point in PAIRS[self.points] for sign in (1, -1))]

    def _vanishing(self, but: float | None) -> Any:
        """The coefficients, lowest first, of the polynomial that is zero at all finite points but one."""
        return np.polynomial.polynomial.polyfromroots([point for point in self._finite() if point != but])

    def weights(self) -> Any:
        """The matrix that takes a kernel's taps to its factors at the points."""
        scales = [np.polynomial.polynomial.polyval(point, self._vanishing(point)) for point in self._finite()]
        rows = np.vander(self._finite(), self.taps, increasing=True) / np.array(scales)[:, None]
        return np.vstack([rows, np.eye(self.taps)[-1]])

    def spread(self, inputs: Sequence[Expr]) -> list[Expr]:
        """From `points` neighbouring inputs to their factors. A pair of points shares its even and its odd terms."""
        factors = [_combination(zip(self._vanishing(0.0), inputs))]
        for point in PAIRS[self.points]:
            row = self._vanishing(point)
            even, odd = _combination(zip(row[::2], inputs[::2])), _combination(zip(row[1::2] / point, inputs[1::2]))
            factors += [_plus(even, point, odd), _plus(even, -point, odd)]
        return [*factors, _combination(zip(self._vanishing(None), inputs))]

    def gather(self, products: Sequence[Expr]) -> list[Expr]:
        """From the products at the points to the results."""
        first, *paired, last = products
        halves = [list(map(op, paired[::2], paired[1::2])) for op in (operator.add, operator.sub)]

        def result(n: int) -> Expr:
            """The sum of point ** n * product. A pair gives its sum for an even n, and else its difference."""
            ends = [(n == 0, first), (n == self.outputs - 1, last)]
            return _combination([*ends, *zip(np.power(PAIRS[self.points], n), halves[n % 2])])

        return list(map(result, range(self.outputs)))


def transformed_weights(weights: Any, filters: Sequence[Filter]) -> Any:
    """From columns by each filter's taps by channels, to columns by all points by channels."""
    matrix = reduce(np.kron, (each.weights() for each in filters))
    flat = weights.reshape(len(weights), matrix.shape[1], -1)
    return np.stack([(matrix @ column).astype(weights.dtype) for column in flat])
