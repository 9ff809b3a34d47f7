"""The `tile` pass.

A nest's last axis is its column, along which vectors run. One other axis may be its row. A tile is `height` rows by
`width` columns, and its sums stay in registers for the whole of the reduction.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from onnx_strata.dialects import index, loop, scalar
from onnx_strata.dialects.dtypes import F32
from onnx_strata.dialects.expr import Expr, find
from onnx_strata.dialects.loop import ForOp, IfOp, KernelOp, Statement
from onnx_strata.dialects.primitives import REDUCERS
from onnx_strata.dialects.settings import Settings
from onnx_strata.passes.base import erase, insert_before
from onnx_strata.passes.loop.building import Share, TileLoops, tiles, within_tile
from onnx_strata.passes.loop.rewriting import KernelPass, loops_of, perfect_nest
from onnx_strata.passes.loop.tiling.partial_sums import Reduction
from onnx_strata.passes.loop.vectorize import VECTOR_TYPES
from onnx_strata.passes.register_tiles import PORTABLE_LANES, product_tile, stencil_tile

_NEAR = 64 << 10
"""Bytes of weights that each tile of rows can go through in turn at no cost."""


class _Block(NamedTuple):
    """An axis that is cut into blocks of up to so many `tiles`, which have `unit` steps each."""

    axis: Expr
    tiles: int
    unit: int


class _Tiling(NamedTuple):
    """The order of a nest's loops, outermost first, and which of its axes are cut into tiles."""

    order: Sequence[Expr]
    row: Expr | None = None
    height: int = 1
    column: Expr | None = None
    width: int = 1
    block: _Block | None = None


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
            kernel.set_statements(tiled)


def _tile_each(statements: Sequence[Statement], kernel: KernelOp, settings: Settings) -> None:
    """Tiles the nests that stand side by side, as `fuse-rows` leaves them."""
    if all(isinstance(op, loop.IfOp) or (isinstance(op, ForOp) and op.kind == "parallel") for op in statements):
        for op in statements:
            axes, body = perfect_nest([op], "parallel")
            if not axes or not _is_plain(body):
                for branch in [body] if axes else op.branches():
                    _tile_each(branch, kernel, settings)
            elif (tiled := _Nest(kernel, axes, body, settings).tiled()) is not None:
                insert_before(op, *tiled)
                erase(op)


def _is_plain(body: Sequence[Statement]) -> bool:
    """Whether its only loops are reductions."""
    return all(op.kind == "reduce" for op in loops_of(body))


def _largest(axis: Expr | None) -> float:
    return 1 if axis is None else index.largest(index.extent(axis))


def _panel_width(load: Expr, axis: Expr) -> int | None:
    """d, if the address steps by one within each run of d values of the axis, as it does in packed weights."""
    address = scalar.address(load)
    remainders = [a for a in index.atoms(address) if a.op == "mod" and a.args[0] is axis and a.args[1].op == "const"]
    if len(remainders) != 1 or index.terms(address).get((remainders[0],)) != 1:
        return None
    return remainders[0].args[1].attr


