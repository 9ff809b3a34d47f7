"""The `tile` pass."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from onnx_strata.dialects import index, loop, scalar
from onnx_strata.dialects.dtypes import F32
from onnx_strata.dialects.expr import Dim, Expr, find, substitute, to_dim
from onnx_strata.dialects.loop import ForOp, KernelOp, Statement
from onnx_strata.dialects.primitives import REDUCERS
from onnx_strata.dialects.settings import Settings
from onnx_strata.dialects.types import TensorType
from onnx_strata.passes.base import erase, insert_before
from onnx_strata.passes.loop.rewriting import KernelPass, counted, perfect_nest
from onnx_strata.passes.loop.vectorize import VECTOR_TYPES
from onnx_strata.passes.register_tiles import PORTABLE_LANES, product_tile, smaller_heights, stencil_tile

Inner = tuple[tuple[Expr, loop.Kind], ...]
"""The loops within a tile: each counter, and its kind."""

_NEAR = 64 << 10
"""Bytes of weights that each tile of rows can go through in turn at no cost."""


class _Block(NamedTuple):
    """An axis that is cut into blocks of up to so many `tiles`, which have `unit` steps each."""

    axis: Expr
    tiles: int
    unit: int


@dataclass(frozen=True)
class Tile(KernelPass):
    """Cuts each nest of parallel loops into tiles that fit the target's registers.

    The loops within a tile are marked `jam` and `vector`. What is left over at the end gets a tile of its own.
    """

    name = "tile"

    def rewrite(self, kernel: KernelOp, settings: Settings) -> None:
        axes, body = perfect_nest(kernel.statements(), "parallel")
        if not _is_plain(body):
            _tile_each(body, kernel, settings)
        elif (tiled := _Nest(kernel, axes, body, settings).tiled()) is not None:
            loop.replace_body(kernel.body.block, tiled)


def _tile_each(statements: Sequence[Statement], kernel: KernelOp, settings: Settings) -> None:
    """Tiles the nests that stand side by side, as `fuse-rows` leaves them."""
    if all(isinstance(op, loop.IfOp) or (isinstance(op, ForOp) and op.kind == "parallel") for op in statements):
        for op in statements:
            axes, body = perfect_nest([op], "parallel")
            if not axes or not _is_plain(body):
                for region in range(len(op.regions)):
                    _tile_each(body if axes else op.statements(region), kernel, settings)
            elif (tiled := _Nest(kernel, axes, body, settings).tiled()) is not None:
                insert_before(op, *tiled)
                erase(op)


def _is_plain(body: Sequence[Statement]) -> bool:
    return all(not isinstance(op, ForOp) or op.kind == "reduce" for op in loop.descend(body))


def _largest(axis: Expr | None) -> float:
    return 1 if axis is None else index.largest(index.extent(axis))


def _panel_width(address: Expr, axis: Expr) -> int | None:
    """d, if the address steps by one within each run of d values of the axis."""
    remainders = [a for a in index.atoms(address) if a.op == "mod" and a.args[0] is axis and a.args[1].op == "const"]
    return (
        remainders[0].args[1].attr if len(remainders) == 1 and index.terms(address).get((remainders[0],)) == 1 else None
    )


class _Nest:
    def __init__(self, kernel: KernelOp, axes: list[Expr], body: list[Statement], settings: Settings) -> None:
        self.axes, self.body, self.target, self.strict = axes, body, settings.machine, settings.strict_float
        self.compact = settings.compact
        self.reduce_loops = [op for op in loop.descend(body) if isinstance(op, ForOp) and op.kind == "reduce"]
        stores = [op.write for op in loop.descend(self.reduce_loops or body) if isinstance(op, loop.StoreOp)]
        self.stores = list(dict.fromkeys(stores))
        self.sizes = {p.name: p.type.capacity * p.type.dtype.bits / 8 for p in kernel.parameters}
        loads = find([write.args[0] for write in self.stores], "load")
        self.loads = [load for load in loads if load.attr in self.sizes]
        self.guarded = {v for op in loop.descend(body) if isinstance(op, loop.IfOp) for v in op.condition.vars}
        self.vectors = self.target.lanes > 1 and all(write.dtype in VECTOR_TYPES for write in self.stores)

    def _is_contiguous(self, axis: Expr) -> bool:
        return all(
            index.usual_stride(load.args[0], axis) in (0, 1) or _panel_width(load.args[0], axis) for load in self.loads
        )

    def tiled(self) -> list[Statement] | None:
        column = self.axes[-1] if self.axes else None
        if not self.reduce_loops and self.target.portable:
            floats = len(self.body) == 1 and all(write.dtype is F32 for write in self.stores) and not self.compact
            if column is None or not floats or _largest(column) < 4 * PORTABLE_LANES or not self._is_contiguous(column):
                return None
            return self._generate(self.axes, None, 1, column, 2 * PORTABLE_LANES)
        if not self.reduce_loops:
            return (
                self._generate(self.axes, None, 1, column, self.target.lanes)
                if column is not None and self.vectors
                else None
            )
        if self._along_reduction(column):
            if not self.vectors:
                self.body = self._with_array_of_sums()
                return self._generate(self.axes, None, 1, None, 1)
            self.body = self._with_partial_sums()
            return self._generate(self.axes, column, int(min(_largest(column), 4)), None, 1)
        if column is None or not self._is_contiguous(column) or (self.target.lanes > 1 and not self.vectors):
            return None
        varying = [load for load in self.loads if column in load.args[0].vars]
        outer = len(varying) < len(self.loads) and bool(varying)
        shared = [axis for axis in self.axes[:-1] if any(axis not in load.args[0].vars for load in varying)]
        if not outer:
            row = next(reversed(shared or self.axes[:-1]), None)
            height, width = stencil_tile(self.target, _largest(row), _largest(column))
            return self._generate(self.axes, row, height, column, width)
        panel = next(filter(None, (_panel_width(load.args[0], column) for load in varying)), None)
        extents = [index.extent(axis) for axis in reversed(shared)]
        along, height, width = product_tile(self.target, extents, _largest(column), panel)
        row = shared[-1 - along] if shared else None
        if row is not None and along:  # the tile's loop goes inside the others
            shared = [*(axis for axis in shared if axis is not row), row]
            self.axes = sorted(self.axes, key=lambda axis: 2 * (axis is column) + (axis is row))
        weights = 4 * _largest(column) * math.prod(_largest(op.var) for op in self.reduce_loops)
        if not self.target.cache or weights <= _NEAR:
            return self._generate(self.axes, row, height, column, width)
        outside, block = self._block(shared, [load for load in self.loads if load not in varying], row, height)
        order = sorted(self.axes, key=lambda axis: 2 if axis in shared and axis not in outside else axis is column)
        return self._generate(order, row, height, column, width, block)

    def _block(
        self, rows: Sequence[Expr], loads: Sequence[Expr], row: Expr | None, height: int
    ) -> tuple[Sequence[Expr], _Block | None]:
        """A panel meets as many rows as stay in the cache. Gives the axes outside those, and the one that is cut."""
        used = {axis for load in loads for axis in load.args[0].vars}
        size = sum(self.sizes[name] for name in {load.attr for load in loads})
        size /= math.prod(max(_largest(axis), 1) for axis in self.axes if axis in used and axis not in rows)
        for n, axis in enumerate(rows):
            blocks = math.ceil(size / (self.target.cache * 3 // 4))
            if blocks <= 1:
                return rows[:n], None
            if axis is row or 2 * blocks <= _largest(axis):
                unit = height if axis is row else 1
                return rows[:n], _Block(axis, math.ceil(_largest(axis) / unit / blocks), unit)
            size /= max(_largest(axis), 1)
        return rows, None

    def _along_reduction(self, column: Expr | None) -> bool:
        """Whether vectors should run along the innermost reduction, and be summed across at its end."""
        depth = self.reduce_loops[-1].var
        if len(self.stores) != 1 or depth in self.guarded:
            return False
        (write,) = self.stores
        if write.args[0].op not in REDUCERS:  # a term that changes nothing, such as a factor of 1, was simplified away
            return False
        if self.target.portable:  # C compilers reorder integers by themselves
            if self.compact or not write.dtype.is_float or _largest(depth) < 4 * PORTABLE_LANES:
                return False
        elif not self.vectors or _largest(depth) < self.target.lanes / 2:
            return False
        reassociates = write.dtype.is_float and write.args[0].op in ("add", "mul")
        if (self.strict and reassociates) or not self._is_contiguous(depth):
            return False
        return column is None or not self._is_contiguous(column)

    def _with_partial_sums(self) -> list[Statement]:
        """for k { acc += x[k] }  ->  for l vector { part = 0; for k { part += x[16 k + l] }; acc += part }"""
        (write,), innermost, lanes = self.stores, self.reduce_loops[-1], self.target.lanes
        total, op = scalar.load(write.attr, (), write.dtype), write.args[0].op
        term = next(arg for arg in reversed(write.args[0].args) if arg is not total)
        part, lane, nothing = (
            scalar.load("part", (), write.dtype),
            index.var("l", lanes),
            scalar.identity(op, write.dtype),
        )
        whole, rest = to_dim(innermost.extent // lanes), to_dim(innermost.extent % lanes)

        def step(chunk: Dim, inside: Expr = index.TRUE) -> list[Statement]:
            value = scalar.masked(substitute([term], {innermost.var: chunk * lanes + lane})[0], inside, nothing)
            return [loop.StoreOp.of(scalar.write("part", (), scalar.apply(op, part, value)))]

        start = [
            loop.LocalOp.of("part", TensorType.of(write.dtype, ())),
            loop.StoreOp.of(scalar.write("part", (), nothing)),
        ]
        finish = loop.StoreOp.of(scalar.write(write.attr, (), scalar.apply(op, total, part)))
        chunks = counted(innermost.var.attr, whole, step, "reduce") + (step(whole, lane < rest) if rest != 0 else [])
        return self._around_reduction(chunks, lambda nest: [ForOp.of(lane, [*start, *nest, finish], "vector")])

    def _with_array_of_sums(self) -> list[Statement]:
        """for k { acc += x[k] }  ->  part = 0; for k { for l { part[l] += x[8 k + l] } }; for l { acc += part[l] }"""
        (write,), innermost, lanes = self.stores, self.reduce_loops[-1], PORTABLE_LANES
        total, op = scalar.load(write.attr, (), write.dtype), write.args[0].op
        term = next(arg for arg in reversed(write.args[0].args) if arg is not total)
        whole, rest = to_dim(innermost.extent // lanes), to_dim(innermost.extent % lanes)

        def each_lane(count: Dim, value: Callable[[Expr], Expr]) -> list[Statement]:
            lane = index.var("l", count)
            store = loop.StoreOp.of(scalar.write("part", [lane], value(lane)))
            return [ForOp.of(lane, [store], hint="lanes" if isinstance(count, int) else None)] if count != 0 else []

        def part(lane: Dim) -> Expr:
            return scalar.load("part", [lane], write.dtype)

        def step(chunk: Dim, count: Dim = lanes) -> list[Statement]:
            return each_lane(
                count, lambda n: scalar.apply(op, part(n), substitute([term], {innermost.var: chunk * lanes + n})[0])
            )

        def combined(first: int, stride: int) -> Expr:
            halves = (combined(first + n, 2 * stride) for n in (0, stride))
            return part(first) if stride == lanes else scalar.apply(op, *halves)

        start = [
            loop.LocalOp.of("part", TensorType.of(write.dtype, [lanes])),
            *each_lane(lanes, lambda _: scalar.identity(op, write.dtype)),
        ]
        chunks = counted(innermost.var.attr, whole, step, "reduce") + step(whole, rest)
        finish = loop.StoreOp.of(scalar.write(write.attr, (), scalar.apply(op, total, combined(0, 1))))
        return self._around_reduction(chunks, lambda nest: [*start, *nest, finish])

    def _around_reduction(
        self, chunks: list[Statement], wrap: Callable[[list[Statement]], list[Statement]]
    ) -> list[Statement]:
        """The body with `chunks` for its innermost reduction, and the whole nest of reductions wrapped."""
        innermost = self.reduce_loops[-1]

        def rebuilt(statement: Statement) -> list[Statement]:
            if statement is innermost:
                return chunks
            inner = [new for old in statement.statements() for new in rebuilt(old)]
            return [statement.assemble(statement.expressions(), statement.fields.data, [inner])]

        nest = next(each for each in self.body if any(inner is innermost for inner in each.walk()))
        return [new for each in self.body for new in (wrap(rebuilt(nest)) if each is nest else [each])]

    def _generate(
        self,
        order: Sequence[Expr],
        row: Expr | None,
        height: int,
        column: Expr | None,
        width: int,
        block: _Block | None = None,
    ) -> list[Statement]:
        part = None
        if block is not None:
            blocks = index.ceildiv(index.extent(block.axis), block.tiles * block.unit)
            whole = index.extent(block.axis) // block.unit
            part = index.var("block", blocks), index.ceildiv(whole, scalar.apply("max", blocks, 1))

        def level(depth: int, values: dict[Expr, Expr], inner: Inner) -> list[Statement]:
            if depth == len(order):
                return within_tile(inner, loop.copied(self.body, values))
            axis = order[depth]

            def below(value: Expr, loops: Inner) -> list[Statement]:
                return level(depth + 1, values | {axis: value}, inner + loops)

            cut = part if block is not None and axis is block.axis else None
            if axis is row or cut is not None:
                return tiles(axis, height if axis is row else 1, 1, "u", below, cut)
            if axis is column:
                panels = tiles(axis, width, self.target.lanes, "v", below)
                return panels if part is None else [ForOp.of(part[0], panels, "parallel")]
            return [ForOp.of(axis, below(axis, ()), "parallel")]

        return level(0, {}, ())


def within_tile(inner: Inner, body: list[Statement]) -> list[Statement]:
    for counter, kind in sorted(inner, key=lambda pair: "lvu".index(pair[0].attr)):  # lanes innermost
        body = [ForOp.of(counter, body, kind)]
    return body


def tiles(
    axis: Expr,
    size: int,
    lanes: int,
    name: str,
    body: Callable[[Expr, Inner], list[Statement]],
    part: tuple[Expr, Dim] | None = None,
) -> list[Statement]:
    """The loops over an axis in whole tiles of `size`, and over what is left. `name` counts within a tile.

    `part` restricts them to one block: its counter, and the tiles in each. What is left goes with the last.
    """
    total = index.extent(axis)
    whole, rest = to_dim(total // size), to_dim(total % size)

    def tile(start: Dim, count: Dim) -> list[Statement]:
        steps = index.ceildiv(count, lanes) if isinstance(count, int) else 1
        step = index.var(name, steps) if steps != 1 else index.ZERO
        inner: Inner = ((step, "jam"),) if steps != 1 else ()
        if lanes == 1:
            return body(start + step, inner)
        lane = index.var("l", scalar.apply("min", count - step * lanes, lanes))
        return body(start + step * lanes + lane, (*inner, (lane, "vector")))

    def run(start: Dim, count: Dim, step: int) -> list[Statement]:
        return counted(axis.attr, count, lambda n: tile(start + n * step, step), "parallel")

    start = whole * size
    if isinstance(rest, int):
        last = run(start, min(rest, 1), rest)
    elif lanes > 1:
        last = counted(
            axis.attr,
            index.ceildiv(rest, lanes),
            lambda n: tile(start + n * lanes, scalar.apply("min", rest - n * lanes, lanes)),
            "parallel",
        )
    else:
        last = []
        for step in smaller_heights(size, total):
            last += run(start, to_dim(rest // step), step)
            start, rest = start + rest // step * step, to_dim(rest % step)
    if part is None:
        return run(0, whole, size) + last
    block, each = part
    own = run(block * each * size, to_dim(scalar.apply("min", whole - block * each, each)), size)
    return own + [loop.IfOp.of(block >= index.extent(block) - 1, last)] if last else own
