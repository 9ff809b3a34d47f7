"""The algorithm of a tile hand-off: gather a tile's rows, call the function with each panel, and run the epilogue."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from onnx_strata.dialects import extern, index, loop, scalar
from onnx_strata.dialects.diagnostics import CompileError
from onnx_strata.dialects.expr import Expr, substitute
from onnx_strata.dialects.loop import Statement
from onnx_strata.dialects.schedule import ALL_ROWS, Schedule
from onnx_strata.dialects.types import TensorType
from onnx_strata.passes.calls.functions import Buffer
from onnx_strata.passes.calls.hand_offs import ProductView, TileHandOff, TileView
from onnx_strata.passes.contraction import Product
from onnx_strata.passes.formulas.language import Tensor
from onnx_strata.passes.loop.building import counted, one_vector
from onnx_strata.passes.loop.dots.patch import PATCH, Activations, Patch, activations_for
from onnx_strata.passes.loop.scheduling.choices import Choices
from onnx_strata.passes.loop.tiling.nests import Nest, Replacement
from onnx_strata.passes.loop.tiling.panels import PANELS, Panels
from onnx_strata.passes.loop.tiling.tiler import Tile, tiled

_SUMS, _COLUMN_SUMS = "tile_sums", "column_sums"


def accepts(hand_off: TileHandOff, nest: Nest) -> bool:
    """Asks the plugin's condition about a nest that is a product."""
    assert nest.product is not None
    groups = (nest.product.rows, [nest.product.column], nest.product.depth)
    rows, columns, depth = (int(index.most_points(axes)) for axes in groups)
    with hand_off.reported():
        return bool(hand_off.when(ProductView(rows, columns, depth, nest.settings)))


def choose_calls(hand_off: TileHandOff, nest: Nest, choices: Choices) -> None:
    """The function leaves no choice: its tile is fixed, and a tile's rows are gathered once for all panels."""
    assert nest.product is not None
    choices.pick("along", [ALL_ROWS])
    choices.pick("tile", [hand_off.tile])
    choices.pick("order", [(ALL_ROWS, nest.product.column.name)])


def build_calls(hand_off: TileHandOff, nest: Nest, schedule: Schedule) -> Replacement:
    product = nest.product
    x = product and activations_for(product, hand_off.matrix)
    assert product and x
    kernel = _Kernel(hand_off, nest, product, x, replace(schedule, activations="gathered"))
    kind: loop.Kind = "parallel" if hand_off.reentrant else "serial"
    tiles = tiled(product, schedule, 1, kernel.tile, {schedule.along: kernel.gather}, kind)
    # The rows past the last, and the steps past the depth, are read too.
    cleared = counted("k", kernel.x.size, lambda k: [loop.store(PATCH, [k], scalar.zero(kernel.x.dtype))])
    scratch = {name: TensorType.of(each.dtype, each.shape) for name, each in ((PATCH, kernel.x), (_SUMS, kernel.sums))}
    return Replacement(cleared + loop.nest(product.batch, tiles, kind), kernel.constants, scratch)


class _Kernel:
    """sum((value + offset) * w) = sum(value * w) + offset * sum(w), of which the function computes the first sum."""

    def __init__(self, hand_off: TileHandOff, nest: Nest, product: Product, x: Activations, schedule: Schedule) -> None:
        self.hand_off, self.nest, self.product, self.offset = hand_off, nest, product, x.offset
        matrix, (height, width) = hand_off.matrix, schedule.tile
        self.patch = Patch(product, matrix, x, schedule, nest.settings)
        self.x = Buffer(matrix.activations, (height, self.patch.length))
        self.w = Buffer(matrix.weights, (self.patch.length, width))
        self.sums = Buffer(matrix.sums, (height, width))
        weights = nest.evaluate(product.weight, product.batch, [product.column], product.depth)
        padding = [(0, 0), (0, 0), (0, self.patch.length - self.patch.used)]
        self.panels = Panels(np.pad(weights.astype(matrix.weights.numpy), padding), width, width)
        self.constants = {PANELS: self.panels.array}
        if x.offset is not scalar.zero(matrix.sums):
            self.constants[_COLUMN_SUMS] = weights.sum(-1, np.int32)

    def gather(self, tile: Tile) -> list[Statement]:
        return counted("u", tile.rows.size, lambda row: self.patch.gather(row, tile.place(row)))

    def tile(self, tile: Tile) -> list[Statement]:
        lanes, width = self.nest.settings.machine.lanes, tile.columns.size

        def vector(row: Expr, n: Expr) -> list[Statement]:
            element = partial(self._finish, tile, row)
            return element(n) if lanes == 1 else one_vector(n, width, lanes, element)

        epilogue = counted("u", tile.rows.size, lambda r: counted("v", index.ceildiv(width, lanes), partial(vector, r)))
        return [self._call(tile), *epilogue]

    def _call(self, tile: Tile) -> Statement:
        panel = scalar.address(self.panels.load(index.step_number(self.product.batch), tile.columns, 0, 0))
        spans: dict[Tensor | Buffer, Expr] = {
            self.x: extern.span(PATCH, 0, self.x.size, self.x.dtype),
            self.w: extern.span(PANELS, panel, self.w.size, self.w.dtype),
            self.sums: extern.span(_SUMS, 0, self.sums.size, self.sums.dtype, written=True),
        }
        view = TileView(self.x, self.w, self.sums, int(tile.rows.size), int(tile.columns.size), self.patch.length)
        call = self.hand_off.call_for(view)
        if call is None or {each for each in call.arguments if isinstance(each, Tensor | Buffer)} != set(spans):
            raise CompileError(
                f"the plugin's '{self.hand_off.name}' must return a call with the tile's x, w and sums as its buffers",
                help="decline a product with `when`",
            )
        module = self.nest.kernel.parent_op()
        assert isinstance(module, ModuleOp)
        call.function.define_in(module)
        return call.statement(spans.__getitem__)

    def _finish(self, tile: Tile, row: Expr, column: Expr) -> list[Statement]:
        total, place = scalar.load(_SUMS, [row * self.sums.shape[1] + column], self.sums.dtype), tile.place(row, column)
        if _COLUMN_SUMS in self.constants:
            position = index.step_number([*self.product.batch, self.product.column])
            total += substitute([self.offset * scalar.load(_COLUMN_SUMS, [position], total.dtype)], place)[0]
        return self.nest.finish(place, total)
