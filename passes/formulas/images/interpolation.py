"""Reading a tensor between its elements: the filters, and the tables of what each sample reads."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from onnx_strata.dialects.dtypes import F64, I32, INDEX, DType
from onnx_strata.dialects.expr import Dim, Expr
from onnx_strata.passes.formulas.language import (
    Tensor,
    cast,
    clamp,
    compute,
    elementwise,
    floor,
    maximum,
    primitive,
    require,
    round_even,
    sum_over,
    where,
)


class Filter(NamedTuple):
    """The weight of an element by its distance from the sample. It is zero from `radius` on."""

    radius: int
    weight: Callable[[Expr], Expr]


LINEAR = Filter(1, lambda distance: maximum(1 - distance, 0))


def cubic(a: float = -0.75) -> Filter:
    """Keys' cubic convolution."""

    def weight(d: Expr) -> Expr:
        near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (d - 1) * (d - 2) * (d - 2)
        return where(d >= 2, 0, where(d < 1, near, far))

    return Filter(2, weight)


def neighbour(coordinate: Expr, tap: Dim, reach: Dim, dtype: DType = INDEX) -> tuple[Expr, Expr]:
    """One of the 2 * reach elements around a coordinate: its index as `dtype`, and its distance."""
    below, step = floor(coordinate), tap + 1 - reach
    return cast(below, dtype) + step, abs(coordinate - below - cast(step, coordinate.dtype))


class Taps:
    """The elements along one axis that each of the coordinates reads, and their weights. Channels share them."""

    def __init__(self, coordinates: Tensor, kind: Filter, dtype: DType, place: Callable[[Expr], Expr] | None = None):
        self.count = 2 * kind.radius

        def tap(*i: Expr) -> tuple[Expr, Expr]:
            source, distance = neighbour(
                coordinates.at(*i[:-1]), i[-1], kind.radius, I32
            )  # an index has no vector form
            return cast(place(source) if place else source, I32), kind.weight(cast(distance, dtype))

        self.sources = compute((*coordinates.shape, self.count), lambda *i: tap(*i)[0])
        self.weights = compute((*coordinates.shape, self.count), lambda *i: tap(*i)[1])


def sample(x: Tensor, leading: Sequence[Expr], axes: Sequence[Taps], point: Sequence[Expr]) -> Expr:
    """x[*leading], read at the coordinates that `axes` have for `point`. It is zero all around."""

    def term(*tap: Expr) -> Expr:
        value = x[*leading, *(axis.sources.at(*point, t) for axis, t in zip(axes, tap))]
        return math.prod((axis.weights.at(*point, t) for axis, t in zip(axes, tap)), start=value)

    return sum_over([axis.count for axis in axes], term)


def near_the_input(coordinate: Expr, extent: Dim) -> Expr:
    """Brings a coordinate in to where it still has no tap in the input, so that an infinite one has finite weights."""
    return clamp(coordinate, -3, cast(extent + 2, coordinate.dtype))


def by_parts(operation: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """A linear operation with real weights, on a tensor that may be complex."""
    if x.dtype.kind != "complex":
        return operation(x)
    return elementwise(primitive("complex"), *(operation(elementwise(primitive(p), x)) for p in ("real", "imag")))


def in_floats(operation: Callable[[Tensor], Tensor], x: Tensor, rounded: bool = False) -> Tensor:
    """An interpolation of numbers of any type. Integer results saturate, and are truncated unless `rounded`."""
    require(x.dtype.kind not in ("bool", "string"), f"{x} cannot be interpolated: use mode 'nearest'")
    if not x.dtype.is_integer:
        return by_parts(operation, x)

    def narrowed(value: Expr) -> Expr:
        return cast(clamp(round_even(value) if rounded else value, *x.dtype.limits), x.dtype)

    return elementwise(narrowed, operation(x.astype(F64)))