class _Nest:
    """Parallel loops over `axes` around a plain `body`. `writes` and `loads` are those of its innermost loops."""

    def __init__(self, kernel: KernelOp, axes: list[Expr], body: list[Statement], settings: Settings) -> None:
        self.axes, self.body, self.settings, self.target = axes, body, settings, settings.machine
        self.column = axes[-1] if axes else None
        self.reductions = loops_of(body, "reduce")
        self.writes = list(dict.fromkeys(op.write for op in loop.ops_in(self.reductions or body, loop.StoreOp)))
        self.bytes = {p.name: p.type.capacity * p.type.dtype.bits / 8 for p in kernel.parameters}
        self.loads = [
            load for load in find([write.args[0] for write in self.writes], "load") if load.attr in self.bytes
        ]
        self.has_vectors = self.target.lanes > 1 and all(write.dtype in VECTOR_TYPES for write in self.writes)

    def tiled(self) -> list[Statement] | None:
        """The loops that replace the nest, or None where it is best left as it is."""
        if self.reductions and self._runs_along_reduction():
            reduction = Reduction(self.body, self.reductions[-1], self.writes[0])
            if not self.has_vectors:
                return self._loops(_Tiling(self.axes), reduction.in_an_array(PORTABLE_LANES))
            several_rows = _Tiling(self.axes, self.column, int(min(_largest(self.column), 4)))
            return self._loops(several_rows, reduction.in_a_vector(self.target.lanes))
        if self.column is None:
            return None
        tiling = self._with_sums(self.column) if self.reductions else self._elementwise(self.column)
        return None if tiling is None else self._loops(tiling, self.body)

    def _is_contiguous(self, axis: Expr) -> bool:
        """Whether each load stays where it is along the axis, or moves to the next element."""
        return all(
            index.usual_stride(scalar.address(load), axis) in (0, 1) or _panel_width(load, axis) for load in self.loads
        )

    def _runs_along_reduction(self) -> bool:
        """Whether vectors should run along the innermost reduction, and be combined across at its end."""
        depth = self.reductions[-1].var
        if len(self.writes) != 1 or any(depth in op.condition.vars for op in loop.ops_in(self.body, IfOp)):
            return False
        step = self.writes[0].args[0]
        if step.op not in REDUCERS:  # a term that changes nothing, such as a factor of 1, was simplified away
            return False
        if self.target.portable:  # C compilers reorder integers by themselves
            if self.settings.compact or not step.dtype.is_float or _largest(depth) < 4 * PORTABLE_LANES:
                return False
        elif not self.has_vectors or _largest(depth) < self.target.lanes / 2:
            return False
        if self.settings.strict_float and step.dtype.is_float and step.op in ("add", "mul"):
            return False
        return self._is_contiguous(depth) and (self.column is None or not self._is_contiguous(self.column))

    def _elementwise(self, column: Expr) -> _Tiling | None:
        """One vector at a time. For an unknown processor, only long contiguous runs of one float formula gain."""
        if not self.target.portable:
            return _Tiling(self.axes, column=column, width=self.target.lanes) if self.has_vectors else None
        if self.settings.compact or len(self.body) != 1 or any(write.dtype is not F32 for write in self.writes):
            return None
        if _largest(column) < 4 * PORTABLE_LANES or not self._is_contiguous(column):
            return None
        return _Tiling(self.axes, column=column, width=2 * PORTABLE_LANES)

    def _with_sums(self, column: Expr) -> _Tiling | None:
        """A product has loads that move with the column and loads that do not. Anything else is tiled as a stencil."""
        if not self._is_contiguous(column) or (self.target.lanes > 1 and not self.has_vectors):
            return None
        weights = [load for load in self.loads if column in scalar.address(load).vars]
        rows = [axis for axis in self.axes[:-1] if any(axis not in scalar.address(load).vars for load in weights)]
        if 0 < len(weights) < len(self.loads):
            return self._product(column, weights, rows)
        row = next(reversed(rows or self.axes[:-1]), None)
        height, width = stencil_tile(self.target, _largest(row), _largest(column))
        return _Tiling(self.axes, row, height, column, width)

    def _product(self, column: Expr, weights: Sequence[Expr], rows: list[Expr]) -> _Tiling:
        """`weights` are the loads that move with the column, and `rows` the axes whose steps share some of them."""
        panel = next(filter(None, (_panel_width(load, column) for load in weights)), None)
        along, height, width = product_tile(self.target, index.extents(reversed(rows)), _largest(column), panel)
        order, row = self.axes, rows[-1 - along] if rows else None
        if row is not None and along:  # the loop over tiles of rows goes inside the other rows' loops
            rows = [*(axis for axis in rows if axis is not row), row]
            order = sorted(order, key=lambda axis: (axis is column, axis is row))
        weight_bytes = 4 * _largest(column) * index.most_points(op.var for op in self.reductions)
        if not self.target.cache or weight_bytes <= _NEAR:
            return _Tiling(order, row, height, column, width)
        inside, block = self._rows_per_panel(rows, [load for load in self.loads if load not in weights], row, height)
        order = sorted(order, key=lambda axis: (axis in inside, axis is column))
        return _Tiling(order, row, height, column, width, block)

    def _rows_per_panel(
        self, rows: Sequence[Expr], loads: Sequence[Expr], row: Expr | None, height: int
    ) -> tuple[Sequence[Expr], _Block | None]:
        """A panel of weights meets as many rows of the other operand, `loads`, as stay in the cache.

        Gives the axes whose loops go inside the loop over panels, and how the first of them is cut if it is too long.
        """
        used = {axis for load in loads for axis in scalar.address(load).vars}
        size = sum(self.bytes[name] for name in {load.attr for load in loads})
        size /= math.prod(max(_largest(axis), 1) for axis in self.axes if axis in used and axis not in rows)
        for n, axis in enumerate(rows):
            blocks = math.ceil(size / (self.target.cache * 3 // 4))
            if blocks <= 1:
                return rows[n:], None
            if axis is row or 2 * blocks <= _largest(axis):
                unit = height if axis is row else 1
                return rows[n:], _Block(axis, math.ceil(_largest(axis) / unit / blocks), unit)
            size /= max(_largest(axis), 1)
        return (), None

    def _loops(self, tiling: _Tiling, body: Sequence[Statement]) -> list[Statement]:
        order, row, height, column, width, block = tiling
        share = None
        if block is not None:
            blocks = index.ceildiv(index.extent(block.axis), block.tiles * block.unit)
            whole = index.extent(block.axis) // block.unit
            share = Share(index.var("block", blocks), index.ceildiv(whole, scalar.maximum(blocks, 1)))

        def level(depth: int, values: dict[Expr, Expr], inner: TileLoops) -> list[Statement]:
            """The loops from `order[depth]` inwards. `values` are those of the axes outside them."""
            if depth == len(order):
                return within_tile(inner, loop.copied(body, values))
            axis = order[depth]

            def below(value: Expr, loops: TileLoops) -> list[Statement]:
                return level(depth + 1, values | {axis: value}, inner + loops)

            is_cut = block is not None and axis is block.axis
            if axis is row or is_cut:
                return tiles(axis, height if axis is row else 1, 1, "u", below, share if is_cut else None)
            if axis is column:
                panels = tiles(axis, width, self.target.lanes, "v", below)
                return panels if share is None else [ForOp.of(share.block, panels, "parallel")]
            return [ForOp.of(axis, below(axis, ()), "parallel")]

        return level(0, {}, ())
