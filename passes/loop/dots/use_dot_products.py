"""The `use-dot-products` pass.

The rows go in strips of `height`, and the columns in panels of `width`. A tile is where a strip meets a panel. It
starts its sums, adds one dot product to each for every step of the depth, and runs the epilogue.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from onnx_strata.dialects import index, loop, scalar
from onnx_strata.dialects.dtypes import I32
from onnx_strata.dialects.expr import Dim, Expr, to_dim, walk
from onnx_strata.dialects.loop import Statement
from onnx_strata.dialects.settings import Settings
from onnx_strata.dialects.targets import Dot
from onnx_strata.dialects.types import TensorType
from onnx_strata.passes.base import Pass
from onnx_strata.passes.loop.building import counted, one_vector, partly_unrolled, unrolled
from onnx_strata.passes.loop.dots.copies import vector_load
from onnx_strata.passes.loop.dots.patch import PATCH, Activations, Patch, activations_for, lies_in_place
from onnx_strata.passes.loop.dots.staging import STAGED, staged
from onnx_strata.passes.loop.products import Product, Replacement, replace_products
from onnx_strata.passes.register_tiles import USUAL_SHARE, at_share, dot_tile, line_height

_WEIGHTS, _STARTS, _COLUMN_SUMS = "panels", "starts", "column_sums"
_FEW_STEPS = 4
"""A run of up to so many dot products of vectors is unrolled whole."""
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
    """Takes the first dot product whose types hold the operands, if the columns fill a quarter of its lanes."""
    weights = product.evaluate(product.weight, product.depth)
    for dot in settings.machine.dots:
        fits = dot.weights.limits[0] <= weights.min() and weights.max() <= dot.weights.limits[1]
        if fits and 2 * weights.shape[1] >= dot.lanes // 2 and (x := activations_for(product, dot)) is not None:
            return _with_dot(product, weights, dot, x, settings)
    return None


def _with_dot(product: Product, weights: Any, dot: Dot, x: Activations, settings: Settings) -> Replacement:
    in_place = lies_in_place(product, dot, x.value, settings.machine)
    copy = None if in_place or settings.ram_limit is not None else staged(product, dot, x, settings.machine)
    if copy is None:
        tiling = _Tiling(product, weights, dot, x, settings, in_place)
        patch = TensorType.of(dot.activations, [tiling.height, tiling.patch.length])
        return Replacement(tiling.statements(), tiling.constants, {PATCH: patch})
    weights = product.evaluate(copy.product.weight, copy.product.depth)
    tiling = _Tiling(copy.product, weights, dot, copy.x, settings, in_place=True)
    return Replacement(tiling.statements(copy.statements), tiling.constants, {STAGED: copy.type})


class _Span(NamedTuple):
    """A strip's rows or a panel's columns."""

    first: Expr
    size: int


class _Tiling:
    def __init__(
        self, product: Product, weights: Any, dot: Dot, x: Activations, settings: Settings, in_place: bool
    ) -> None:
        """`weights` is an array of groups by columns by the steps of the depth."""
        self.product, self.dot, self.settings = product, dot, settings
        self.rows, self.columns = index.points(product.rows), weights.shape[1]
        self.height, self.width = dot_tile(dot, self.rows, self.columns)
        self._in_lines = False
        """Whether each strip lies along the last axis of the rows, which puts its rows at fixed distances."""
        if in_place and settings.machine.cache and len(product.rows) > 1:
            line = index.extent(product.rows[-1])
            if isinstance(line, int) and (height := line_height(dot, line, self.height, self.width)):
                self.height, self._in_lines = height, True
        self._kind: loop.Kind = "serial" if settings.machine.board else "parallel"
        self._fills_up = isinstance(to_dim(self.rows % self.height), Expr) and dot.lanes > 1 and self.height > 2
        """Whether the last of a run-time number of rows go in a strip of full height."""
        self.padded = int(index.ceildiv(self.columns, dot.lanes)) * dot.lanes
        """The columns, filled up to whole vectors."""
        self.group = index.step_number(product.groups)
        self.patch = Patch(product, dot, x, self.height, settings, in_place)
        self.constants = {_WEIGHTS: self._panels(weights)}
        self.product = replace(product, epilogue=self._fold_constants(weights.sum(-1, np.int64), x.offset))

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
        """Works out what the sums start as, and gives the epilogue that is then left to do.

        sum((value + offset) * w) + bias = sum(value * w) + (offset * sum(w) + bias)
        """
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
        return loop.rewritten(product.epilogue, given={old: new})

    def _place(self, top: Expr, r: Dim) -> dict[Expr, Expr]:
        """The axes of a strip's row. A strip that is not full repeats its last."""
        if self._in_lines:
            shape = index.extents(self.product.rows)
            *outer, strip = index.unflatten(top // self.height, [*shape[:-1], shape[-1] // self.height])
            return dict(zip(self.product.rows, [*outer, strip * self.height + r]))
        row = scalar.minimum(top + r, self.rows - 1) if self._fills_up else top + r
        return index.at_step(row, self.product.rows)

    def statements(self, staging: Sequence[Statement] = ()) -> list[Statement]:
        """The kernel's body. `staging` is done first for each group."""
        if self._keeps_panels():
            body = self._each_panel(lambda panel: self._each_strip(lambda strip: self._tile(strip, panel)))
        else:
            body = self._each_strip(self._strip)
        groups = loop.nest(self.product.groups, [*staging, *body], self._kind)
        return ([] if self.patch.in_place else self.patch.prepare()) + groups

    def _keeps_panels(self) -> bool:
        """Whether a panel should meet all the rows in turn, since they are cheaper to fetch again than the weights."""
        weights, cache = self.constants[_WEIGHTS][0].nbytes, self.settings.machine.cache
        rows = at_share(self.rows, USUAL_SHARE) * self.patch.length // self.patch.runs * self.dot.activations.bits // 8
        return self.patch.in_place and cache > 0 and weights > _NEAR and rows <= max(cache // 2, weights)

    def _each_strip(self, body: Callable[[_Span], list[Statement]]) -> list[Statement]:
        """The strips of full height, and then what is left: as one strip, or row by row if its size is not known."""
        strips, rest = to_dim(self.rows // self.height), to_dim(self.rows % self.height)
        count, height = (min(rest, 1), rest) if isinstance(rest, int) else (rest, 1)
        if self._fills_up:
            # Each strip streams all the weights, so two rows that are left over cost less in one that is not full.
            strips = (self.rows + self.height - 2) // self.height
            count = scalar.clipped(self.rows - strips * self.height, 0, 1)
        full = counted("row", strips, lambda n: body(_Span(n * self.height, self.height)), self._kind)
        return full + counted("row", count, lambda n: body(_Span(strips * self.height + n, height)), self._kind)

    def _each_panel(self, body: Callable[[_Span], list[Statement]]) -> list[Statement]:
        whole, rest = divmod(self.columns, self.width)
        last = _Span(index.lift(whole * self.width), rest)
        full = counted("panel", whole, lambda n: body(_Span(n * self.width, self.width)), self._kind)
        return full + counted("panel", min(rest, 1), lambda _: body(last), self._kind)

    def _strip(self, strip: _Span) -> list[Statement]:
        """Gathers a strip's rows, and takes them through all panels."""
        body: list[Statement] = []
        if not self.patch.in_place:
            body += counted("u", strip.size, lambda r: self.patch.gather(r, self._place(strip.first, r)))
        if self.patch.held:
            body += self.patch.hold([self._place(strip.first, r) for r in range(strip.size)])
        return body + self._each_panel(lambda panel: self._tile(strip, panel))

    def _tile(self, strip: _Span, panel: _Span) -> list[Statement]:
        """Each row `r` has `count` registers of sums, which `c` counts."""
        dot, lanes, length = self.dot, self.dot.lanes, self.patch.length
        count, sum_type = int(index.ceildiv(panel.size, lanes)), I32.vector(lanes)
        steps, column = length // self.patch.runs // dot.depth, self.group * self.padded + panel.first

        def each_sum(body: Callable[[Expr, Expr], Statement]) -> list[Statement]:
            return unrolled("u", strip.size, lambda r: unrolled("v", count, lambda c: [body(r, c)]))

        def held(r: Expr, c: Expr) -> Expr:
            return scalar.load("sums", [r * count + c], sum_type)

        def start(r: Expr, c: Expr) -> Statement:
            first = scalar.load(_STARTS, [column + c * lanes], I32)
            value = first if lanes == 1 else vector_load(first, lanes)
            return loop.store("sums", [r * count + c], value if _STARTS in self.constants else scalar.zero(sum_type))

        def step(k: Expr, r: Expr, c: Expr) -> Statement:
            x = self.patch.element(r, k * dot.depth, self._place(strip.first, r))
            number = index.step_number(self.patch.taps) * steps + k
            if dot.depth == 1:
                w = scalar.load(_WEIGHTS, [(column + c) * length + number], dot.weights)
                total = held(r, c) + scalar.cast(x, I32) * scalar.cast(w, I32)
            else:
                w = scalar.load(_WEIGHTS, [column * length + (number * count + c) * lanes * dot.depth], dot.weights)
                operands = [held(r, c), vector_load(x, dot.depth), vector_load(w, lanes * dot.depth)]
                total = scalar.vector_op("dot", operands, None, sum_type)
            return loop.store("sums", [r * count + c], total)

        def spill(r: Expr, c: Expr) -> Statement:
            return loop.StoreOp.of(scalar.vwrite("totals", (r * count + c) * lanes, lanes, held(r, c)))

        per_turn = 1 if self.settings.compact else steps if lanes > 1 and steps <= _FEW_STEPS else dot.unroll
        run = partly_unrolled("k", steps, per_turn, lambda k: each_sum(partial(step, k)))
        body = [loop.local("sums", sum_type, [strip.size * count]), *each_sum(start)]
        body += loop.nest(self.patch.taps, run, "serial")
        if lanes > 1:
            body += [loop.local("totals", I32, [strip.size * count * lanes]), *each_sum(spill)]
        return body + self._finish("totals" if lanes > 1 else "sums", count * lanes, strip, panel)

    def _finish(self, totals: str, pitch: int, strip: _Span, panel: _Span) -> list[Statement]:
        """The epilogue, on a local with `pitch` sums to a row. It is unrolled where they are still in registers."""
        lanes, over = self.settings.machine.lanes, unrolled if self.dot.lanes == 1 else counted

        def element(r: Expr, c: Expr) -> list[Statement]:
            place = self._place(strip.first, r) | {self.product.column: panel.first + c}
            return self.product.finish(place, scalar.load(totals, [r * pitch + c], I32))

        def vector(n: Expr, r: Expr) -> list[Statement]:
            return element(r, n) if lanes == 1 else one_vector(n, panel.size, lanes, partial(element, r))

        def rows(n: Expr) -> list[Statement]:
            if self._fills_up and strip.size > 1:
                return counted("u", scalar.minimum(self.rows - strip.first, strip.size), partial(vector, n))
            return over("u", strip.size, partial(vector, n))

        return over("v", int(index.ceildiv(panel.size, lanes)), rows)
