"""The `merge-loops` pass."""

from __future__ import annotations

from dataclasses import dataclass

from onnx_strata.dialects import loop
from onnx_strata.dialects.loop import ForOp, KernelOp, Statement
from onnx_strata.dialects.settings import Settings
from onnx_strata.passes.loop.rewriting import KernelPass, joined, rewrite_loops


@dataclass(frozen=True)
class MergeLoops(KernelPass):
    """Leaves no two nested loops that one counter could run through: `for h { for w { x[h * 7 + w] } }` is one loop."""

    name = "merge-loops"

    def rewrite(self, kernel: KernelOp, settings: Settings) -> None:
        rewrite_loops(kernel.statements(), _merge)


def _merge(outer: ForOp) -> list[Statement] | None:
    """for h < 3 { for w < 7 { x[h * 7 + w] } }  ->  for w < 21 { x[w] }"""
    merged = None
    while outer.kind in ("parallel", "reduce") and len(outer.statements()) == 1:
        inner = outer.statements()[0]
        if not isinstance(inner, ForOp) or inner.kind != outer.kind or outer.var in inner.var.vars:
            break
        if (values := joined(outer.var, inner.var, loop.expressions_in(inner.statements()))) is None:
            break
        merged = outer = ForOp.of(values[inner.var], loop.copied(inner.statements(), values), outer.kind)
    return None if merged is None else [merged]
