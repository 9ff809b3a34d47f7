"""Pools, and their transposes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from onnx_strata.dialects import index, scalar
from onnx_strata.dialects.dtypes import I64, INDEX
from onnx_strata.dialects.expr import Dim, Expr, Op
from onnx_strata.dialects.scalar import all_of
from onnx_strata.passes.formulas.builder import current
from onnx_strata.passes.formulas.images.interpolation import by_parts
from onnx_strata.passes.formulas.language import (
    Formula,
    Tensor,
    cast,
    clamp,
    compute,
    elementwise,
    equal,
    flatten,
    full,
    is_nan,
    maximum,
    mean,
    min_over,
    power,
    reduce_axes,
    reduce_over,
    require,
    size,
    sqrt,
    unflatten,
    where,
    within,
)
from onnx_strata.passes.formulas.layers.window import TransposedWindow, Window
from onnx_strata.passes.formulas.operands import chosen, dims, require_all_below, require_positive, require_shape
from onnx_strata.passes.formulas.registry import lowers
from onnx_strata.passes.formulas.structure.indexing import scatter


def pool(op: Op, x: Tensor, window: Window, finish: Callable[[Expr, Sequence[Expr]], Expr] | None = None) -> Tensor:
    """Combines with `op` the part of each window that lies in the input; `finish(total, position)` follows."""

    def element(n: Expr, c: Expr, *position: Expr) -> Expr:
        def term(*tap: Expr) -> Expr:
            source = window.source(position, tap)
            return where(within(source, x.shape[2:]), x[n, c, *source], scalar.identity(op, x.dtype))

        total = reduce_over(op, window.kernel, term)
        return finish(total, position) if finish else total

    return compute((*x.shape[:2], *window.output), element)


@lowers("MaxPool")
def max_pool(x: Tensor, *, storage_order: int = 0, **geometry: Any) -> Tensor:
    return pool("max", x, Window(x.shape[2:], **geometry))


@lowers("MaxPool", since=8)
def max_pool_with_indices(x: Tensor, *, outputs: int, storage_order: int, **geometry: Any) -> list[Tensor]:
    """An index is the first maximum's position in all of x, or -1 for a window that lies wholly in the padding."""
    order, window = chosen("storage_order", storage_order, {0: 1, 1: -1}), Window(x.shape[2:], **geometry)
    y, taps = pool("max", x, window), size(window.kernel)

    def position_of(n: Expr, c: Expr, *position: Expr) -> Expr:
        def candidate(*tap: Expr) -> Expr:
            value = x[n, c, *(source := window.source(position, tap))]
            wins = within(source, x.shape[2:]) & (equal(value, y.at(n, c, *position)) | is_nan(value))
            return cast(where(wins, flatten(tap, window.kernel), taps), I64)

        first = cast(min_over(window.kernel, candidate), INDEX)
        source = window.source(position, unflatten(first, window.kernel))
        return where(first < taps, flatten((n, c, *source[::order]), (*x.shape[:2], *x.shape[2:][::order])), -1)

    return [y] if outputs == 1 else [y, compute(y.shape, position_of)]


@lowers("AveragePool")
def average_pool(x: Tensor, *, count_include_pad: int = 0, **geometry: Any) -> Tensor:
    window = Window(x.shape[2:], **geometry)
    return pool("add", x, window, lambda total, at: total / cast(window.taps(at, bool(count_include_pad)), x.dtype))


