"""The `inline-math` pass."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp

from onnx_strata.dialects import loop, scalar
from onnx_strata.dialects.dtypes import F32
from onnx_strata.dialects.expr import Expr, walk
from onnx_strata.dialects.loop import KernelOp
from onnx_strata.dialects.primitives import PLAIN_MATH
from onnx_strata.dialects.settings import Settings
from onnx_strata.passes.base import Pass
from onnx_strata.passes.loop.rewriting import loops_of


@dataclass(frozen=True)
class InlineMath(Pass):
    """Leaves no call of expf, erff or tanhf in a tiled kernel, where it would keep the C compiler from using vectors.

    The other kernels then get the same form of that function, so that it has one result for one operand. Otherwise they
    keep the C library's, which is the faster for single elements. It does nothing under `--strict-float` or
    `--optimize=size`.
    """

    name = "inline-math"
    levels = ("loop",)

    def run(self, module: ModuleOp) -> None:
        settings, kernels = Settings.of(module), loop.kernels_of(module)
        if settings.strict_float or settings.compact:
            return
        calls = {kernel: _functions(kernel) for kernel in kernels}
        inlined = {name for kernel in filter(_is_tiled, kernels) for name in calls[kernel]}

        def plain(expr: Expr) -> Expr | None:
            return scalar.apply(PLAIN_MATH[expr.op], *expr.args) if expr.op in inlined and expr.dtype is F32 else None

        for kernel in kernels:
            if calls[kernel] & inlined:
                kernel.set_statements(loop.rewritten(kernel.statements(), plain))


def _is_tiled(kernel: KernelOp) -> bool:
    return any(op.kind == "jam" or op.hint for op in loops_of(kernel.statements()))


def _functions(kernel: KernelOp) -> set[str]:
    exprs = walk(loop.expressions_in(kernel.statements()))
    return {expr.op for expr in exprs if expr.op in PLAIN_MATH and expr.dtype is F32}
