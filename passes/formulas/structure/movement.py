"""Operators that cut, join and pad."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import accumulate

from onnx_strata.dialects import index, scalar
from onnx_strata.dialects.diagnostics import Status
from onnx_strata.dialects.expr import Dim, Expr
from onnx_strata.dialects.scalar import all_of
from onnx_strata.passes.formulas.builder import current
from onnx_strata.passes.formulas.language import (
    Tensor,
    ceildiv,
    clamp,
    compute,
    equal,
    inserted,
    maximum,
    minimum,
    replaced,
    require,
    update,
    where,
    within,
)
from onnx_strata.passes.formulas.operands import (
    Integers,
    axes_of,
    axis_of,
    chosen,
    dims,
    item_of,
    one_axis,
    require_choice,
    require_indices,
    require_positive,
    require_shape,
    wrapped,
)
from onnx_strata.passes.formulas.registry import lowers


@lowers("Concat", widen=False)
def concat(*parts: Tensor, axis: int | None) -> Tensor:
    """Each part is written into its slot of the result, so whatever computes the part can write it there."""
    d = axis_of(1 if axis is None else axis, parts[0].rank)
    for part in parts:
        require_shape(part, replaced(parts[0].shape, d, *part.shape[d : d + 1]), "an operand")
    filled = [part for part in parts if part.shape[d] != 0] or [parts[0]]
    if len(filled) == 1:
        return filled[0]
    *offsets, total = accumulate((part.shape[d] for part in filled), initial=0)
    shape = replaced(parts[0].shape, d, total)
    result: Tensor | list[Dim] = shape
    for part, offset in zip(filled, offsets):
        extents = replaced(shape, d, part.shape[d])
        result = update(result, extents, lambda *i: (replaced(i, d, i[d] + offset), part.at(*i)))
    assert isinstance(result, Tensor)
    return result


def cut(x: Tensor, axis: int, start: Dim, count: Dim) -> Tensor:
    """`count` slices along an axis from `start`, which the caller has made sure are there."""
    return compute(replaced(x.shape, axis, count), lambda *i: x.at(*replaced(i, axis, i[axis] + start)))


def take(x: Tensor, axis: int, position: Dim) -> Tensor:
    """One slice, without its axis."""
    return compute(replaced(x.shape, axis), lambda *i: x.at(*inserted(i, axis, position)))


def pieces(x: Tensor, axis: int, counts: Sequence[Dim]) -> list[Tensor]:
    """Consecutive cuts along an axis, which the caller has made sure are there."""
    return [cut(x, axis, start, count) for start, count in zip(accumulate(counts, initial=0), counts)]


def stack(parts: Iterable[Tensor], axis: int = 0) -> Tensor:
    """The parts along a new axis."""
    return concat(*(x.reshape(*inserted(x.shape, axis, 1)) for x in parts), axis=axis)


def channels_first(x: Tensor, channels_last: int = True) -> Tensor:
    """x with its channels on axis 1, if it comes with them last."""
    return x.transpose([0, x.rank - 1, *range(1, x.rank - 1)]) if channels_last else x


def channels_restored(y: Tensor, channels_last: int) -> Tensor:
    """Undoes `channels_first`."""
    return y.transpose([0, *range(2, y.rank), 1]) if channels_last else y


def stored_channels_last(x: Tensor) -> Tensor:
    """The same tensor, computed apart from its readers and stored with axis 1 last, so that vectors run along that."""
    stored = update((x.shape[0], *x.shape[2:], x.shape[1]), x.shape, lambda n, c, *i: ((n, *i, c), x.at(n, c, *i)))
    return channels_first(stored)


@lowers("Split", widen=False)
def split(
    x: Tensor, split: Integers | None, *, axis: int | None, num_outputs: int | None, outputs: int
) -> list[Tensor]:
    d = axis_of(axis or 0, x.rank)
    total, sizes = x.shape[d], [] if split is None else dims(split)
    if not sizes:
        require(num_outputs in (None, outputs), f"num_outputs is {num_outputs}, and the node has {outputs} outputs")
        each = ceildiv(total, outputs)
        sizes = [each if num_outputs is None else clamp(total - n * each, 0, each) for n in range(outputs)]
    fits = all_of(n >= 0 for n in sizes) & equal(sum(sizes), total) & (len(sizes) == outputs)
    require(fits, f"axis {d} of {x} does not split into {outputs} parts of these sizes")
    return pieces(x, d, [current().extent(clamp(n, 0, total)) for n in sizes])


@lowers("Slice", widen=False)
def slice_operator(x: Tensor, starts: Integers, ends: Integers, axes: Integers | None, steps: Tensor | None) -> Tensor:
    firsts, lasts = dims(starts), dims(ends)
    sliced = axes_of(axes or range(len(firsts)), x.rank)
    shape, origin, strides = list(x.shape), [index.ZERO] * x.rank, [index.ONE] * x.rank
    for d, first, last, step in zip(sliced, firsts, lasts, dims(steps) if steps else [1] * len(firsts), strict=True):
        n, strides[d] = x.shape[d], index.lift(step)
        require(~equal(step, 0), "a step is zero", Status.VALUE)
        back = where(strides[d] < 0, 1, 0)
        origin[d] = clamp(wrapped(first, n), 0, n - back)
        stop = clamp(n if last == scalar.INDEX_LIMIT else wrapped(last, n), -back, n - back)
        distance = where(strides[d] < 0, origin[d] - stop, stop - origin[d])
        shape[d] = clamp(ceildiv(distance, maximum(abs(strides[d]), 1)), 0, n)
        if strides[d].lo > 0 and 0 < (window := _window(first, last)) < index.largest(shape[d]):
            shape[d] = minimum(shape[d], window)
    return compute(shape, lambda *i: x.at(*(o + k * s for o, k, s in zip(origin, i, strides))))


def _window(first: Dim, last: Dim) -> int:
    """k for x[i : i + k], which has at most k elements wherever i lies. 0 for any other slice."""
    start, end = index.lift(first), index.lift(last)
    if start.op == end.op == "cast" and start.args[0].dtype.is_integer and end.args[0].op == "add":
        for base, added in (end.args[0].args, end.args[0].args[::-1]):
            if base is start.args[0] and added.op == "const":
                return min(int(added.integer), scalar.INDEX_LIMIT)
    return int((end - start).integer) if start.op != "const" and (end - start).op == "const" else 0


def _repeated(position: Expr, extent: Dim, mode: str) -> Expr:
    """The element that Pad repeats at a position, which may lie outside [0, extent)."""
    last = extent - 1
    if within([position], [extent]) is index.TRUE:
        return position
    if mode == "edge":
        return clamp(position, 0, last)
    if mode == "wrap":
        return position % maximum(extent, 1)
    if index.proves(position + last) and index.proves(2 * last - position):  # one reflection needs no division
        return minimum(abs(position), 2 * last - position)
    return last - abs(position % maximum(2 * last, 1) - last)


def _repeating(x: Tensor, before: Sequence[Dim], after: Sequence[Dim], mode: str) -> Tensor:
    """Pads with elements of x. Negative pads cut, and only what is left is repeated."""
    shape = [n + b + a for n, b, a in zip(x.shape, before, after)]
    kept = [n + minimum(b, 0) + minimum(a, 0) for n, b, a in zip(x.shape, before, after)]
    has_source = all_of(n > 0 for n in kept) | ~all_of(n > 0 for n in shape)
    require(has_source, f"mode '{mode}' needs elements to repeat, and none of {x} are left")

    def source(position: Expr, added: Dim, extent: Dim) -> Expr:
        first = maximum(-added, 0)
        return first + _repeated(position - added - first, extent, mode)

    return compute(shape, lambda *i: x[list(map(source, i, before, kept))])


@lowers("Pad", widen=False)
def pad(
    x: Tensor,
    pads: Integers | None,
    value: Tensor | float | None,
    axes: Tensor | None,
    *,
    mode: str,
    paddings: Sequence[int] | None,
) -> Tensor:
    require_choice("mode", mode, ("constant", "edge", "reflect", "wrap"))
    padded, amounts = axes_of(axes, x.rank), dims(pads or paddings or ())
    require(len(amounts) == 2 * len(padded), f"{len(amounts)} pads are given for {len(padded)} axes")
    before, after = (
        [dict(zip(padded, half)).get(d, 0) for d in range(x.rank)] for half in (amounts, amounts[len(padded) :])
    )
    if mode != "constant":
        return _repeating(x, before, after, mode)
    fill = scalar.zero(x.dtype)
    if value is not None and not (isinstance(value, Tensor) and value.size == 0):
        fill = item_of(value, x.dtype)

    def element(*i: Expr) -> Expr:
        source = [k - b for k, b in zip(i, before)]
        return where(within(source, x.shape), x[source], fill)

    return compute([n + b + a for n, b, a in zip(x.shape, before, after)], element)


@lowers("CenterCropPad", widen=False)
def center_crop_pad(x: Tensor, window: Tensor, *, axes: Sequence[int] | None) -> Tensor:
    """Of an odd number of elements to cut or to add, the greater half is at the end."""
    changed = axes_of(axes, x.rank)
    require_shape(window, [len(changed)], "the shape operand")
    wanted = dict(zip(changed, dims(window)))
    shape = [current().extent(wanted.get(d, n)) for d, n in enumerate(x.shape)]
    shifts = [maximum(old - new, 0) // 2 - maximum(new - old, 0) // 2 for old, new in zip(x.shape, shape)]
    return compute(shape, lambda *i: x[[k + shift for k, shift in zip(i, shifts)]])


def _has_adjacent_cells(x: Tensor, blocksize: int, mode: str) -> bool:
    """Whether the cells of a channel's block stand side by side along the depth. It checks the operands too."""
    require(x.rank == 4, f"{x} must have four axes")
    require_positive("blocksize", blocksize)
    return chosen("mode", mode, {"DCR": False, "CRD": True})


