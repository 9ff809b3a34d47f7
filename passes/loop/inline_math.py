"""The `inline-math` pass."""

from __future__ import annotations

from dataclasses import dataclass

from onnx_strata.dialects import loop, scalar
from onnx_strata.dialects.dtypes import F32
from onnx_strata.dialects.expr import Expr
from onnx_strata.dialects.loop import KernelOp
from onnx_strata.dialects.primitives import PLAIN_MATH
from onnx_strata.dialects.settings import Settings
from onnx_strata.passes.loop.rewriting import KernelPass, loops_of


@dataclass(frozen=True)
class InlineMath(KernelPass):
    """Leaves no call of expf, erff or tanhf in a tiled kernel, where it would keep the C compiler from using vectors.

    One element at a time, the C library is the faster. It does nothing under `--strict-float` or `--optimize=size`.
    """

    name = "inline-math"

    def rewrite(self, kernel: KernelOp, settings: Settings) -> None:
        is_tiled = any(op.kind == "jam" or op.hint for op in loops_of(kernel.statements()))
        if is_tiled and not settings.strict_float and not settings.compact:
            kernel.set_statements(loop.rewritten(kernel.statements(), _plain))


def _plain(expr: Expr) -> Expr | None:
    return scalar.apply(f"plain_{expr.op}", *expr.args) if expr.op in PLAIN_MATH and expr.dtype is F32 else None
