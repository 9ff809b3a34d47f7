"""Pools over regions of interest, whose corners are data."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from onnx_strata.dialects import scalar
from onnx_strata.dialects.dtypes import INDEX
from onnx_strata.dialects.expr import Dim, Expr
from onnx_strata.passes.formulas.language import (
    Tensor,
    cast,
    ceil,
    clamp,
    floor,
    full,
    maximum,
    minimum,
    require,
    where,
)
from onnx_strata.passes.formulas.operands import chosen, require_all_below, require_choice, require_shape
from onnx_strata.passes.formulas.registry import lowers
from onnx_strata.passes.formulas.routine import Routine
from onnx_strata.passes.formulas.structure.movement import channels_first, take


def _require_images(x: Tensor, numbers: Tensor) -> None:
    require(x.rank == 4, f"input {x} must have rank 4")
    require_all_below(numbers, x.shape[0], "a region's batch index is outside the batch")


@lowers("MaxRoiPool")
def max_roi_pool(x: Tensor, rois: Tensor, *, pooled_shape: Sequence[int], spatial_scale: float) -> Tensor:
    require_shape(rois, (rois.shape[0], 5), "rois")
    require(len(pooled_shape) == 2 and min(pooled_shape) > 0, "pooled_shape must be two positive numbers")
    _require_images(x, take(rois, 1, 0))
    r = Routine()
    y = r.array(x.dtype, (rois.shape[0], x.shape[1], *pooled_shape))

    def span(roi: Expr, d: int, cell: Expr) -> tuple[Expr, Expr]:
        """The first element of a cell along an axis, and how many it has."""
        corners = [rois.at(roi, column - d) * spatial_scale for column in (2, 4)]
        start, end = (r.let(where(v < 0, ceil(v - 0.5), floor(v + 0.5))) for v in corners)
        step = maximum(end - start + 1, 1) / pooled_shape[d]
        edges = floor(cast(cell, x.dtype) * step), ceil(cast(cell + 1, x.dtype) * step)
        first, last = (r.let(clamp(cast(start + edge, INDEX), 0, x.shape[2 + d])) for edge in edges)
        return first, maximum(last - first, 0)

    for roi, i, j in r.ranges((rois.shape[0], *pooled_shape)):
        (top, height), (left, width) = span(roi, 0, i), span(roi, 1, j)
        for c in r.range(x.shape[1]):
            best = r.variable(where((height > 0) & (width > 0), scalar.identity("max", x.dtype), 0))
            for row, column in r.ranges((height, width)):
                best.set(maximum(best.get, x[rois.at(roi, 0), c, top + row, left + column]))
            y[roi, c, i, j] = best.get
    return r.finish(y)[0]


class _Span(NamedTuple):
    """One of RoiAlign's cells along one axis."""

    start: Expr
    width: Expr
    samples: Expr


def _cell_samples(r: Routine, span: _Span, extent: Dim, adaptive: bool) -> Iterator[list[tuple[Expr, Expr]]]:
    """Loops over the samples of a cell along one axis. Gives each one's two (index, weight), or weights of zero."""
    start, width, count = span
    first, trips, parts = scalar.zero(INDEX), count, cast(count, width.dtype)
    if adaptive:
        # These are over half an element apart. However large the region, only those around the input take time.
        first = r.let(maximum(minimum(cast((-1 - start) * parts / width, INDEX) - 2, count - 1), 0))
        trips = minimum(count - first, 2 * extent + 8)
    for n in r.range(trips):
        at, last = r.let(start + (cast(first + n, width.dtype) + 0.5) * width / parts), cast(extent - 1, width.dtype)
        inside, clamped = (at >= -1) & (at <= last + 1), clamp(at, 0, last)
        low, fraction = r.let(cast(clamped, INDEX)), clamped - floor(clamped)
        weights = r.let(where(inside, 1 - fraction, 0)), r.let(where(inside, fraction, 0))
        yield [(low, weights[0]), (minimum(low + 1, extent - 1), weights[1])]


@lowers("RoiAlign", since=10)
def roi_align(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> Tensor:
    """Mode 'max' takes the largest weighted corner of any sample, as ONNX's own tests and ONNX Runtime do."""
    require_choice("mode", mode, ("avg", "max"))
    transforms, cells = {"half_pixel": True, "output_half_pixel": False}, (output_height, output_width)
    centred = chosen("coordinate_transformation_mode", coordinate_transformation_mode, transforms)
    require(min(cells) > 0 and sampling_ratio >= 0, "the output must not be empty, nor sampling_ratio negative")
    require_shape(rois, (*batch_indices.shape, 4), "rois")
    _require_images(x, batch_indices)
    r = Routine()
    pixels, y = x.transpose([0, 2, 3, 1]), r.copy(full((rois.shape[0], *cells, x.shape[1]), 0, x.dtype))

    def span(roi: Expr, d: int, cell: Expr) -> _Span:
        start, end = (r.let(rois.at(roi, column - d) * spatial_scale - 0.5 * centred) for column in (1, 3))
        width = r.let((end - start if centred else maximum(end - start, 1)) / cells[d])
        count = r.let(sampling_ratio or maximum(cast(ceil(width), INDEX), 0))
        return _Span(r.let(start + cast(cell, x.dtype) * width), width, count)

    for roi, i, j in r.ranges((rois.shape[0], *cells)):
        image, down, across = r.let(batch_indices.index_at(roi)), span(roi, 0, i), span(roi, 1, j)
        samples = cast(down.samples, x.dtype) * cast(across.samples, x.dtype)
        share, seen = (r.let(1 / samples), None) if mode == "avg" else (None, r.variable(False))
        for rows in _cell_samples(r, down, x.shape[2], not sampling_ratio):
            for columns in _cell_samples(r, across, x.shape[3], not sampling_ratio):
                for c in r.range(x.shape[1], parallel=True):
                    corners = itertools.product(rows, columns)
                    terms = [u * v * pixels[image, row, column, c] for (row, u), (column, v) in corners]
                    if share is not None:
                        y[roi, i, j, c] += sum(terms[1:], terms[0]) * share
                    if seen is not None:
                        y[roi, i, j, c] = maximum(*terms, where(seen.get, y[roi, i, j, c], terms[0]))
                if seen is not None:
                    seen.set(True)
    return channels_first(r.finish(y)[0])
