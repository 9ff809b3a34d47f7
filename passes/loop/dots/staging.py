"""Copies a product's whole input once, padded and in the dot product's type, so that tiles can read it in place."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

from onnx_strata.dialects import index, scalar
from onnx_strata.dialects.expr import Dim, Expr, find, rewrite, substitute
from onnx_strata.dialects.loop import Statement
from onnx_strata.dialects.targets import Matrix
from onnx_strata.dialects.types import TensorType
from onnx_strata.passes.contraction import Product
from onnx_strata.passes.loop.building import counted
from onnx_strata.passes.loop.dots.copies import copied_run
from onnx_strata.passes.loop.dots.patch import Activations
from onnx_strata.passes.loop.rewriting import joined

STAGED = "staged"


@dataclass
class _Dimension:
    """One of the input's, whose index is the sum of `axes` times their factors. It is padding outside [first, end)."""

    axes: dict[Expr, int]
    stride: int
    first: int = 0

    def __post_init__(self) -> None:
        self.end = self.extent = 1 + sum(int(axis.hi) * factor for axis, factor in self.axes.items())

    def step_of(self, value: Expr) -> int | None:
        """How much an index expression rises with this dimension, if it sees the axes only through their sum."""
        strides = [(index.stride(value, axis), factor) for axis, factor in self.axes.items()]
        steps = {s // factor if isinstance(s, int) and s % factor == 0 else None for s, factor in strides}
        return steps.pop() if len(steps) == 1 else None

    def restrict(self, margin: Expr) -> bool:
        """Makes padding of all where `margin` is negative. False if that does not go by this dimension's index."""
        if not (step := self.step_of(margin)):
            return False
        at_start = int(substitute([margin], dict.fromkeys(self.axes, index.ZERO))[0])
        if step > 0:
            self.first = min(max(self.first, -(at_start // step)), self.extent)
        else:
            self.end = min(self.end, at_start // -step + 1)
        self.end = max(self.end, self.first)
        return True


class Staged(NamedTuple):
    """The product as it reads the copy, and what makes that. A dot product may read a little past any run of it."""

    product: Product
    x: Activations
    statements: Callable[[], list[Statement]]
    type: TensorType


def staged(product: Product, matrix: Matrix, x: Activations, lanes: int) -> Staged | None:
    """None unless the input is one load at fixed strides, and for floats unless its runs are whole steps."""
    axes = [*product.rows, *product.depth]
    loads = [load for load in find([x.value], "load") if not load.vars.isdisjoint(axes)]
    if len(loads) != 1 or loads[0].args[-1] is not index.TRUE or index.symbols([*axes, x.value, product.guard]):
        return None
    copy, source = _Copy(x, loads[0], lanes), scalar.address(loads[0])
    if not (copy.formula.vars | x.padding.vars).isdisjoint(axes) or source.reads:
        return None
    if (dimensions := _dimensions(product, source)) is None:
        return None
    shape = [dimension.extent for dimension in dimensions]
    size = math.prod(shape)
    address = index.flatten([sum(axis * n for axis, n in each.axes.items()) for each in dimensions], shape)
    if (reader := _reading(product, address, matrix, x)) is None:
        return None
    reading, value = reader
    slack = -int(index.extent(reading.depth[-1])) % matrix.depth
    if slack and matrix.sums.is_float:  # a weight of zero does not hide an infinity past the run
        return None
    origin = substitute([source], dict.fromkeys(axes, index.ZERO))[0]

    def statements() -> list[Statement]:
        return copy.block(dimensions, origin, 0) + copy.fill(size, slack)

    return Staged(reading, x._replace(value=value), statements, TensorType.of(matrix.activations, [size + slack]))


def _reading(product: Product, address: Expr, matrix: Matrix, x: Activations) -> tuple[Product, Expr] | None:
    """The product of the copy at `address`, and its load. The last axis of its sum is as long a run as can be had."""
    *outer, run = sorted(product.depth, key=lambda axis: -int(index.stride(address, axis) or 0))
    if index.stride(address, run) != 1:
        return None
    load, weight = scalar.load(STAGED, [address], matrix.activations), product.weight
    while outer and (values := joined(outer[-1], run, [load])) is not None:
        (load,) = substitute([load], values)
        (weight,) = substitute([weight], index.at_step(values[run], [outer.pop(), run]))
        run = values[run]
    terms = scalar.cast(load, matrix.sums) + x.offset, weight
    return replace(product, depth=[*outer, run], guard=index.TRUE, terms=terms), load


class _Copy:
    """Makes the statements that write the copy. `formula` is what is stored, in terms of one `element` of the input."""

    def __init__(self, x: Activations, load: Expr, lanes: int) -> None:
        self.padding, self.load, self.lanes = x.padding, load, lanes
        self.element = scalar.load("element", (), load.dtype)
        (self.formula,) = rewrite([x.value], given={load: self.element})

    def fill(self, start: Dim, count: int) -> list[Statement]:
        return copied_run(STAGED, start, index.var("k", count), self.padding, self.lanes) if count else []

    def block(self, dimensions: Sequence[_Dimension], source: Expr, start: Dim) -> list[Statement]:
        """All elements of these dimensions, from the input's address `source` to the copy's address `start`."""
        own, *inner = dimensions
        slab, count = math.prod(each.extent for each in inner), own.end - own.first
        borders = self.fill(start, own.first * slab) + self.fill(start + own.end * slab, (own.extent - own.end) * slab)
        source, start = source + own.first * own.stride, start + own.first * slab
        if count and _is_one_run(dimensions):
            run = index.var("k", count * slab)
            load = scalar.moved(self.load, self.load.buffer, [source + run * dimensions[-1].stride])
            (value,) = rewrite([self.formula], given={self.element: load})
            return borders + copied_run(STAGED, start, run, value, self.lanes)
        name = f"z{len(inner)}"
        return borders + counted(name, count, lambda z: self.block(inner, source + z * own.stride, start + z * slab))


def _is_one_run(dimensions: Sequence[_Dimension]) -> bool:
    """Whether one loop can go through them all."""
    pairs = pairwise(dimensions)
    return all(b.end - b.first == b.extent and a.stride == b.stride * b.extent for a, b in pairs)


def _dimensions(product: Product, address: Expr) -> list[_Dimension] | None:
    """The input's dimensions as the address shows them, in order but with those that are only summed over last."""
    strides = {axis: index.stride(address, axis) for axis in (*product.rows, *product.depth)}
    free = {axis: stride for axis, stride in strides.items() if isinstance(stride, int) and stride > 0}
    tests = scalar.conjuncts(product.guard)
    if len(free) < len(strides) or any(t.op != "nonneg" or t.reads or not t.vars <= set(free) for t in tests):
        return None
    margins, dimensions = [test.args[0] for test in tests], []
    for row, tap, stride, dilation in product.windows:
        if row in free:
            dimensions.append(_Dimension({row: stride, tap: dilation}, free.pop(row) // stride))
            del free[tap]
    dimensions += [_Dimension({axis: 1}, stride) for axis, stride in free.items()]
    for margin in margins:
        own = next((each for each in dimensions if margin.vars <= set(each.axes)), None)
        if own is None or not own.restrict(margin):
            return None
    return sorted(dimensions, key=lambda each: (each.axes.keys().isdisjoint(product.rows), -each.stride))
