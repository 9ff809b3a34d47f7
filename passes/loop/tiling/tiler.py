"""Cuts a nest's loops into register tiles and cache blocks. Every algorithm gives it the micro-kernel for one tile.

There is one treatment of remainders. What is left of a fixed extent gets a smaller tile of its own. What is left of a
run-time extent goes a masked vector at a time along the column, and in tiles of two smaller heights along the rows.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from onnx_strata.dialects import index, loop, scalar
from onnx_strata.dialects.expr import Dim, Expr, to_dim
from onnx_strata.dialects.loop import ForOp, IfOp, Statement
from onnx_strata.dialects.schedule import ALL_ROWS, Schedule
from onnx_strata.passes.contraction import Contraction
from onnx_strata.passes.extents import factor_of
from onnx_strata.passes.loop.building import counted


class Span(NamedTuple):
    """A tile's rows or columns. Only the size of a single vector may be unknown until run time."""

    first: Expr = index.ZERO
    size: Dim = 1


class Block(NamedTuple):
    """One of the blocks of so many `tiles` that an axis is cut into. `number` is the counter of their loop."""

    number: Expr
    tiles: int


class Tile(NamedTuple):
    """`outer` has the values of the axes that are not cut. The rows run through `row_axes`."""

    outer: Mapping[Expr, Expr]
    row_axes: Sequence[Expr]
    column: Expr
    rows: Span = Span()
    columns: Span = Span()

    def place(self, row: Dim, column: Dim = 0) -> dict[Expr, Expr]:
        """The axes at a row and a column within the tile."""
        rows = index.at_step(self.rows.first + row, self.row_axes) if self.row_axes else {}
        return {self.column: self.columns.first + column, **self.outer, **rows}


MicroKernel = Callable[[Tile], list[Statement]]


def row_axes(contraction: Contraction, along: str) -> list[Expr]:
    return contraction.rows if along == ALL_ROWS else [axis for axis in contraction.axes if axis.name == along]


def counter_of(contraction: Contraction, name: str) -> str:
    """What the loop that a schedule names is called in the kernel."""
    return name if name != ALL_ROWS else contraction.rows[-1].buffer if contraction.rows else "row"


def tiled(
    contraction: Contraction,
    schedule: Schedule,
    lanes: int,
    micro_kernel: MicroKernel,
    prologues: Mapping[str, MicroKernel] = {},
    kind: loop.Kind = "parallel",
    slabs: Sequence[Expr] = (),
) -> list[Statement]:
    """The loops of `schedule.order`. Each step of a loop starts with its prologue, if it has one.

    The loops of `slabs`, which count blocks of the depth, stand just outside the column's.
    """
    axes, column = {axis.name: axis for axis in contraction.axes}, contraction.column.name
    rows, (height, width) = row_axes(contraction, schedule.along), schedule.tile
    extents = {name: index.extent(axis) for name, axis in axes.items()} | {schedule.along: index.points(rows)}
    blocks: dict[str, Block] = {}
    if schedule.block:
        blocked = schedule.order[schedule.order.index(column) + 1]
        blocks[blocked] = block_of(extents[blocked], schedule.block, height if blocked == schedule.along else 1)

    def loops(order: Sequence[str], tile: Tile) -> list[Statement]:
        if not order:
            return micro_kernel(tile)
        name, *inner = order

        def step(span: Span) -> list[Statement]:
            if name in (schedule.along, column):
                own = tile._replace(rows=span) if name == schedule.along else tile._replace(columns=span)
            else:
                own = tile._replace(outer={**tile.outer, axes[name]: span.first})
            return (prologues[name](own) if name in prologues else []) + loops(inner, own)

        if name != column or name == schedule.along:
            size = height if name == schedule.along else 1
            return cut(counter_of(contraction, name), extents[name], size, 1, step, kind, blocks.get(name))
        panels = loop.nest(slabs, cut(name, extents[name], width, lanes, step, kind), "serial")
        return loop.nest([block.number for block in blocks.values()], panels, kind)

    return loops(schedule.order, Tile({}, rows, contraction.column))


def block_of(extent: Dim, steps: int, height: int) -> Block:
    """Blocks of `steps`, rounded up to whole tiles."""
    tiles = math.ceil(steps / height)
    return Block(index.var("block", index.ceildiv(extent, tiles * height)), tiles)


def cut(
    name: str,
    extent: Dim,
    size: int,
    lanes: int,
    body: Callable[[Span], list[Statement]],
    kind: loop.Kind = "parallel",
    block: Block | None = None,
) -> list[Statement]:
    """Loops over whole tiles of `size` and over what is left. With a `block`, only over that; the last has the rest."""
    whole, rest = to_dim(extent // size), to_dim(extent % size)

    def tiles(start: Dim, count: Dim, step: int) -> list[Statement]:
        return counted(name, count, lambda n: body(Span(start + n * step, step)), kind)

    def vector(n: Expr) -> list[Statement]:
        return body(Span(whole * size + n * lanes, to_dim(scalar.minimum(rest - n * lanes, lanes))))

    if isinstance(rest, int):
        last = tiles(whole * size, min(rest, 1), rest)
    elif lanes > 1:
        last = counted(name, index.ceildiv(rest, lanes), vector, kind)
    else:
        last, start, left = [], whole * size, to_dim(rest)
        for step in smaller_heights(size, extent):
            last += tiles(start, to_dim(left // step), step)
            start, left = start + left // step * step, to_dim(left % step)
    if block is None:
        return tiles(0, whole, size) + last
    before = block.number * block.tiles
    own = tiles(before * size, to_dim(scalar.minimum(whole - before, block.tiles)), size)
    return [*own, IfOp.of(block.number >= index.extent(block.number) - 1, last)] if last else own


def smaller_heights(height: int, rows: Dim) -> list[int]:
    """The tiles for the rows that are left over, where their number is not known until run time."""
    unit = math.gcd(height, factor_of(rows))
    middle = -(-height // (3 * unit)) * unit
    return sorted({middle, unit} - {height}, reverse=True)


def in_registers(
    rows: Dim, columns: Dim, lanes: int, body: Callable[[Expr, Expr], Sequence[Statement]]
) -> list[Statement]:
    """The loops within a tile, for `unroll-and-jam` and `vectorize`. `body` is given the row and the column in it."""
    vectors = index.ceildiv(columns, lanes) if isinstance(columns, int) else 1
    row, vector = (index.var(name, n) if n != 1 else index.ZERO for name, n in (("u", rows), ("v", vectors)))
    if lanes == 1:
        inner = list(body(row, vector))
    else:
        lane = index.var("l", scalar.minimum(columns - vector * lanes, lanes))
        inner = [ForOp.of(lane, body(row, vector * lanes + lane), "vector")]
    return loop.nest([counter for counter in (row, vector) if counter is not index.ZERO], inner, "jam")
