"""What the passes on kernels share to find their way through loops. `building` makes new ones."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp

from onnx_strata.dialects import index, loop
from onnx_strata.dialects.diagnostics import CompileError
from onnx_strata.dialects.dtypes import INDEX
from onnx_strata.dialects.expr import WRITES, Expr, substitute, walk
from onnx_strata.dialects.loop import ForOp, KernelOp, Statement
from onnx_strata.dialects.settings import Settings
from onnx_strata.passes.base import Pass, erase, insert_before


@dataclass(frozen=True)
class KernelPass(Pass):
    """A pass that rewrites each kernel by itself."""

    levels = ("loop",)

    @abstractmethod
    def rewrite(self, kernel: KernelOp, settings: Settings) -> None: ...

    def run(self, module: ModuleOp) -> None:
        settings = Settings.of(module)
        for kernel in loop.kernels_of(module):
            self.rewrite(kernel, settings)


def require_unplanned(program: loop.ProgramOp, name: str) -> None:
    """For a pass that moves calls or resizes buffers: those that share memory rely on both staying as they are."""
    if any(op.offset is not None for op in loop.ops_in(program.statements(), loop.BufferOp)):
        raise CompileError(f"{name} would break the buffers' places", help="run it before plan-buffers")


def rewrite_loops(statements: Iterable[Statement], rule: Callable[[ForOp], Sequence[Statement] | None]) -> None:
    """Offers each loop to `rule`, outermost first, and puts what it returns in the loop's place."""
    for op in statements:
        replacement = rule(op) if isinstance(op, ForOp) else None
        if replacement is not None:
            insert_before(op, *replacement)
            erase(op)
        for each in [op] if replacement is None else replacement:
            for branch in each.branches():
                rewrite_loops(branch, rule)


def perfect_nest(statements: Sequence[Statement], kind: loop.Kind) -> tuple[list[Expr], list[Statement]]:
    """The counters of the loops of one kind that hold nothing but each other, and the innermost body."""
    counters, body = [], list(statements)
    while len(body) == 1 and isinstance(op := body[0], ForOp) and op.kind == kind:
        counters.append(op.var)
        body = op.statements()
    return counters, body


def loops_of(statements: Iterable[Statement], *kinds: loop.Kind) -> list[ForOp]:
    """The loops of these kinds, or all loops, at any depth."""
    return [op for op in loop.ops_in(statements, ForOp) if not kinds or op.kind in kinds]


def counters_of(statements: Iterable[Statement], *kinds: loop.Kind) -> set[Expr]:
    return {op.var for op in loops_of(statements, *kinds)}


def lowest(value: Expr, counters: set[Expr]) -> Expr | None:
    """The least that an index is over all steps of the counters. None unless each moves it by a fixed stride."""
    ends = {}
    for counter in value.vars & counters:
        stride = index.stride(value, counter)
        if not isinstance(stride, int):
            return None
        ends[counter] = index.lift(0 if stride > 0 else int(counter.hi))
    return substitute([value], ends)[0]


def joined(outer: Expr, inner: Expr, exprs: Sequence[Expr]) -> dict[Expr, Expr] | None:
    """What to put for two counters so that the second runs through both.

    That takes every index in `exprs` to move as far in one step of `outer` as in all the steps of `inner`.
    """
    nodes = [expr for expr in walk(exprs) if expr.dtype is not INDEX or expr.op in ("var", *WRITES)]
    indices = [arg for expr in nodes for arg in expr.args if arg.dtype is INDEX]
    strides = [(index.stride(i, outer), index.stride(i, inner)) for i in indices]
    if any(a is None or b is None or index.lift(a) is not index.lift(b * index.extent(inner)) for a, b in strides):
        return None
    return {outer: index.ZERO, inner: index.var(inner.name, index.points([outer, inner]))}
