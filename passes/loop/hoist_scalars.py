"""The `hoist-scalars` pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from onnx_strata.dialects import loop, scalar
from onnx_strata.dialects.expr import Expr, accesses, find
from onnx_strata.dialects.loop import KernelOp, Statement
from onnx_strata.dialects.settings import Settings
from onnx_strata.passes.loop.rewriting import KernelPass, loops_of


@dataclass(frozen=True)
class HoistScalars(KernelPass):
    """Works out once, at a kernel's start, each value for all lanes that is computed from single-element operands.

    Such is the scale of a dynamic quantisation. A C compiler leaves it in the loop if it has a branch or a division.
    """

    name = "hoist-scalars"

    def rewrite(self, kernel: KernelOp, settings: Settings) -> None:
        single = {p.name for p in kernel.parameters if not p.written and p.type.size == 1}

        def is_fixed(value: Expr) -> bool:
            loads = accesses([value])
            if not loads or value in loads or any(v.op == "var" for v in value.vars):
                return False
            return all(load.buffer in single and scalar.address(load) == 0 for load in loads)

        body = kernel.statements()
        values = [splat.args[0] for splat in find(loop.expressions_in(body), "splat") if is_fixed(splat.args[0])]
        if not values or loops_of(body, "threads"):
            return
        starts, held = dict[Expr, Sequence[Statement]](), {}
        first_free = len({op.buffer for op in loop.ops_in(body, loop.LocalOp)})
        for n, value in enumerate(values, first_free):
            starts[value], held[value] = loop.variable(f"fixed{n}", value)
        body = loop.rewritten(body, given=held)
        used = loop.buffers_in(body)  # a value may occur only within another
        kernel.set_statements([op for value in values if held[value].buffer in used for op in starts[value]] + body)
