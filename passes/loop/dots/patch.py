"""Gathers the activations of a tile's rows into a patch, in the type and order that the dot product reads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from onnx_strata.dialects import index, loop, scalar
from onnx_strata.dialects.dtypes import I32
from onnx_strata.dialects.expr import Dim, Expr, substitute
from onnx_strata.dialects.loop import IfOp, Statement
from onnx_strata.dialects.schedule import Schedule
from onnx_strata.dialects.settings import Settings
from onnx_strata.dialects.targets import Matrix
from onnx_strata.passes.contraction import Product
from onnx_strata.passes.loop.building import counted, even_turn, partly_unrolled
from onnx_strata.passes.loop.dots.copies import block_move, in_vectors, is_run, value_at
from onnx_strata.passes.loop.rewriting import joined, lowest

PATCH, _HELD = "patch", "held"
_MOST_UNROLLED = 16
"""Vectors or block moves in a row that is copied without a loop."""


class Activations(NamedTuple):
    """A product's x as the dot product reads it: x = value + offset, and `padding` is the value for which x is 0."""

    value: Expr
    padding: Expr
    offset: Expr


def activations_for(product: Product, matrix: Matrix) -> Activations | None:
    """None if the dot product's type cannot hold them. It is tried without their zero point first."""
    if matrix.sums is not I32:
        value, nothing = scalar.cast(product.x, matrix.activations), scalar.zero(matrix.activations)
        is_exact = product.x.dtype is matrix.activations or product.x.args == (value,)
        return Activations(value, nothing, scalar.zero(matrix.sums)) if is_exact else None
    lowest_held, highest_held = matrix.activations.limits
    without_zero_point = scalar.split_offset(product.x, lambda e: e.vars.isdisjoint(product.depth))
    for core, offset in (without_zero_point, (product.x, scalar.zero(I32))):
        parts = [core] if product.guard is index.TRUE else [core, -offset]
        low, high = min(part.lo for part in parts), max(part.hi for part in parts)
        if high - low <= highest_held - lowest_held:
            shift = max(lowest_held - low, 0) + min(highest_held - high, 0)
            value, offset = scalar.cast(core + shift, matrix.activations), offset - shift
            return Activations(value, scalar.cast(-offset, matrix.activations), offset)
    return None


def lies_in_place(product: Product, matrix: Matrix, value: Expr) -> bool:
    """Whether the instruction can read the input as it is."""
    run = product.depth[-1]
    is_whole = index.extent(run) % matrix.depth == 0 and product.guard is index.TRUE
    return is_whole and reads_anywhere(matrix) and is_run(value, run)


def reads_anywhere(matrix: Matrix) -> bool:
    """Whether it takes any run of activations, and not only those of a patch."""
    return matrix.rows == 1 and not matrix.reach