@lowers("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return mean(x, range(2, x.rank))


@lowers("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return reduce_axes("max", x, range(2, x.rank))


def _norms(x: Tensor, p: float, add: Callable[[Tensor], Tensor]) -> Tensor:
    require_positive("p", p)
    totals = add(elementwise(lambda v: abs(v) if p == 1 else v * v if p == 2 else power(abs(v), p), x))
    return totals if p == 1 else elementwise(lambda v: sqrt(v) if p == 2 else power(v, 1 / p), totals)


@lowers("LpPool")
def lp_pool(x: Tensor, *, p: float, **geometry: Any) -> Tensor:
    return _norms(x, p, lambda powers: pool("add", powers, Window(x.shape[2:], **geometry)))


@lowers("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: float) -> Tensor:
    return _norms(x, p, lambda powers: reduce_axes("add", powers, range(2, x.rank)))


@lowers("MaxUnpool", since=9)
def max_unpool(x: Tensor, indices: Tensor, output_shape: Tensor | None, **geometry: Any) -> Tensor:
    require_shape(indices, x.shape, "the indices")
    inferred = (*x.shape[:2], *TransposedWindow(x.shape[2:], **geometry).output)
    zeros = full(inferred if output_shape is None else dims(output_shape), 0, x.dtype)
    require(zeros.rank == x.rank, f"output_shape must have {x.rank} elements")
    require_all_below(indices, zeros.size, "an index is outside the output")
    return scatter(zeros.reshape(zeros.size), x, lambda *i: [indices.at(*i)]).reshape(*zeros.shape)


def _overlap_add(shape: Sequence[Dim], window: Window, steps: Sequence[Dim], value: Formula, op: Op = "add") -> Tensor:
    """A pool's transpose: each element combines `value(n, c, tap, step)` of all the taps that lie on it."""
    axes = window.phases

    def element(n: Expr, c: Expr, *position: Expr) -> Expr:
        phase, first, met = zip(*(axis.locate(o + pad) for axis, o, pad in zip(axes, position, window.before)))

        def term(*turn: Expr) -> Expr:
            tap = [p + t * axis.period for axis, p, t in zip(axes, phase, turn)]
            step = [s - t * axis.spacing for axis, s, t in zip(axes, first, turn)]
            found = value(n, c, tap, step)
            exists = all_of(met) & within(tap, window.kernel) & within(step, steps)
            return scalar.masked(found, exists, scalar.zero(found.dtype))

        return reduce_over(op, [axis.taps for axis in axes], term)

    return compute(shape, element)


@lowers("Col2Im", since=18)
def col2im(x: Tensor, image_shape: Tensor, block_shape: Tensor, **geometry: Any) -> Tensor:
    batch, rows, _ = x.shape
    extents, block = [current().extent(n) for n in dims(image_shape)], dims(block_shape)
    require(all_of((n > 0) & (n <= rows) for n in block), f"the block does not fit {x}")
    block = [current().extent(clamp(n, 1, maximum(rows, 1))) if index.lift(n).reads else n for n in block]
    window, taps = Window(extents, block, **geometry), size(block)
    require_shape(x, (batch, rows // taps * taps, size(window.output)), "the input")

    def fold(columns: Tensor) -> Tensor:
        def value(n: Expr, c: Expr, tap: Sequence[Expr], step: Sequence[Expr]) -> Expr:
            return columns.at(n, c * taps + flatten(tap, block), flatten(step, window.output))

        by_kind: dict[str, Op] = {"bool": "or", "string": "concat"}
        op = by_kind.get(x.dtype.kind, "add")
        return _overlap_add((batch, rows // taps, *extents), window, window.output, value, op)

    return by_parts(fold, x)


@lowers("AveragePoolGrad")
def average_pool_grad(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 1,
) -> Tensor:
    """As onnx-diagnostic defines it: each axis's two pads are adjacent, and they add to the result's extent."""
    defined = (auto_pad, ceil_mode, count_include_pad) == ("NOTSET", 0, 1)
    require(defined, "it is only defined for auto_pad 'NOTSET', ceil_mode 0 and count_include_pad 1")
    steps = x.shape[2:]
    strides, pads = strides or [1] * len(steps), pads or [0, 0] * len(steps)
    extents = [n * s + k - 1 + a + b for n, s, k, a, b in zip(steps, strides, kernel_shape, pads[::2], pads[1::2])]
    window = Window(extents, kernel_shape, strides=strides, pads=[*pads[::2], *pads[1::2]])
    totals = _overlap_add((*x.shape[:2], *extents), window, steps, lambda n, c, _, step: x.at(n, c, *step))
    return totals / size(kernel_shape)
