"""The `unroll-and-jam` pass."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from onnx_strata.dialects import index, loop, scalar
from onnx_strata.dialects.expr import Expr, find, rewrite, walk
from onnx_strata.dialects.loop import ForOp, IfOp, KernelOp, Statement
from onnx_strata.dialects.primitives import MATH
from onnx_strata.dialects.settings import Settings
from onnx_strata.dialects.statements import Hint
from onnx_strata.passes.loop.rewriting import KernelPass, loops_of, perfect_nest, rewrite_loops

MOST_TAPS = 7
MOST_UNROLLED_SUMS = 16
"""With more in a tile, an unrolled reduction keeps operands from step to step and runs out of registers."""


@dataclass(frozen=True)
class UnrollAndJam(KernelPass):
    """Moves `jam` loops inside the reductions that they hold, with an accumulator for each of their steps.

    A reduction of up to `taps` steps is unrolled too, if it is innermost or if that settles a test for padding.
    For an unknown processor nothing is unrolled, and the loops are marked as `rows`, `lanes` or `sums` instead.
    """

    name = "unroll-and-jam"

    taps: int = MOST_TAPS

    def rewrite(self, kernel: KernelOp, settings: Settings) -> None:
        def rule(op: ForOp) -> list[Statement] | None:
            counters, body = perfect_nest([op], "jam")
            if not counters:
                return None
            if settings.machine.portable:
                return _PortableJam(counters, body, kernel, settings.compact).block(body, index.TRUE)
            return _Jam(counters, body, 1 if settings.compact else self.taps).block(body, index.TRUE)

        rewrite_loops(kernel.statements(), rule)


class _Jam:
    """for u { a; for k { b }; c }  ->  for u { a }; for k { for u { b } }; for u { c }

    `counters` are those of the jammed loops. A run is a series of statements, such as `a`, that they go around.
    """

    def __init__(self, counters: list[Expr], body: Sequence[Statement], taps: int) -> None:
        self.counters, self.taps = counters, taps
        uses = Counter(name for run in self._runs(body) for name in loop.buffers_in(run))
        self.expanded = {op.buffer for op in loop.ops_in(body, loop.LocalOp) if uses[op.buffer] > 1}
        """The locals that live from one run to another. They become arrays, with an element for each step."""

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

    def block(self, statements: Sequence[Statement], guard: Expr) -> list[Statement]:
        """`guard` is what the branches around the statements ask of the jammed counters."""
        result: list[Statement] = []
        for shared, group in itertools.groupby(statements, self._is_shared):
            if shared:
                result += [new for op in group for new in self._shared(op, guard)]
            else:
                result += self._run(list(group), guard)
        return result

    def _shared(self, op: Statement, guard: Expr) -> list[Statement]:
        """A branch keeps the part of its condition that is the same for all steps. The rest joins the guard."""
        if isinstance(op, ForOp):
            return [ForOp.of(op.var, self.block(op.statements(), guard), "reduce", op.unroll or self._unrolls(op))]
        parts = scalar.conjuncts(op.expressions()[0])
        common = [part for part in parts if part.vars.isdisjoint(self.counters)]
        body = self.block(op.statements(), scalar.all_of([guard, *(part for part in parts if part not in common)]))
        return [IfOp.of(scalar.all_of(common), body)] if common else body

    def _unrolls(self, reduction: ForOp) -> bool:
        if not isinstance(reduction.extent, int) or not 1 < reduction.extent <= self.taps:
            return False
        body, known = reduction.statements(), {reduction.var, *self.counters}
        tests = [test for op in body if isinstance(op, IfOp) for test in scalar.conjuncts(op.condition)]
        if any(test.vars <= known and not test.vars.isdisjoint(self.counters) for test in tests):
            return True
        return not loops_of(body, "reduce") and index.most_points(self.counters) <= MOST_UNROLLED_SUMS

    def _run(self, run: list[Statement], guard: Expr) -> list[Statement]:
        def own_element(expr: Expr) -> Expr | None:
            if expr.op not in ("load", "write") or expr.buffer not in self.expanded:
                return None
            return scalar.moved(expr, expr.buffer, [*self.counters, *scalar.subscripts(expr)])

        declared = [op for op in run if isinstance(op, loop.LocalOp) and op.buffer in self.expanded]
        steps = index.extents(self.counters)
        arrays = [loop.local(op.buffer, op.type.dtype, [*steps, *op.type.shape]) for op in declared]
        body = loop.rewritten([op for op in run if op not in declared], own_element)
        return arrays + self._each_step(body, guard) if body else arrays

    def _each_step(self, body: list[Statement], guard: Expr) -> list[Statement]:
        """The jammed loops around a run, with the guard just inside the last one that it depends on."""
        depth = max((n + 1 for n, counter in enumerate(self.counters) if counter in guard.vars), default=0)
        body = self._nest(self.counters[depth:], body)
        return self._nest(self.counters[:depth], body if guard is index.TRUE else [IfOp.of(guard, body)])

    def _nest(self, counters: Sequence[Expr], body: list[Statement]) -> list[Statement]:
        return loop.nest(counters, body, "serial", unroll=self.taps > 0)


class _PortableJam(_Jam):
    """For an unknown processor, the jammed loops get hints and are shaped for the C compiler to vectorise."""

    def __init__(self, counters: list[Expr], body: Sequence[Statement], kernel: KernelOp, compact: bool) -> None:
        super().__init__(counters, body, taps=0)
        self.compact = compact
        self.reuses = {parameter.name: parameter.reuses for parameter in kernel.parameters}

    def _nest(self, counters: Sequence[Expr], body: list[Statement]) -> list[Statement]:
        for counter in reversed(counters):
            body = [ForOp.of(counter, body, hint=self._hint(body))]
        return body

    def _hint(self, body: Sequence[Statement]) -> Hint | None:
        """`sums` guards against wrong results, so even compact code has it."""
        if loops_of(body):
            return None if self.compact else "rows"
        writes = [op.write for op in loop.ops_in(body, loop.StoreOp) if op.write.dtype.is_integer]
        if any(load.buffer == write.buffer for write in writes for load in find([write], "load")):
            return "sums"
        return None if self.compact else "lanes"

    def _each_step(self, body: list[Statement], guard: Expr) -> list[Statement]:
        """A store of results goes through local arrays where a C compiler would otherwise make no vectors.

        If the result may go over an operand, all loads come first. A long formula is left as a loop, so it reads a copy
        of the sums: they stay in registers only if every loop over them is unrolled.
        """
        store, *others = body
        if self.compact or guard is not index.TRUE or others or not isinstance(store, loop.StoreOp):
            return super()._each_step(body, guard)
        write, copies = store.write, list[Statement]()
        if write.buffer not in self.reuses or write.dtype.is_packed:
            return super()._each_step(body, guard)

        def through_array(name: str, value: Expr, hinted: bool) -> Expr:
            array = f"{name}_tile"
            fill = [loop.store(array, self.counters, value)]
            copies.append(loop.local(array, value.dtype, index.extents(self.counters)))
            copies.extend(self._nest(self.counters, fill) if hinted else loop.nest(self.counters, fill, "serial"))
            return scalar.load(array, self.counters, value.dtype)

        value, loads = write.args[0], find(write.args[:1], "load")
        is_long = any(expr.op.removeprefix("plain_") in MATH for expr in walk([value]))
        if is_long:
            sums = [x for x in loads if x.buffer in self.expanded and list(scalar.subscripts(x)) == self.counters]
            (value,) = rewrite([value], given={x: through_array(f"sums{n}", x, True) for n, x in enumerate(sums)})
        if is_long or any(load.buffer in self.reuses[write.buffer] for load in loads):
            value = through_array(write.buffer, value, not is_long)
        return copies + self._nest(self.counters, [loop.store(write.buffer, scalar.subscripts(write), value)])