class Patch:
    """Rows of `length` elements. Where the input holds just those, they are read in place and nothing is gathered.

    A row in place is a run of elements for each step of the axes `taps`.
    """

    def __init__(
        self, product: Product, matrix: Matrix, x: Activations, schedule: Schedule, settings: Settings
    ) -> None:
        self.product, self.matrix, self.settings = product, matrix, settings
        self.value, self.padding = x.value, x.padding
        self.height, self.held = schedule.tile[0], bool(schedule.hold)
        self.in_place = schedule.activations != "gathered"
        self.taps = product.depth[:-1] if self.in_place else []
        self.runs, self.used = int(index.points(self.taps)), int(index.points(product.depth))
        """`used` elements of a row hold activations. The others fill up the last step."""
        self.length = self.runs * int(index.ceildiv(self.used // self.runs, matrix.depth)) * matrix.depth
        is_out_of_reach = 0 < matrix.reach < self.height * self.length * matrix.activations.bits // 8
        self.interleaved = matrix.rows > 1 or is_out_of_reach
        """Whether a step's activations of all rows lie together."""

    def position(self, row: Dim, k: Dim) -> Expr:
        """Where element `k` of a row is in the patch."""
        depth, k = self.matrix.depth, index.lift(k)
        return (k // depth * self.height + row) * depth + k % depth if self.interleaved else row * self.length + k

    def element(self, row: Dim, k: Dim, place: dict[Expr, Expr]) -> Expr:
        """The load of an activation. `place` gives the axes of that row."""
        if self.held:
            return scalar.load(_HELD, [self.position(row, k)], self.matrix.activations)
        return self._stored(row, k, place)

    def _stored(self, row: Dim, k: Dim, place: dict[Expr, Expr]) -> Expr:
        if self.in_place:
            return substitute([self.value], place | {self.product.depth[-1]: index.lift(k)})[0]
        return scalar.load(PATCH, [self.position(row, k)], self.matrix.activations)

    def hold(self, places: Sequence[dict[Expr, Expr]]) -> list[Statement]:
        """Loads the rows once. The C compiler does that by itself only if the result is `restrict`."""
        body = [loop.local(_HELD, self.matrix.activations, [self.height * self.length])]
        for row, place in enumerate(places):
            body += block_move(_HELD, self.position(row, 0), self._stored(row, 0, place), self.length)
        return body

    def clear_ends(self) -> list[Statement]:
        """Those of the rows meet weights of zero."""

        def row(r: Expr) -> list[Statement]:
            return counted("k", self.length - self.used, lambda k: [self._store(r, self.used + k, nothing)])

        nothing = scalar.zero(self.matrix.activations)
        return counted("u", self.height, row) if self.length > self.used and not self.in_place else []

    def gather(self, row: Dim, place: dict[Expr, Expr]) -> list[Statement]:
        """A row that touches no padding takes a path without tests."""
        value, padding, guard = substitute([self.value, self.padding, self.product.guard], place)
        axes = self.product.depth
        if guard is index.TRUE:
            return self._loops(row, axes, value, padding, guard)
        tested = self._loops(row, axes, value, padding, guard)
        margins = [lowest(test.args[0], set(axes)) if test.op == "nonneg" else None for test in scalar.conjuncts(guard)]
        inside = scalar.all_of(margin is not None and margin >= 0 for margin in margins)
        if inside is index.FALSE or self.settings.compact:
            return tested
        return [IfOp.of(inside, self._loops(row, axes, value, padding, index.TRUE), tested)]

    def _loops(self, row: Dim, axes: Sequence[Expr], value: Expr, padding: Expr, guard: Expr) -> list[Statement]:
        """Copies one row. The innermost axes become one run as far as their elements are consecutive."""
        *outer, run = axes
        while outer and (values := joined(outer[-1], run, [value, guard])) is not None:
            value, guard = substitute([value, guard], values)
            run = values[run]
            outer.pop()
        start = index.step_number(outer) * index.extent(run)
        if run in guard.vars:
            body = self._run(row, start, run, scalar.masked(value, guard, padding))
        else:
            body = self._run(row, start, run, value)
            body = body if guard is index.TRUE else [IfOp.of(guard, body, self._run(row, start, run, padding))]
        short = self.used <= _MOST_UNROLLED * (16 if self._moves(value, run) else self.settings.machine.lanes)
        return loop.nest(outer, body, "serial", short and guard is index.TRUE and self._unrolls)

    @property
    def _unrolls(self) -> bool:
        return not self.settings.compact and not self.settings.machine.portable

    def _moves(self, value: Expr, run: Expr) -> bool:
        """Whether a block move can copy the run."""
        return self.settings.machine.lanes > 1 and not self.interleaved and is_run(value, run)

    def _store(self, row: Dim, k: Dim, value: Expr) -> Statement:
        return loop.store(PATCH, [self.position(row, k)], value)

    def _run(self, row: Dim, start: Expr, run: Expr, value: Expr) -> list[Statement]:
        """Stores `value` for each step of the innermost axis."""
        count, lanes = int(index.extent(run)), self.settings.machine.lanes

        def at(k: Expr) -> list[Statement]:
            return [self._store(row, start + k, value_at(value, run, k))]

        if self._moves(value, run):
            return block_move(PATCH, self.position(row, start), value_at(value, run, 0), count)
        depth = self.matrix.depth

        def one_step(n: Expr) -> list[Statement]:
            return block_move(PATCH, self.position(row, start + n * depth), value_at(value, run, n * depth), depth)

        if lanes > 1 and is_run(value, run) and count % depth == 0:  # interleaved, and `start` is a multiple of count
            return partly_unrolled(run.name, count // depth, even_turn(count // depth, 8), one_step)
        if lanes > 1 and count > 2:
            return in_vectors(run, lanes, at)
        return partly_unrolled(run.name, count, even_turn(count, 2 * self.matrix.depth) if self._unrolls else 1, at)
