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
from onnx_strata.passes.loop.dots.patch import PATCH, Patch, lies_in_place, stored_form, unrolled, vector_load
from onnx_strata.passes.loop.dots.staging import STAGED, staged
from onnx_strata.passes.loop.products import Product, Replacement, replace_products
from onnx_strata.passes.loop.rewriting import counted, unrolled_over
from onnx_strata.passes.register_tiles import at_share, dot_tile, line_height

_WEIGHTS, _STARTS, _COLUMN_SUMS = "panels", "starts", "column_sums"
_FEW_STEPS = 4
_NEAR = 24 << 10
"""Bytes of weights that each strip of rows can go through in turn at no cost."""


@dataclass(frozen=True)
class UseDotProducts(Pass):
    """Rewrites each product of integer activations and constant weights into tiles of the target's dot product.

    Activations are read in place if they can be. Otherwise they are first copied, which is where padding and widening
    are dealt with: all at once where a cache holds them, and else a tile's rows at a time.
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
            return _with_dot(product, weights, dot, form, settings)
    return None


def _with_dot(product: Product, weights: Any, dot: Dot, form: tuple[Expr, Expr], settings: Settings) -> Replacement:
    in_place = lies_in_place(product, dot, form[0], settings.machine)
    copy = None if in_place or settings.ram_limit is not None else staged(product, dot, form, settings.machine)
    if copy is None:
        tiling = _Tiling(product, weights, dot, form, settings, in_place)
        patch = TensorType.of(dot.activations, [tiling.height, tiling.patch.length])
        return Replacement(tiling.statements(), tiling.constants, {PATCH: patch})
    weights = product.evaluate(copy.product.weight, copy.product.depth)
    tiling = _Tiling(copy.product, weights, dot, (copy.value, form[1]), settings, in_place=True)
    return Replacement(tiling.statements(copy.statements), tiling.constants, {STAGED: copy.type})


def _local(name: str, dtype: Any, count: int) -> Statement:
    return loop.LocalOp.of(name, TensorType.of(dtype, [count]))


def _store(name: str, position: Dim, value: Expr) -> Statement:
    return loop.StoreOp.of(scalar.write(name, [position], value))


class _Tiling:
    def __init__(
        self, product: Product, weights: Any, dot: Dot, form: tuple[Expr, Expr], settings: Settings, in_place: bool
    ) -> None:
        self.product, self.dot, self.settings = product, dot, settings
        self.rows, self.columns = index.size(map(index.extent, product.rows)), weights.shape[1]
        self.height, self.width = dot_tile(dot, self.rows, self.columns)
        self._in_lines = False
        """Whether each strip lies along the last axis of the rows, which puts its rows at fixed distances."""
        if in_place and settings.machine.cache and len(product.rows) > 1:
            line = index.extent(product.rows[-1])
            if isinstance(line, int) and (height := line_height(dot, line, self.height, self.width)):
                self.height, self._in_lines = height, True
        self._kind: loop.Kind = "serial" if settings.machine.board else "parallel"
        self._fills_up = isinstance(to_dim(self.rows % self.height), Expr) and dot.lanes > 1 and self.height > 2
        self.padded = int(index.ceildiv(self.columns, dot.lanes)) * dot.lanes
        self.group = index.flatten(product.groups, [index.extent(axis) for axis in product.groups])
        self.patch = Patch(product, dot, form, self.height, settings, in_place)
        self.constants = {_WEIGHTS: self._panels(weights)}
        self.ending = self._fold_constants(weights.sum(-1, np.int64), form[1])

    def _panels(self, weights: Any) -> Any:
        """Each panel of columns in turn, and in it what each step reads. Plain C reads a column at a time."""
        runs = weights.astype(self.dot.weights.numpy).reshape(len(weights), self.columns, self.patch.runs, -1)
        ends = (0, self.padded - self.columns, 0, self.patch.length // self.patch.runs - runs.shape[3])
        held = np.pad(runs, [(0, end) for end in ends]).reshape(len(weights), self.padded, -1)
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

    def _place(self, top: Expr, r: Dim) -> dict[Expr, Expr]:
        """The axes of a strip's row. A strip that is not full repeats its last."""
        shape = [index.extent(axis) for axis in self.product.rows]
        if self._in_lines:
            *outer, strip = index.unflatten(top // self.height, [*shape[:-1], shape[-1] // self.height])
            return dict(zip(self.product.rows, [*outer, strip * self.height + r]))
        row = scalar.apply("min", top + r, self.rows - 1) if self._fills_up else top + r
        return dict(zip(self.product.rows, index.unflatten(row, shape)))

    def statements(self, staging: Sequence[Statement] = ()) -> list[Statement]:
        if self._keeps_panels():
            body = self._each_panel(lambda *panel: self._each_strip(lambda *strip: self._tile(*strip, *panel)))
        else:
            body = self._each_strip(self._strip)
        groups = loop.nest(self.product.groups, [*staging, *body], self._kind)
        return ([] if self.patch.in_place else self.patch.prepare()) + groups

    def _keeps_panels(self) -> bool:
        """Whether a panel should meet all the rows in turn, since they are cheaper to fetch again than the weights."""
        weights, cache = self.constants[_WEIGHTS][0].nbytes, self.settings.machine.cache
        rows = at_share(self.rows, 1 / 4) * self.patch.length // self.patch.runs * self.dot.activations.bits // 8
        return self.patch.in_place and cache > 0 and weights > _NEAR and rows <= max(cache // 2, weights)

    def _each_strip(self, body: Callable[[Expr, int], list[Statement]]) -> list[Statement]:
        """`body` is given the first row and the number of rows."""
        whole, rest = to_dim(self.rows // self.height), to_dim(self.rows % self.height)
        strips, (count, height) = whole, (min(rest, 1), rest) if isinstance(rest, int) else (rest, 1)
        if self._fills_up:
            # Each strip streams all the weights, so two rows that are left over cost less in one that is not full.
            strips = (self.rows + self.height - 2) // self.height
            count = scalar.apply("min", scalar.apply("max", self.rows - strips * self.height, 0), 1)
        full = counted("row", strips, lambda n: body(n * self.height, self.height), self._kind)
        return full + counted("row", count, lambda n: body(strips * self.height + n, height), self._kind)

    def _each_panel(self, body: Callable[[Dim, int], list[Statement]]) -> list[Statement]:
        """`body` is given the first column and the number of columns."""
        whole, rest = divmod(self.columns, self.width)
        full = counted("panel", whole, lambda n: body(n * self.width, self.width), self._kind)
        return full + counted("panel", min(rest, 1), lambda _: body(whole * self.width, rest), self._kind)

    def _strip(self, top: Expr, height: int) -> list[Statement]:
        """All columns of some rows."""
        body: list[Statement] = []
        if not self.patch.in_place:
            body += counted("u", height, lambda r: self.patch.gather(r, self._place(top, r)), "serial")
        if self.patch.held:
            body += self.patch.hold([self._place(top, r) for r in range(height)])
        return body + self._each_panel(lambda left, width: self._tile(top, height, left, width))

    def _tile(self, top: Expr, height: int, left: Dim, width: int) -> list[Statement]:
        dot, lanes, length = self.dot, self.dot.lanes, self.patch.length
        count, sum_type = int(index.ceildiv(width, lanes)), I32.vector(lanes)
        taps, steps = self.patch.taps, length // self.patch.runs // dot.depth
        tap = index.flatten(taps, [index.extent(axis) for axis in taps])

        def each_sum(body: Callable[[Expr, Expr], Statement]) -> list[Statement]:
            return unrolled_over("u", height, lambda r: unrolled_over("v", count, lambda c: [body(r, c)]))

        def held(r: Expr, c: Expr) -> Expr:
            return scalar.load("sums", [r * count + c], sum_type)

        def start(r: Expr, c: Expr) -> Statement:
            first = scalar.load(_STARTS, [self.group * self.padded + left + c * lanes], I32)
            value = first if lanes == 1 else vector_load(first, lanes)
            return _store("sums", r * count + c, value if _STARTS in self.constants else scalar.zero(sum_type))

        def step(k: Expr, r: Expr, c: Expr) -> Statement:
            x = self.patch.element(r, k * dot.depth, self._place(top, r))
            panel, k = (self.group * self.padded + left) * length, tap * steps + k
            if dot.depth == 1:
                w = scalar.load(_WEIGHTS, [panel + c * length + k], dot.weights)
                return _store("sums", r * count + c, held(r, c) + scalar.cast(x, I32) * scalar.cast(w, I32))
            w = scalar.load(_WEIGHTS, [panel + (k * count + c) * lanes * dot.depth], dot.weights)
            operands = [held(r, c), vector_load(x, dot.depth), vector_load(w, lanes * dot.depth)]
            return _store("sums", r * count + c, scalar.vector_op("dot", operands, None, sum_type))

        def spill(r: Expr, c: Expr) -> Statement:
            args = (held(r, c), (r * count + c) * lanes, index.lift(lanes))
            return loop.StoreOp.of(scalar.vector_op("vwrite", args, "totals", sum_type))

        turn = 1 if self.settings.compact else steps if lanes > 1 and steps <= _FEW_STEPS else dot.unroll
        body = [_local("sums", sum_type, height * count), *each_sum(start)]
        run = unrolled("k", steps, turn, lambda k: each_sum(lambda r, c: step(k, r, c)))
        body += loop.nest(taps, run, "serial")
        if lanes > 1:
            body += [_local("totals", I32, height * count * lanes), *each_sum(spill)]
        return body + self._finish("totals" if lanes > 1 else "sums", count * lanes, top, height, left, width)

    def _finish(self, totals: str, pitch: int, top: Expr, height: int, left: Dim, width: int) -> list[Statement]:
        """The epilogue. It is unrolled where the sums are still in registers."""
        lanes, over = self.settings.machine.lanes, unrolled_over if self.dot.lanes == 1 else _looped_over

        def element(r: Expr, c: Expr) -> list[Statement]:
            values = self._place(top, r) | {self.product.column: left + c}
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


def _looped_over(name: str, count: int, body: Callable[[Expr], Sequence[Statement]]) -> list[Statement]:
    return counted(name, count, body, "serial")
