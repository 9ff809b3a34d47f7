"""Splits a reduction into one part for each lane, so that vectors can run along it."""

from __future__ import annotations

from collections.abc import Callable

from onnx_strata.dialects import index, loop, scalar
from onnx_strata.dialects.expr import Dim, Expr, substitute, to_dim
from onnx_strata.dialects.loop import ForOp, Statement
from onnx_strata.dialects.schedule import Schedule
from onnx_strata.passes.loop.building import counted
from onnx_strata.passes.loop.tiling.nests import Nest, Replacement
from onnx_strata.passes.loop.tiling.tiler import Tile, in_registers, tiled


def build_partial_sums(nest: Nest, schedule: Schedule) -> Replacement:
    """The tile's rows run along the nest's last axis, and its columns are the partial sums."""
    reduction, parts = _Reduction(nest), schedule.tile[1]
    body = reduction.in_an_array(parts) if nest.settings.machine.lanes == 1 else reduction.in_a_vector(parts)

    def micro_kernel(tile: Tile) -> list[Statement]:
        return in_registers(tile.rows.size, 1, 1, lambda row, _: loop.copied(body, tile.place(row)))

    return Replacement(tiled(nest.contraction, schedule, 1, micro_kernel))


class _Reduction:
    """A nest whose only accumulation is total = op(total, term), in the loop `innermost`."""

    def __init__(self, nest: Nest) -> None:
        self.body, self.innermost, self.total = nest.body, nest.reductions[-1], nest.total
        self.op, self.term, self.dtype = nest.writes[0].args[0].op, nest.contraction.terms[0], nest.total.dtype
        self.nothing = scalar.identity(self.op, self.dtype)

    def in_a_vector(self, lanes: int) -> list[Statement]:
        """for k { acc += x[k] }  ->  for l vector { part = 0; for k { part += x[16 k + l] }; acc += part }"""
        lane, (start, part) = index.var("l", lanes), loop.variable("part", self.nothing)
        whole, rest = self._chunks(lanes)

        def step(chunk: Dim, inside: Expr = index.TRUE) -> list[Statement]:
            value = scalar.masked(self._term_at(chunk * lanes + lane), inside, self.nothing)
            return [loop.store("part", (), scalar.apply(self.op, part, value))]

        steps = counted(self.innermost.var.name, whole, step, "reduce")
        steps += step(whole, lane < rest) if rest != 0 else []
        return self._with_steps(steps, lambda nest: [ForOp.of(lane, [*start, *nest, self._add(part)], "vector")])

    def in_an_array(self, lanes: int) -> list[Statement]:
        """for k { acc += x[k] }  ->  part = 0; for k { for l { part[l] += x[8 k + l] } }; acc += part[0] + ..."""
        whole, rest = self._chunks(lanes)

        def part(lane: Dim) -> Expr:
            return scalar.load("part", [lane], self.dtype)

        def each_lane(count: Dim, value: Callable[[Expr], Expr]) -> list[Statement]:
            lane = index.var("l", count)
            store = loop.store("part", [lane], value(lane))
            return [ForOp.of(lane, [store], hint="lanes" if isinstance(count, int) else None)] if count != 0 else []

        def step(chunk: Dim, count: Dim = lanes) -> list[Statement]:
            return each_lane(count, lambda n: scalar.apply(self.op, part(n), self._term_at(chunk * lanes + n)))

        def in_pairs(first: int, stride: int) -> Expr:
            if stride == lanes:
                return part(first)
            return scalar.apply(self.op, in_pairs(first, 2 * stride), in_pairs(first + stride, 2 * stride))

        start = [loop.local("part", self.dtype, [lanes]), *each_lane(lanes, lambda _: self.nothing)]
        steps = counted(self.innermost.var.name, whole, step, "reduce") + step(whole, rest)
        return self._with_steps(steps, lambda nest: [*start, *nest, self._add(in_pairs(0, 1))])

    def _chunks(self, lanes: int) -> tuple[Dim, Dim]:
        """How many times the innermost loop fills all lanes, and the steps that are left."""
        return to_dim(self.innermost.extent // lanes), to_dim(self.innermost.extent % lanes)

    def _term_at(self, step: Expr) -> Expr:
        return substitute([self.term], {self.innermost.var: step})[0]

    def _add(self, part: Expr) -> Statement:
        return loop.store(self.total.buffer, (), scalar.apply(self.op, self.total, part))

    def _with_steps(
        self, steps: list[Statement], wrap: Callable[[list[Statement]], list[Statement]]
    ) -> list[Statement]:
        """The body with `steps` in place of the innermost loop, and `wrap` around the whole nest of reductions."""

        def rebuilt(op: Statement) -> list[Statement]:
            if op is self.innermost:
                return steps
            return [op.with_branches([[new for old in op.statements() for new in rebuilt(old)]])]

        return [new for op in self.body for new in (wrap(rebuilt(op)) if op.is_ancestor(self.innermost) else [op])]
