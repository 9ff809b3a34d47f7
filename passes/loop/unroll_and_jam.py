"""The `unroll-and-jam` pass."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from onnx_strata.dialects import index, loop, scalar
from onnx_strata.dialects.expr import ACCESSES, Expr, find, rewrite, walk
from onnx_strata.dialects.loop import ForOp, IfOp, KernelOp, Statement
from onnx_strata.dialects.primitives import MATH
from onnx_strata.dialects.settings import Settings
from onnx_strata.dialects.statements import Hint
from onnx_strata.dialects.types import TensorType
from onnx_strata.passes.loop.rewriting import KernelPass, counters_of, perfect_nest, rewrite_loops


@dataclass(frozen=True)
class UnrollAndJam(KernelPass):
    """Moves `jam` loops inside the reductions that they hold, with an accumulator for each of their steps.

    A reduction of up to `taps` steps is unrolled too, if it is innermost or if that settles a test for padding.
    For an unknown processor nothing is unrolled, and the loops are marked as `rows`, `lanes` or `sums` instead.
    """

    name = "unroll-and-jam"

    taps: int = 7

    def rewrite(self, kernel: KernelOp, settings: Settings) -> None:
        taps = 0 if settings.machine.portable else 1 if settings.compact else self.taps
        hints = settings.machine.portable and not settings.compact
        reused = {parameter.name: parameter.reuses for parameter in kernel.parameters}

        def rule(op: ForOp) -> list[Statement] | None:
            counters, body = perfect_nest([op], "jam")
            if not counters:
                return None
            return _Jam(counters, body, taps, hints, reused).block(body, index.TRUE)

        rewrite_loops(kernel.statements(), rule)


class _Jam:
    def __init__(
        self,
        counters: list[Expr],
        body: Sequence[Statement],
        taps: int,
        hints: bool,
        reused: Mapping[str, Collection[str]],
    ) -> None:
        self.counters, self.taps, self.hints, self.reused = counters, taps, hints, reused
        self.unroll = taps > 0
        runs = [{e.attr for e in walk(loop.expressions_in(run)) if e.op in ACCESSES} for run in self._runs(body)]
        uses = Counter(name for names in runs for name in names)
        locals_ = [op.buffer for op in loop.descend(body) if isinstance(op, loop.LocalOp)]
        self.expanded = {name for name in locals_ if uses[name] > 1}
        """The locals that live from one run of plain statements to another. Each step gets its own."""

    def _is_shared(self, op: Statement) -> bool:
        """Whether all steps can go through this loop or branch together."""
        if isinstance(op, ForOp):
            return op.kind == "reduce" and op.var.vars.isdisjoint(self.counters)
        return isinstance(op, IfOp) and len(op.regions) == 1 and not op.condition.reads

    def _runs(self, statements: Sequence[Statement]) -> list[list[Statement]]:
        runs: list[list[Statement]] = []
        for shared, group in itertools.groupby(statements, self._is_shared):
            runs += [run for op in group for run in self._runs(op.statements())] if shared else [list(group)]
        return runs

    def _own_element(self, expr: Expr) -> Expr | None:
        if expr.op not in ("load", "write") or expr.attr not in self.expanded:
            return None
        indices = [*self.counters, *scalar.subscripts(expr)]
        if expr.op == "write":
            return scalar.write(expr.attr, indices, expr.args[0])
        return scalar.load(expr.attr, indices, expr.dtype, expr.args[-1])

    def block(self, statements: Sequence[Statement], guard: Expr) -> list[Statement]:
        """`guard` is what the branches around the statements ask of the jammed counters."""
        result: list[Statement] = []
        for shared, group in itertools.groupby(statements, self._is_shared):
            result += (
                [new for op in group for new in self._shared(op, guard)] if shared else self._run(list(group), guard)
            )
        return result

    def _shared(self, op: Statement, guard: Expr) -> list[Statement]:
        if isinstance(op, ForOp):
            return [ForOp.of(op.var, self.block(op.statements(), guard), "reduce", self._unrolls(op))]
        parts = scalar.conjuncts(op.expressions()[0])
        common = [part for part in parts if part.vars.isdisjoint(self.counters)]
        body = self.block(op.statements(), scalar.all_of([guard, *(part for part in parts if part not in common)]))
        return [IfOp.of(scalar.all_of(common), body)] if common else body

    def _unrolls(self, op: ForOp) -> bool:
        if not isinstance(op.extent, int) or not 1 < op.extent <= self.taps:
            return False
        tests = [c for inner in op.statements() if isinstance(inner, IfOp) for c in scalar.conjuncts(inner.condition)]
        own = {op.var, *self.counters}
        crowded = (
            index.size(map(index.extent, self.counters)) > 16
        )  # it would keep operands from step to step, and spill
        return not (counters_of(op.statements(), "reduce") or crowded) or any(
            test.vars <= own and not test.vars.isdisjoint(self.counters) for test in tests
        )

    def _run(self, run: list[Statement], guard: Expr) -> list[Statement]:
        hoisted = [op for op in run if isinstance(op, loop.LocalOp) and op.buffer in self.expanded]
        extents = [index.extent(counter) for counter in self.counters]
        result: list[Statement] = [
            loop.LocalOp.of(op.buffer, TensorType.of(op.type.dtype, [*extents, *op.type.shape])) for op in hoisted
        ]
        body = [op.mapped(lambda exprs: rewrite(exprs, self._own_element)) for op in run if op not in hoisted]
        if not body:
            return result
        if self.hints and guard is index.TRUE and len(body) == 1 and isinstance(body[0], loop.StoreOp):
            return result + self._staged(body[0].write)
        depth = max((n + 1 for n, counter in enumerate(self.counters) if counter in guard.vars), default=0)
        body = self._nest(self.counters[depth:], body)
        body = body if guard is index.TRUE else [IfOp.of(guard, body)]
        return result + self._nest(self.counters[:depth], body)

    def _staged(self, write: Expr) -> list[Statement]:
        """A store for each step, through local arrays where a C compiler would otherwise make no vectors.

        If the result may go over an operand, all loads come first. A long formula is left as a loop, so it reads a copy
        of the sums: they stay in registers only if every loop over them is unrolled.
        """
        result: list[Statement] = []

        def stage(name: str, value: Expr, hinted: bool) -> Expr:
            local = loop.LocalOp.of(f"{name}_tile", TensorType.of(value.dtype, map(index.extent, self.counters)))
            body: list[Statement] = [loop.StoreOp.of(scalar.write(local.buffer, self.counters, value))]
            result.extend(
                [local, *(self._nest(self.counters, body) if hinted else loop.nest(self.counters, body, "serial"))]
            )
            return scalar.load(local.buffer, self.counters, value.dtype)

        if write.attr in self.reused and not write.dtype.is_packed:
            value, loads = write.args[0], find(write.args[:1], "load")
            long = any(expr.op.removeprefix("plain_") in MATH for expr in walk([value]))
            if long:
                sums = [
                    load
                    for load in loads
                    if load.attr in self.expanded and list(scalar.subscripts(load)) == self.counters
                ]
                (value,) = rewrite([value], given={load: stage(f"sums{n}", load, True) for n, load in enumerate(sums)})
            if long or any(load.attr in self.reused[write.attr] for load in loads):
                write = scalar.write(write.attr, scalar.subscripts(write), stage(write.attr, value, not long))
        return result + self._nest(self.counters, [loop.StoreOp.of(write)])

    def _nest(self, counters: Sequence[Expr], body: list[Statement]) -> list[Statement]:
        for counter in reversed(counters):
            body = [ForOp.of(counter, body, "serial", self.unroll, self._hint(body))]
        return body

    def _hint(self, body: Sequence[Statement]) -> Hint | None:
        """`sums` guards against wrong results, so even compact code has it."""
        if counters_of(body):
            return "rows" if self.hints else None
        writes = [op.write for op in loop.descend(body) if isinstance(op, loop.StoreOp) and op.write.dtype.is_integer]
        if not self.unroll and any(load.attr == write.attr for write in writes for load in find([write], "load")):
            return "sums"
        return "lanes" if self.hints else None
