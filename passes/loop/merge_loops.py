"""The `merge-loops` pass."""

from __future__ import annotations

from dataclasses import dataclass

from onnx_strata.dialects import index, loop
from onnx_strata.dialects.dtypes import INDEX
from onnx_strata.dialects.expr import Expr, walk
from onnx_strata.dialects.loop import ForOp, KernelOp, Statement
from onnx_strata.dialects.settings import Settings
from onnx_strata.passes.loop.rewriting import KernelPass, rewrite_loops


@dataclass(frozen=True)
class MergeLoops(KernelPass):
    """Leaves no two nested loops that one counter could run through: `for h { for w { x[h * 7 + w] } }` is one loop."""

    name = "merge-loops"

    def rewrite(self, kernel: KernelOp, settings: Settings) -> None:
        rewrite_loops(kernel.statements(), _merge)


def _indices(body: list[Statement]) -> list[Expr]:
    """Each whole index expression in the statements."""
    nodes = walk(loop.expressions_in(body))
    return [
        arg for expr in nodes if expr.dtype is not INDEX or expr.op == "var" for arg in expr.args if arg.dtype is INDEX
    ]


def _merge(outer: ForOp) -> list[Statement] | None:
    merged = None
    while outer.kind in ("parallel", "reduce") and len(outer.statements()) == 1:
        inner = outer.statements()[0]
        if not isinstance(inner, ForOp) or inner.kind != outer.kind or outer.var in inner.var.vars:
            break
        strides = [(index.stride(i, outer.var), index.stride(i, inner.var)) for i in _indices(inner.statements())]
        if any(a is None or b is None or index.lift(a) is not index.lift(b * inner.extent) for a, b in strides):
            break
        counter = index.var(inner.var.attr, outer.extent * inner.extent)
        body = loop.copied(inner.statements(), {outer.var: index.ZERO, inner.var: counter})
        merged = outer = ForOp.of(counter, body, outer.kind)
    return None if merged is None else [merged]
