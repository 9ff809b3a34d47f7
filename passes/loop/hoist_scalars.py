"""The `hoist-scalars` pass."""

from __future__ import annotations

from dataclasses import dataclass

from onnx_strata.dialects import loop, scalar
from onnx_strata.dialects.expr import Expr, find, rewrite, walk
from onnx_strata.dialects.loop import KernelOp
from onnx_strata.dialects.settings import Settings
from onnx_strata.dialects.types import TensorType
from onnx_strata.passes.loop.rewriting import KernelPass, counters_of


@dataclass(frozen=True)
class HoistScalars(KernelPass):
    """Works out once, at a kernel's start, each value for all lanes that is computed from single-element operands.

    Such is the scale of a dynamic quantisation. A C compiler leaves it in the loop if it has a branch or a division.
    """

    name = "hoist-scalars"

    def rewrite(self, kernel: KernelOp, settings: Settings) -> None:
        single = {p.name for p in kernel.parameters if not p.written and p.type.size == 1}

        def is_fixed(value: Expr) -> bool:
            loads = [expr for expr in walk([value]) if expr.op in ("load", "vload")]
            plain = all(load.attr in single and load.args[0] == 0 for load in loads)
            return plain and bool(loads) and value not in loads and all(v.op == "symbol" for v in value.vars)

        splats = find(loop.expressions_in(kernel.statements()), "splat")
        values = [splat.args[0] for splat in splats if is_fixed(splat.args[0])]
        if not values or counters_of(kernel.statements(), "threads"):
            return
        taken = {op.buffer for op in loop.descend(kernel.statements()) if isinstance(op, loop.LocalOp)}
        held = {value: scalar.load(f"fixed{len(taken) + n}", (), value.dtype) for n, value in enumerate(values)}
        start: list[loop.Statement] = []
        for value, local in held.items():
            start.append(loop.LocalOp.of(local.attr, TensorType.of(value.dtype, ())))
            start.append(loop.StoreOp.of(scalar.write(local.attr, (), value)))
        body = [op.mapped(lambda exprs: rewrite(exprs, given=held)) for op in kernel.statements()]
        loop.replace_body(kernel.body.block, start + body)
