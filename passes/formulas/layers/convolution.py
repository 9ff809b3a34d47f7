"""Convolutions. CausalConvWithState needs no formula: its schema has a function body."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from onnx_strata.dialects.expr import Expr
from onnx_strata.dialects.scalar import all_of
from onnx_strata.passes.formulas.builder import current
from onnx_strata.passes.formulas.images.interpolation import LINEAR, Taps, near_the_input, sample
from onnx_strata.passes.formulas.language import (
    Tensor,
    cast,
    compute,
    equal,
    flatten,
    require,
    size,
    sum_over,
    unflatten,
    update,
    where,
    within,
)
from onnx_strata.passes.formulas.layers.window import TransposedWindow, Window
from onnx_strata.passes.formulas.operands import require_shape
from onnx_strata.passes.formulas.registry import lowers


def _require_kernel(x: Tensor, w: Tensor, kernel_shape: Sequence[int]) -> None:
    require(x.rank == w.rank >= 3, f"input {x} and weight {w} must have the same rank, at least 3")
    require_shape(w, (*w.shape[:2], *(kernel_shape or w.shape[2:])), "the weight")


@lowers("Conv")
def conv(
    x: Tensor, w: Tensor, b: Tensor | None, *, group: int = 1, kernel_shape: Sequence[int] = (), **geometry: Any
) -> Tensor:
    _require_kernel(x, w, kernel_shape)
    filters, depth, *kernel = w.shape
    fits = equal(x.shape[1], depth * group) & equal(filters % max(group, 1), 0)
    require(fits, f"input {x} and weight {w} do not fit together in {group} group{'s' * (group != 1)}")
    window = Window(x.shape[2:], kernel, **geometry)

    def element(n: Expr, m: Expr, *position: Expr) -> Expr:
        def term(c: Expr, *tap: Expr) -> Expr:
            source = window.source(position, tap)
            channel = m // (filters // group) * depth + c
            return where(within(source, x.shape[2:]), x[n, channel, *source] * w.at(m, c, *tap), 0)

        total = sum_over((depth, *kernel), term)
        return total if b is None else total + b.at(m)

    if b is not None:
        require_shape(b, [filters], "the bias")
    return compute((x.shape[0], filters, *window.output), element)


def _transposed_directly(x: Tensor, w: Tensor, b: Tensor | None, group: int, spread: TransposedWindow) -> Tensor:
    """Each output tests every tap. That is slow, but an infinity meets only the weights that it should."""
    channels, width, *kernel = w.shape
    depth, strides = channels // group, spread.strides

    def element(n: Expr, m: Expr, *position: Expr) -> Expr:
        def term(c: Expr, *tap: Expr) -> Expr:
            reach = [o + cut - k * d for o, cut, k, d in zip(position, spread.before, tap, spread.dilations)]
            source, channel = [r // s for r, s in zip(reach, strides)], m // width * depth + c
            meets = within(source, x.shape[2:]) & all_of(equal(r % s, 0) for r, s in zip(reach, strides))
            return where(meets, x[n, channel, *source] * w.at(channel, m % width, *tap), 0)

        total = sum_over((depth, *kernel), term)
        return total if b is None else total + b.at(m)

    return compute((x.shape[0], group * width, *spread.output), element)


@lowers("ConvTranspose")
def conv_transpose(
    x: Tensor, w: Tensor, b: Tensor | None, *, group: int = 1, kernel_shape: Sequence[int] = (), **geometry: Any
) -> Tensor:
    """An ordinary convolution with a filter for each phase of the output, so that no inserted zero is multiplied."""
    _require_kernel(x, w, kernel_shape)
    channels, width, *kernel = w.shape
    fits = equal(x.shape[1], channels) & equal(channels % max(group, 1), 0) & (group > 0)
    require(fits, f"input {x} and weight {w} do not fit together in {group} group{'s' * (group != 1)}")
    spread = TransposedWindow(x.shape[2:], kernel, **geometry)
    if b is not None:
        require_shape(b, [group * width], "the bias")
    axes, depth = spread.phases, channels // group
    filled_with_zeros = any(axis.count * axis.taps != k for axis, k in zip(axes, kernel))
    if filled_with_zeros and current().settings.strict_float:
        return _transposed_directly(x, w, b, group, spread)
    filters = (group, *(axis.count for axis in axes), width)

    def weight(f: Expr, c: Expr, *tap: Expr) -> Expr:
        g, *phase, m = unflatten(f, filters)
        return w[g * depth + c, m, *(p + (axis.taps - 1 - t) * axis.period for axis, p, t in zip(axes, phase, tap))]

    weights = compute((size(filters), depth, *(axis.taps for axis in axes)), weight)
    pads = [(axis.taps - 1) * axis.spacing for axis in axes] * 2
    sums = conv(x, weights, None, group=group, dilations=[axis.spacing for axis in axes], pads=pads)
    # An update is not fused into its reader, where neighbouring positions would share no weights in a register tile.
    filters_last = (x.shape[0], *sums.shape[2:], size(filters))
    phased = update(filters_last, sums.shape, lambda n, f, *step: ((n, *step, f), sums.at(n, f, *step)))

    def element(n: Expr, m: Expr, *position: Expr) -> Expr:
        phase, step, met = zip(*(axis.locate(o + cut) for axis, o, cut in zip(axes, position, spread.before)))
        value = where(all_of(met), phased[n, *step, flatten((m // width, *phase, m % width), filters)], 0)
        return value if b is None else value + b.at(m)

    return compute((x.shape[0], group * width, *spread.output), element)


@lowers("DeformConv", since=19)
def deform_conv(
    x: Tensor,
    w: Tensor,
    offset: Tensor,
    b: Tensor | None,
    mask: Tensor | None,
    *,
    group: int,
    offset_group: int,
    kernel_shape: Sequence[int] = (),
    **geometry: Any,
) -> Tensor:
    """Samples the input for every tap, which leaves a convolution over an axis of taps."""
    _require_kernel(x, w, kernel_shape)
    (batch, channels, *extents), (filters, depth, *kernel) = x.shape, w.shape
    divides = equal(channels % max(offset_group, 1), 0) & (offset_group > 0)
    require(divides, f"the channels of {x} do not divide into {offset_group} offset groups")
    window, taps, rank = Window(extents, kernel, **geometry), size(kernel), len(extents)
    points = (batch, offset_group * taps, *window.output)
    require_shape(offset, (batch, offset_group * taps * rank, *window.output), "the offset")
    if mask is not None:
        require_shape(mask, points, "the mask")

    def coordinate(d: int, n: Expr, k: Expr, *position: Expr) -> Expr:
        regular = window.source(position, unflatten(k % taps, kernel))[d]
        return near_the_input(cast(regular, x.dtype) + offset.at(n, k * rank + d, *position), extents[d])

    def column(n: Expr, c: Expr, tap: Expr, *position: Expr) -> Expr:
        point = (n, c // (channels // offset_group) * taps + tap, *position)
        value = sample(x, (n, c), axes, point)
        return value if mask is None else value * mask.at(*point)

    axes = [Taps(compute(points, partial(coordinate, d)), LINEAR, x.dtype) for d in range(rank)]
    columns = compute((batch, channels, taps, *window.output), column)
    y = conv(columns, w.reshape(filters, depth, taps, *[1] * rank), b, group=group)
    return y.reshape(batch, filters, *window.output)
