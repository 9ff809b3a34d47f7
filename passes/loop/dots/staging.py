"""Copies a product's whole input once, padded and in the dot product's type, so that tiles can read it in place."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

from onnx_strata.dialects import index, scalar
from onnx_strata.dialects.dtypes import I32
from onnx_strata.dialects.expr import Dim, Expr, find, rewrite, substitute
from onnx_strata.dialects.loop import Statement
from onnx_strata.dialects.targets import Dot, Target
from onnx_strata.dialects.types import TensorType
from onnx_strata.passes.loop.dots.patch import copied_run
from onnx_strata.passes.loop.merge_loops import joined
from onnx_strata.passes.loop.products import Product
from onnx_strata.passes.loop.rewriting import counted

STAGED = "staged"


@dataclass
class _Dimension:
    """One of the input's, whose index is the sum of `axes` times their factors. It is padding outside [first, end)."""

    axes: dict[Expr, int]
    stride: int
    first: int = 0

    def __post_init__(self) -> None:
        self.end = self.extent = 1 + sum(axis.hi * factor for axis, factor in self.axes.items())

    def step_of(self, value: Expr) -> int | None:
        """How much an index expression rises with this dimension, if it sees the axes only through their sum."""
        strides = [(index.stride(value, axis), factor) for axis, factor in self.axes.items()]
        steps = {s // factor if isinstance(s, int) and s % factor == 0 else None for s, factor in strides}
        return steps.pop() if len(steps) == 1 else None


class Staged(NamedTuple):
    """The product as it reads the copy, and what makes that. A dot product may read a little past any run of it."""

    product: Product
    value: Expr
    statements: list[Statement]
    type: TensorType


def staged(product: Product, dot: Dot, form: tuple[Expr, Expr], target: Target) -> Staged | None:
    """None unless the input is read at fixed strides, and its copy stays in the cache."""
    axes = [*product.rows, *product.depth]
    value, padding = (scalar.cast(each, dot.activations) for each in (form[0], -form[1]))
    loads = [load for load in find([value], "load") if not load.vars.isdisjoint(axes)]
    if len(loads) != 1 or loads[0].args[-1] is not index.TRUE or index.symbols([*axes, value, product.guard]):
        return None
    (load,), element = loads, scalar.load("element", (), loads[0].dtype)
    (formula,) = rewrite([value], given={load: element})
    if not (formula.vars | padding.vars).isdisjoint(axes) or load.args[0].reads:
        return None
    if (dimensions := _dimensions(product, load.args[0])) is None:
        return None
    shape = [dimension.extent for dimension in dimensions]
    size = math.prod(shape)
    if size * dot.activations.bits > 8 * target.cache:
        return None

    def fill(start: Dim, count: int) -> list[Statement]:
        return copied_run(STAGED, start, index.var("k", count), padding, target) if count else []

    def copy(rest: Sequence[_Dimension], source: Expr, start: Dim) -> list[Statement]:
        own, *inner = rest
        slab, count = math.prod(each.extent for each in inner), own.end - own.first
        borders = fill(start, own.first * slab) + fill(start + own.end * slab, (own.extent - own.end) * slab)
        source, start = source + own.first * own.stride, start + own.first * slab
        if count and _is_one_run(rest):
            run = index.var("k", count * slab)
            (read,) = rewrite(
                [formula], given={element: scalar.load(load.attr, [source + run * rest[-1].stride], load.dtype)}
            )
            return borders + copied_run(STAGED, start, run, read, target)
        return borders + counted(
            f"z{len(inner)}", count, lambda z: copy(inner, source + z * own.stride, start + z * slab), "serial"
        )

    origin = substitute(load.args[:1], dict.fromkeys(axes, index.ZERO))[0]
    address = index.flatten([sum(axis * n for axis, n in each.axes.items()) for each in dimensions], shape)
    *outer, run = sorted(product.depth, key=lambda axis: -int(index.stride(address, axis) or 0))
    if index.stride(address, run) != 1:
        return None
    weight = product.weight
    while outer and joined(outer[-1], run, [scalar.load(STAGED, [address], dot.activations)]) is not None:
        both = index.var(run.attr, index.extent(outer[-1]) * index.extent(run))
        (address,) = substitute([address], {outer[-1]: index.ZERO, run: both})
        (weight,) = substitute([weight], {outer.pop(): both // index.extent(run), run: both % index.extent(run)})
        run = both
    stored = scalar.load(STAGED, [address], dot.activations)
    reading = replace(
        product, depth=[*outer, run], guard=index.TRUE, x=scalar.cast(stored, I32) + form[1], weight=weight
    )
    slack = -int(index.extent(run)) % dot.depth
    statements = copy(dimensions, origin, 0) + fill(size, slack)
    return Staged(reading, stored, statements, TensorType.of(dot.activations, [size + slack]))


def _is_one_run(dimensions: Sequence[_Dimension]) -> bool:
    """Whether one loop can go through them all."""
    pairs = pairwise(dimensions)
    return all(b.end - b.first == b.extent and a.stride == b.stride * b.extent for a, b in pairs)


def _dimensions(product: Product, address: Expr) -> list[_Dimension] | None:
    """In the input's order, but with those that are only summed over last."""
    strides = {axis: index.stride(address, axis) for axis in (*product.rows, *product.depth)}
    free = {axis: stride for axis, stride in strides.items() if isinstance(stride, int) and stride > 0}
    tests = scalar.conjuncts(product.guard)
    if len(free) < len(strides) or any(t.op != "nonneg" or t.reads or not t.vars <= set(free) for t in tests):
        return None
    windows = []
    for row, tap in ((row, tap) for row in product.rows for tap in product.depth):
        unit = math.gcd(free[row], free[tap])
        window = _Dimension({row: free[row] // unit, tap: free[tap] // unit}, unit)
        share = window.extent / ((row.hi + 1) * (tap.hi + 1))
        steps = [window.step_of(test.args[0]) for test in tests]
        if None not in steps and (share < 1 or any(steps)):
            windows.append((not any(steps), share, window))
    dimensions = []
    for *_, window in sorted(windows, key=lambda each: each[:2]):
        if all(axis in free for axis in window.axes):
            dimensions.append(window)
            free = {axis: stride for axis, stride in free.items() if axis not in window.axes}
    dimensions += [_Dimension({axis: 1}, stride) for axis, stride in free.items()]
    for test in tests:
        own = next((each for each in dimensions if test.vars <= set(each.axes)), None)
        if own is None or not (step := own.step_of(test.args[0])):
            return None
        margin = int(substitute(test.args[:1], dict.fromkeys(own.axes, index.ZERO))[0])
        if step > 0:
            own.first = min(max(own.first, -(margin // step)), own.extent)
        else:
            own.end = min(own.end, margin // -step + 1)
        own.end = max(own.end, own.first)
    return sorted(dimensions, key=lambda each: (each.axes.keys().isdisjoint(product.rows), -each.stride))
