"""The `use-dot-products` pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from onnx_strata.dialects import index, loop, scalar
from onnx_strata.dialects.dtypes import I32
from onnx_strata.dialects.expr import Dim, Expr, rewrite, substitute, to_dim, walk
from onnx_strata.dialects.loop import ForOp, Statement
from onnx_strata.dialects.settings import Settings
from onnx_strata.dialects.targets import Dot
from onnx_strata.dialects.types import TensorType
from onnx_strata.passes.base import Pass
from onnx_strata.passes.loop.dots.patch import PATCH, Patch, stored_form, unrolled, vector_load
from onnx_strata.passes.loop.products import Product, Replacement, replace_products
from onnx_strata.passes.loop.rewriting import counted
from onnx_strata.passes.register_tiles import dot_tile

_WEIGHTS, _STARTS, _COLUMN_SUMS = "panels", "starts", "column_sums"


@dataclass(frozen=True)
class UseDotProducts(Pass):
    """Rewrites each product of integer activations and constant weights into tiles of the target's dot product.

    A tile's rows are first gathered into a small patch, which is where padding, strides and widening are dealt with.
    The weights are stored in the order of their use, and each sum starts as its bias less the zero point's share.
    """

    name = "use-dot-products"
    levels = ("loop",)

    def run(self, module: ModuleOp) -> None:
        settings = Settings.of(module)
        replace_products(module, I32, lambda product: _in_tiles(product, settings))


def _in_tiles(product: Product, settings: Settings) -> Replacement | None:
    weights = product.evaluate(product.weight, product.depth)
    for dot in settings.machine.dots:
        fits = dot.weights.limits[0] <= weights.min() and weights.max() <= dot.weights.limits[1]
        if fits and 2 * weights.shape[1] >= dot.lanes // 2 and (form := stored_form(product, dot)) is not None:
            tiling = _Tiling(product, weights, dot, form, settings)
            patch = TensorType.of(dot.activations, [tiling.height, tiling.patch.length])
            return Replacement(tiling.statements(), tiling.constants, {PATCH: patch})
    return None


def _local(name: str, dtype: Any, count: int) -> Statement:
    return loop.LocalOp.of(name, TensorType.of(dtype, [count]))


def _store(name: str, position: Dim, value: Expr) -> Statement:
    return loop.StoreOp.of(scalar.write(name, [position], value))


class _Tiling:
    def __init__(self, product: Product, weights: Any, dot: Dot, form: tuple[Expr, Expr], settings: Settings) -> None:
        self.product, self.dot, self.settings = product, dot, settings
        self.rows, self.columns = index.size(map(index.extent, product.rows)), weights.shape[1]
        self.height, self.width = dot_tile(dot, self.rows, self.columns)
        self._fills_up = isinstance(to_dim(self.rows % self.height), Expr) and dot.lanes > 1 and self.height > 2
        self.padded = int(index.ceildiv(self.columns, dot.lanes)) * dot.lanes
        self.group = index.flatten(product.groups, [index.extent(axis) for axis in product.groups])
        self.patch = Patch(product, dot, form, self.height, settings)
        self.constants = {_WEIGHTS: self._panels(weights)}
        self.ending = self._fold_constants(weights.sum(-1, np.int64), form[1])

    def _panels(self, weights: Any) -> Any:
        """Each panel of columns in turn, and in it what each step reads. Plain C reads a column at a time."""
        margins = [(0, 0), (0, self.padded - self.columns), (0, self.patch.length - weights.shape[2])]
        held = np.pad(weights.astype(self.dot.weights.numpy), margins)
        if self.dot.depth == 1:
            return held
        held = held.reshape(len(held), self.padded, -1, self.dot.depth)[..., list(self.dot.order) or slice(None)]
        panels = [held[:, n : n + self.width].swapaxes(1, 2) for n in range(0, self.padded, self.width)]
        flat = np.concatenate([panel.reshape(len(held), -1) for panel in panels], 1)
        return flat.reshape(len(held), self.padded, -1)

    def _fold_constants(self, column_sums: Any, offset: Expr) -> list[Statement]:
        """Works out what the sums start as, and gives the epilogue that is then left to do."""
        product, starts = self.product, np.zeros_like(column_sums)
        users = [expr for expr in walk(loop.expressions_in(product.epilogue)) if product.total in expr.args]
        old = new = product.total
        if len(users) == 1 and users[0].op == "add" and product.is_per_column(users[0].args[1]):
            old, starts = users[0], starts + product.evaluate(users[0].args[1])[..., 0]
        if product.is_per_column(offset):
            starts += product.evaluate(offset)[..., 0] * column_sums
        else:
            self.constants[_COLUMN_SUMS] = column_sums.astype(np.int32)
            new += offset * scalar.load(_COLUMN_SUMS, [self.group * self.columns + product.column], I32)
        if starts.any():
            self.constants[_STARTS] = np.pad(starts, [(0, 0), (0, self.padded - self.columns)]).astype(np.int32)
        return [op.mapped(lambda exprs: rewrite(exprs, given={old: new})) for op in product.epilogue]

    def _place(self, row: Expr) -> dict[Expr, Expr]:
        """The axes of a row. A strip that is not full repeats its last."""
        row = scalar.apply("min", row, self.rows - 1) if self._fills_up else row
        return dict(zip(self.product.rows, index.unflatten(row, [index.extent(axis) for axis in self.product.rows])))

    def statements(self) -> list[Statement]:
        whole, rest = to_dim(self.rows // self.height), to_dim(self.rows % self.height)
        strips, (count, height) = whole, (min(rest, 1), rest) if isinstance(rest, int) else (rest, 1)
        if self._fills_up:
            # Each strip streams all the weights, so two rows that are left over cost less in one that is not full.
            strips = (self.rows + self.height - 2) // self.height
            count = scalar.apply("min", scalar.apply("max", self.rows - strips * self.height, 0), 1)
        body = counted("row", strips, lambda n: self._strip(n * self.height, self.height), "serial")
        body += counted("row", count, lambda n: self._strip(strips * self.height + n, height), "serial")
        return ([] if self.patch.in_place else self.patch.prepare()) + loop.nest(self.product.groups, body, "serial")

    def _strip(self, top: Expr, height: int) -> list[Statement]:
        """All columns of some rows."""
        body: list[Statement] = []
        if not self.patch.in_place:
            body += counted("u", height, lambda r: self.patch.gather(r, self._place(top + r)), "serial")
        if self.patch.held:
            body += self.patch.hold([self._place(top + r) for r in range(height)])
        whole, rest = divmod(self.columns, self.width)
        body += counted("panel", whole, lambda n: self._tile(top, height, n * self.width, self.width), "serial")
        return body + counted(
            "panel", min(rest, 1), lambda _: self._tile(top, height, whole * self.width, rest), "serial"
        )

    def _tile(self, top: Expr, height: int, left: Dim, width: int) -> list[Statement]:
        dot, lanes, length = self.dot, self.dot.lanes, self.patch.length
        count, sum_type = int(index.ceildiv(width, lanes)), I32.vector(lanes)

        def each_sum(body: Callable[[Expr, Expr], Statement]) -> list[Statement]:
            return _unrolled_over("u", height, lambda r: _unrolled_over("v", count, lambda c: [body(r, c)]))

        def held(r: Expr, c: Expr) -> Expr:
            return scalar.load("sums", [r * count + c], sum_type)

        def start(r: Expr, c: Expr) -> Statement:
            first = scalar.load(_STARTS, [self.group * self.padded + left + c * lanes], I32)
            value = first if lanes == 1 else vector_load(first, lanes)
            return _store("sums", r * count + c, value if _STARTS in self.constants else scalar.zero(sum_type))

        def step(k: Expr, r: Expr, c: Expr) -> Statement:
            x, panel = (
                self.patch.element(r, k * dot.depth, self._place(top + r)),
                (self.group * self.padded + left) * length,
            )
            if dot.depth == 1:
                w = scalar.load(_WEIGHTS, [panel + c * length + k], dot.weights)
                return _store("sums", r * count + c, held(r, c) + scalar.cast(x, I32) * scalar.cast(w, I32))
            w = scalar.load(_WEIGHTS, [panel + (k * count + c) * lanes * dot.depth], dot.weights)
            operands = [held(r, c), vector_load(x, dot.depth), vector_load(w, lanes * dot.depth)]
            return _store("sums", r * count + c, scalar.vector_op("dot", operands, None, sum_type))

        def spill(r: Expr, c: Expr) -> Statement:
            args = (held(r, c), (r * count + c) * lanes, index.lift(lanes))
            return loop.StoreOp.of(scalar.vector_op("vwrite", args, "totals", sum_type))

        turn = 1 if self.settings.compact else dot.unroll
        body = [_local("sums", sum_type, height * count), *each_sum(start)]
        body += unrolled("k", length // dot.depth, turn, lambda k: each_sum(lambda r, c: step(k, r, c)))
        if lanes > 1:
            body += [_local("totals", I32, height * count * lanes), *each_sum(spill)]
        return body + self._finish("totals" if lanes > 1 else "sums", count * lanes, top, height, left, width)

    def _finish(self, totals: str, pitch: int, top: Expr, height: int, left: Dim, width: int) -> list[Statement]:
        """The epilogue. It is unrolled where the sums are still in registers."""
        lanes, over = self.settings.machine.lanes, _unrolled_over if self.dot.lanes == 1 else _looped_over

        def element(r: Expr, c: Expr) -> list[Statement]:
            values = self._place(top + r) | {self.product.column: left + c}
            given = {self.product.total: scalar.load(totals, [r * pitch + c], I32)}
            return [op.mapped(lambda exprs: rewrite(substitute(exprs, values), given=given)) for op in self.ending]

        def vector(r: Expr, n: Expr) -> list[Statement]:
            lane = index.var("l", scalar.apply("min", width - n * lanes, lanes))
            return element(r, n) if lanes == 1 else [ForOp.of(lane, element(r, n * lanes + lane), "vector")]

        def rows(n: Expr) -> list[Statement]:
            if self._fills_up and height > 1:
                return counted("u", scalar.apply("min", self.rows - top, height), lambda r: vector(r, n), "serial")
            return over("u", height, lambda r: vector(r, n))

        return over("v", int(index.ceildiv(width, lanes)), rows)


def _unrolled_over(name: str, count: int, body: Callable[[Expr], Sequence[Statement]]) -> list[Statement]:
    counter = index.var(name, count)
    return list(body(index.ZERO)) if count == 1 else [ForOp.of(counter, body(counter), "serial", unroll=True)]


def _looped_over(name: str, count: int, body: Callable[[Expr], Sequence[Statement]]) -> list[Statement]:
    return counted(name, count, body, "serial")
