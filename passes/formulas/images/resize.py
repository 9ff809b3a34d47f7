"""Resize and Upsample, one axis after another.

Extents and coordinates are worked out in float32, as in ONNX Runtime: the rounding decides which element is nearest.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

from onnx_strata.dialects import index, scalar
from onnx_strata.dialects.diagnostics import Status
from onnx_strata.dialects.dtypes import F32, F64, I32, INDEX
from onnx_strata.dialects.expr import Dim, Expr, Operand, to_dim
from onnx_strata.dialects.scalar import all_of, const
from onnx_strata.passes.formulas.builder import current
from onnx_strata.passes.formulas.images.interpolation import LINEAR, Filter, cubic, in_floats, neighbour
from onnx_strata.passes.formulas.language import (
    Tensor,
    cast,
    ceil,
    ceildiv,
    clamp,
    compute,
    constant,
    equal,
    floor,
    maximum,
    minimum,
    replaced,
    require,
    sum_over,
    where,
    within,
)
from onnx_strata.passes.formulas.operands import axes_of, dims, require_choice
from onnx_strata.passes.formulas.registry import lowers

_CENTRED = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
_CROP = "tf_crop_and_resize"
_TRANSFORMS = (*_CENTRED, _CROP, "asymmetric", "align_corners", "tf_half_pixel_for_nn")


class _Rounding(NamedTuple):
    of_float: Callable[[Expr], Expr]
    of_fraction: Callable[[Expr, int], Dim]


_ROUNDINGS = {
    "floor": _Rounding(floor, lambda a, b: a // b),
    "ceil": _Rounding(ceil, ceildiv),
    "round_prefer_floor": _Rounding(lambda x: ceil(x - 0.5), lambda a, b: ceildiv(2 * a - b, 2 * b)),
    "round_prefer_ceil": _Rounding(lambda x: floor(x + 0.5), lambda a, b: (2 * a + b) // (2 * b)),
}


@dataclass
class _Axis:
    """An axis that goes from `old` elements to `new`."""

    number: int
    old: Dim
    new: Dim
    scale: Expr
    transform: str
    start: Operand = 0.0
    end: Operand = 1.0

    @property
    def is_unchanged(self) -> bool:
        return self.scale == 1 and cast(self.start, F32) == 0 and cast(self.end, F32) == 1

    def coordinate(self, position: Expr) -> Expr:
        """Where a position of the output lies in the input."""
        o, old, new, start, end = (cast(v, F32) for v in (position, self.old, self.new, self.start, self.end))
        centred = (o + 0.5) / self.scale - 0.5
        if self.transform == _CROP:
            spread = start * (old - 1) + o * (end - start) * (old - 1) / (new - 1)
            return where(new > 1, spread, 0.5 * (start + end) * (old - 1))
        return {
            "half_pixel": centred,
            "half_pixel_symmetric": old / 2 * (1 - new / (self.scale * old)) + centred,
            "pytorch_half_pixel": where(new > 1, centred, 0),
            "asymmetric": o / self.scale,
            "align_corners": where(new > 1, o * (old - 1) / (new - 1), 0),
            "tf_half_pixel_for_nn": where(equal(self.scale, 1), o, (o + 0.5) / self.scale),
        }[self.transform]

    def nearest(self, rounding: str | None) -> Callable[[Expr], Expr]:
        """The element that each position takes. Without a rounding, it is down when growing and up when shrinking."""
        factor = int(self.scale.number) if self.scale.op == "const" else 0
        if factor and self.scale == factor and self.transform in (*_CENTRED, "asymmetric"):
            # A whole factor needs no table: the coordinate is the fraction (2 * o + shift) / (2 * factor).
            shift, exact = (1 - factor) * (self.transform in _CENTRED), _ROUNDINGS[rounding or "floor"].of_fraction
            return lambda o: clamp(exact(2 * o + shift, 2 * factor), 0, self.old - 1)

        def source(o: Expr) -> Expr:
            at = self.coordinate(o)
            whole = _ROUNDINGS[rounding].of_float(at) if rounding else where(self.scale < 1, ceil(at), floor(at))
            return cast(clamp(cast(whole, INDEX), 0, self.old - 1), I32)

        return compute([self.new], source).at

    def reach(self, radius: int, stretch: Expr) -> Dim:
        """How many elements on each side of a coordinate a filter covers, when distances count `stretch` times."""
        most = 2 * radius * maximum(self.old, 1)  # a scale under 1 / (2 * old) leaves no output
        if stretch.reads:
            return to_dim(most)
        return current().extent(clamp(cast(ceil(radius / stretch), INDEX), radius, most), limited=False)

    def is_inside(self, position: Expr) -> Expr:
        at = self.coordinate(position)
        return (at >= 0) & (at <= cast(self.old - 1, F32))


def _nearest(x: Tensor, axes: Sequence[_Axis], rounding: str | None) -> Tensor:
    sources = {axis.number: axis.nearest(rounding) for axis in axes}
    extents = {axis.number: axis.new for axis in axes}
    shape = [extents.get(d, n) for d, n in enumerate(x.shape)]
    return compute(shape, lambda *i: x.at(*(sources[d](o) if d in sources else o for d, o in enumerate(i))))


def _filtered(x: Tensor, axis: _Axis, kind: Filter, antialias: int, exclude_outside: int) -> Tensor:
    """`x` interpolated along one axis."""
    stretch = minimum(axis.scale, 1) if antialias else cast(1, F32)
    reach, d = axis.reach(kind.radius, stretch), axis.number
    coordinates, count = compute([axis.new], axis.coordinate), 2 * reach

    def weight(o: Expr, t: Expr) -> Expr:
        place, distance = neighbour(coordinates.at(o), t, reach)
        value = kind.weight(cast(distance, x.dtype) * cast(stretch, x.dtype))
        return where(within([place], [axis.old]), value, 0) if exclude_outside else value

    def source(o: Expr, t: Expr) -> Expr:
        # A tap without weight stays at the coordinate, so that it brings in no NaN from elsewhere.
        place = where(equal(weight(o, t), 0), coordinates.index_at(o), neighbour(coordinates.at(o), t, reach)[0])
        return cast(clamp(place, 0, axis.old - 1), I32)

    def share(o: Expr, t: Expr) -> Expr:
        return weight(o, t) / totals.at(o) if antialias or exclude_outside else weight(o, t)

    totals = compute([axis.new], lambda o: sum_over(count, lambda t: weight(o, t)))
    # With an open number of taps, tables would take the product of two bounds.
    sources, shares = (compute((axis.new, count), f).at if isinstance(count, int) else f for f in (source, share))

    def element(*i: Expr) -> Expr:
        def term(t: Any) -> Expr:
            return x.at(*replaced(i, d, sources(i[d], t))) * shares(i[d], t)

        return reduce(Expr.__add__, map(term, range(count))) if count in (2, 4) else sum_over(count, term)

    return compute(replaced(x.shape, d, axis.new), element)


def _interpolated(
    x: Tensor, axes: Sequence[_Axis], kind: Filter, antialias: int = 0, exclude_outside: int = 0
) -> Tensor:
    # Shrinking first leaves less for the other passes. So does the innermost axis, which cannot be read in vectors.
    order = sorted(axes, key=lambda axis: (axis.scale.hi > 1, -axis.number))
    step = partial(_filtered, kind=kind, antialias=antialias, exclude_outside=exclude_outside)
    # The specification is silent on integers; ONNX Runtime truncates in the plain linear mode only.
    return in_floats(lambda y: reduce(step, order, y), x, rounded=bool(antialias) or kind is not LINEAR) if axes else x


def _by_scales(extents: Sequence[Dim], scales: Tensor) -> list[tuple[Dim, Expr]]:
    def scaled(extent: Dim, scale: Expr) -> Dim:
        require((scale > 0) & (scale < scalar.INDEX_LIMIT), "the scales must be positive and finite", Status.VALUE)
        if scale.op == "const" and (64 * scale.number).is_integer():  # exact, and so open to the index algebra
            return to_dim(extent * int(64 * scale.number) // 64)
        return cast(cast(extent, F32) * scale, INDEX)

    return [(scaled(n, scale), scale) for n, scale in zip(extents, scales.elements())]


def _by_sizes(extents: Sequence[Dim], sizes: Tensor, policy: str) -> list[tuple[Dim, Expr]]:
    def ratio(new: Dim, old: Dim) -> Expr:
        whole = 1 if new == old else index.divide_exactly(new, old)
        return cast(whole, F32) if isinstance(whole, int) else cast(new, F32) / cast(maximum(old, 1), F32)

    require_choice("keep_aspect_ratio_policy", policy, ("stretch", "not_larger", "not_smaller"))
    require(all_of(new >= 0 for new in dims(sizes)), "the sizes must not be negative")
    scales = [ratio(new, old) for new, old in zip(dims(sizes), extents)]
    if policy == "stretch":
        return list(zip(dims(sizes), scales))
    scale = (minimum if policy == "not_larger" else maximum)(*scales)
    return [(cast(cast(cast(n, F32) * scale, F64) + 0.5, INDEX), scale) for n in extents]


def _changed_axes(
    x: Tensor, numbers: Sequence[int], targets: Sequence[tuple[Dim, Expr]], transform: str, roi: Sequence[Expr] = ()
) -> list[_Axis]:
    axes = []
    for n, (d, (new, scale)) in enumerate(zip(numbers, targets)):
        axes.append(axis := _Axis(d, x.shape[d], current().extent(new), scale, transform, *roi[n :: len(numbers)]))
        require((index.lift(axis.old) > 0) | equal(axis.new, 0), f"axis {d} of {x} is empty, and cannot grow")
    return [axis for axis in axes if not axis.is_unchanged]


@lowers("Resize", since=11)
def resize(
    x: Tensor,
    roi: Tensor | None,
    scales: Tensor | None,
    sizes: Tensor | None,
    *,
    mode: str,
    coordinate_transformation_mode: str,
    nearest_mode: str,
    cubic_coeff_a: float,
    exclude_outside: int,
    extrapolation_value: float,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
) -> Tensor:
    transform, numbers = coordinate_transformation_mode, axes_of(axes or range(x.rank), x.rank)
    require_choice("mode", mode, ("nearest", "linear", "cubic"))
    require_choice("coordinate_transformation_mode", transform, _TRANSFORMS)
    require_choice("nearest_mode", nearest_mode, _ROUNDINGS)
    given = [operand for operand in (scales, sizes) if operand is not None and operand.size != 0]
    require(len(given) == 1, "it needs either scales or sizes, and not both")
    require(given[0].size == len(numbers), f"{given[0]} must have one element for each of {len(numbers)} axes")
    extents = [x.shape[d] for d in numbers]
    targets = _by_sizes(extents, sizes, keep_aspect_ratio_policy) if sizes is given[0] else _by_scales(extents, *given)
    region = roi.elements() if roi is not None and transform == _CROP else []
    require(len(region) in (0, 2 * len(numbers)), f"roi {roi} must have a start and an end for {len(numbers)} axes")
    changed = _changed_axes(x, numbers, targets, transform, region)
    if mode == "nearest":
        y = _nearest(x, changed, nearest_mode)
    else:
        y = _interpolated(x, changed, LINEAR if mode == "linear" else cubic(cubic_coeff_a), antialias, exclude_outside)
    return _extrapolated(y, changed, extrapolation_value) if region else y


def _extrapolated(y: Tensor, axes: Sequence[_Axis], value: float) -> Tensor:
    """`y` with a value at the positions that lie outside the input."""
    inside = {axis.number: compute([axis.new], axis.is_inside) for axis in axes}
    outside = const("" if y.dtype.kind == "string" else y.dtype.numpy.type(value), y.dtype)
    return compute(y.shape, lambda *i: where(all_of(inside[d].at(i[d]) for d in inside), y.at(*i), outside))


@lowers("Resize", since=10)
@lowers("Upsample", since=7)
def upsample(x: Tensor, scales: Tensor | Sequence[float], *, mode: str) -> Tensor:
    require_choice("mode", mode, ("nearest", "linear", "bilinear"))
    scales = scales if isinstance(scales, Tensor) else constant(scales, F32)
    require(scales.size == x.rank, f"{scales} must have one element for each of {x.rank} axes")
    changed = _changed_axes(x, range(x.rank), _by_scales(x.shape, scales), "asymmetric")
    return _nearest(x, changed, None) if mode == "nearest" else _interpolated(x, changed, LINEAR)


@lowers("Upsample")
def upsample_image(x: Tensor, *, height_scale: float, width_scale: float, mode: str) -> Tensor:
    return upsample(x, [1, 1, height_scale, width_scale], mode=mode)
