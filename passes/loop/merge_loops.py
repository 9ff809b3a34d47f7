"""The `merge-loops` pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from onnx_strata.dialects import index, loop
from onnx_strata.dialects.dtypes import INDEX
from onnx_strata.dialects.expr import WRITES, Expr, walk
from onnx_strata.dialects.loop import ForOp, KernelOp, Statement
from onnx_strata.dialects.settings import Settings
from onnx_strata.passes.loop.rewriting import KernelPass, rewrite_loops


@dataclass(frozen=True)
class MergeLoops(KernelPass):
    """Leaves no two nested loops that one counter could run through: `for h { for w { x[h * 7 + w] } }` is one loop."""

    name = "merge-loops"

    def rewrite(self, kernel: KernelOp, settings: Settings) -> None:
        rewrite_loops(kernel.statements(), _merge)


def joined(outer: Expr, inner: Expr, exprs: Sequence[Expr]) -> dict[Expr, Expr] | None:
    """What to put for two counters so that the second runs through both, if every index in `exprs` allows it."""
    nodes = [expr for expr in walk(exprs) if expr.dtype is not INDEX or expr.op in ("var", *WRITES)]
    indices = [arg for expr in nodes for arg in expr.args if arg.dtype is INDEX]
    strides = [(index.stride(i, outer), index.stride(i, inner)) for i in indices]
    if any(a is None or b is None or index.lift(a) is not index.lift(b * index.extent(inner)) for a, b in strides):
        return None
    return {outer: index.ZERO, inner: index.var(inner.attr, index.extent(outer) * index.extent(inner))}


def _merge(outer: ForOp) -> list[Statement] | None:
    merged = None
    while outer.kind in ("parallel", "reduce") and len(outer.statements()) == 1:
        inner = outer.statements()[0]
        if not isinstance(inner, ForOp) or inner.kind != outer.kind or outer.var in inner.var.vars:
            break
        if (values := joined(outer.var, inner.var, loop.expressions_in(inner.statements()))) is None:
            break
        merged = outer = ForOp.of(values[inner.var], loop.copied(inner.statements(), values), outer.kind)
    return None if merged is None else [merged]
