"""What the passes on kernels share."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp

from onnx_strata.dialects import index, loop
from onnx_strata.dialects.expr import Dim, Expr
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


def rewrite_loops(statements: Iterable[Statement], rule: Callable[[ForOp], Sequence[Statement] | None]) -> None:
    """Offers each loop to `rule`, outermost first, and puts what it returns in the loop's place."""
    for op in statements:
        replacement = rule(op) if isinstance(op, ForOp) else None
        if replacement is not None:
            insert_before(op, *replacement)
            erase(op)
        for each in [op] if replacement is None else replacement:
            for region in range(len(each.regions)):
                rewrite_loops(each.statements(region), rule)


def perfect_nest(statements: Sequence[Statement], kind: loop.Kind) -> tuple[list[Expr], list[Statement]]:
    """The counters of the loops of one kind that hold nothing but each other, and the innermost body."""
    counters, body = [], list(statements)
    while len(body) == 1 and isinstance(op := body[0], ForOp) and op.kind == kind:
        counters.append(op.var)
        body = op.statements()
    return counters, body


def counted(name: str, extent: Dim, body: Callable[[Expr], Sequence[Statement]], kind: loop.Kind) -> list[Statement]:
    """A loop around `body(counter)`. One of a single trip stays, as the scope of its locals, with 0 for its counter."""
    if index.largest(extent) <= 0:
        return []
    counter = index.var(name, extent)
    return [ForOp.of(counter, body(index.ZERO if extent == 1 else counter), kind)]


def unrolled_over(name: str, count: int, body: Callable[[Expr], Sequence[Statement]]) -> list[Statement]:
    counter = index.var(name, count)
    return list(body(index.ZERO)) if count == 1 else [ForOp.of(counter, body(counter), "serial", unroll=True)]


def counters_of(statements: Iterable[Statement], *kinds: loop.Kind) -> set[Expr]:
    """The counters of the loops of these kinds, or of all loops."""
    return {op.var for op in loop.descend(statements) if isinstance(op, ForOp) and (not kinds or op.kind in kinds)}