@lowers("DepthToSpace", widen=False)
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    adjacent, b = _has_adjacent_cells(x, blocksize, mode), blocksize
    batch, depth, height, width = x.shape
    require(equal(depth % (b * b), 0), f"the channels of {x} are no multiple of {b * b}")
    channels = depth // (b * b)

    def element(n: Expr, c: Expr, h: Expr, w: Expr) -> Expr:
        cell = h % b * b + w % b
        return x.at(n, c * b * b + cell if adjacent else cell * channels + c, h // b, w // b)

    return compute([batch, channels, height * b, width * b], element)


@lowers("SpaceToDepth", widen=False)
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    adjacent, b = _has_adjacent_cells(x, blocksize, mode), blocksize
    batch, channels, height, width = x.shape
    require(equal(height % b, 0) & equal(width % b, 0), f"the height and the width of {x} must be multiples of {b}")

    def element(n: Expr, d: Expr, h: Expr, w: Expr) -> Expr:
        c, cell = (d // (b * b), d % (b * b)) if adjacent else (d % channels, d // channels)
        return x.at(n, c, h * b + cell // b, w * b + cell % b)

    return compute([batch, channels * b * b, height // b, width // b], element)


def _tiled(x: Tensor, repeats: Sequence[Dim]) -> Tensor:
    shape = [n * times for n, times in zip(x.shape, repeats, strict=True)]
    return compute(shape, lambda *i: x.at(*(k % n for k, n in zip(i, x.shape))))


@lowers("Tile", widen=False)
def tile_along(x: Tensor, tiles: Tensor, axis: Tensor) -> Tensor:
    return _tiled(x, replaced([1] * x.rank, one_axis(axis, x.rank), *dims(tiles)))


@lowers("Tile", since=6, widen=False)
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    require_shape(repeats, [x.rank], "the repeats operand")
    return _tiled(x, dims(repeats))


@lowers("Gather", widen=False)
def gather(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    d = axis_of(axis, x.rank)
    require_indices(indices, x.shape[d])

    def element(*i: Expr) -> Expr:
        return x[[*i[:d], wrapped(indices.at(*i[d : d + indices.rank]), x.shape[d]), *i[d + indices.rank :]]]

    return compute(replaced(x.shape, d, *indices.shape), element)
