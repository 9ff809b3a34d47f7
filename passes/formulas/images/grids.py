"""Sampling an image at the points of a grid."""

from __future__ import annotations

from functools import partial

from onnx_strata.dialects.dtypes import INDEX
from onnx_strata.dialects.expr import Dim, Expr
from onnx_strata.passes.formulas.images.interpolation import LINEAR, Taps, cubic, in_floats, near_the_input, sample
from onnx_strata.passes.formulas.language import (
    Tensor,
    cast,
    clamp,
    compute,
    elementwise,
    maximum,
    minimum,
    require,
    round_even,
)
from onnx_strata.passes.formulas.operands import dims, require_choice, require_shape
from onnx_strata.passes.formulas.registry import lowers, lowers_contrib
from onnx_strata.passes.formulas.structure.movement import stored_channels_last


def _padded(i: Expr, extent: Dim, mode: str, align_corners: int) -> Expr:
    """The element that stands at an index outside the input."""
    if mode == "reflection":
        period = maximum(2 * extent - 2 * align_corners, 1)
        phase = cast(i, INDEX) % period
        return minimum(phase, period - (1 - align_corners) - phase)
    return clamp(i, 0, extent - 1) if mode == "border" else i


@lowers("GridSample", since=16)
@lowers_contrib("GridSample")
def grid_sample(
    x: Tensor, grid: Tensor, *, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: int = 0
) -> Tensor:
    require_choice("mode", mode, ("nearest", "linear", "cubic", "bilinear", "bicubic"))
    require_choice("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    require(x.rank == grid.rank >= 3, f"input {x} and grid {grid} must have the same rank, at least 3")
    require_shape(grid, (x.shape[0], *grid.shape[1:-1], x.rank - 2), "the grid")
    shape = (*x.shape[:2], *grid.shape[1:-1])

    def coordinate(d: int, *point: Expr) -> Expr:
        unit, extent = grid.at(*point, x.rank - 1 - d) + 1, cast(x.shape[d], grid.dtype)
        at = unit / 2 * (extent - 1) if align_corners else (unit * extent - 1) / 2
        return at if padding_mode == "reflection" else near_the_input(at, x.shape[d])

    coordinates = [compute(grid.shape[:-1], partial(coordinate, d)) for d in range(2, x.rank)]
    places = [partial(_padded, extent=n, mode=padding_mode, align_corners=bool(align_corners)) for n in x.shape[2:]]
    if mode == "nearest":
        sources = [elementwise(lambda v, f=f: f(cast(round_even(v), INDEX)), at) for at, f in zip(coordinates, places)]
        return compute(shape, lambda n, c, *point: x[n, c, *(source.at(n, *point) for source in sources)])

    def interpolate(y: Tensor) -> Tensor:
        axes = [Taps(at, cubic() if "cubic" in mode else LINEAR, y.dtype, f) for at, f in zip(coordinates, places)]
        return stored_channels_last(compute(shape, lambda n, c, *point: sample(y, (n, c), axes, (n, *point))))

    return in_floats(interpolate, x)


@lowers("AffineGrid", since=20)
def affine_grid(theta: Tensor, size: Tensor, *, align_corners: int) -> Tensor:
    batch, _, *extents = dims(size)
    require_shape(theta, (batch, len(extents), len(extents) + 1), "theta")

    def element(n: Expr, *i: Expr) -> Expr:
        total = theta.at(n, i[-1], len(extents))
        for column, (position, extent) in enumerate(zip(i[-2::-1], extents[::-1])):
            steps, offset = (maximum(extent - 1, 1), 0) if align_corners else (extent, 1)
            unit = cast(2 * position + offset - steps, theta.dtype) / cast(steps, theta.dtype)
            total += theta.at(n, i[-1], column) * unit
        return total

    return compute((theta.shape[0], *extents, len(extents)), element)
