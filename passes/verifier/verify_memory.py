"""The `verify-memory` pass."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp

from onnx_strata.dialects import loop
from onnx_strata.dialects.diagnostics import CompileError
from onnx_strata.dialects.settings import Settings
from onnx_strata.passes.base import Pass
from onnx_strata.passes.loop.plan_buffers import is_planned
from onnx_strata.passes.verifier.arena import Arena
from onnx_strata.passes.verifier.barriers import verify_barriers
from onnx_strata.passes.verifier.steps import verify_steps


@dataclass(frozen=True)
class VerifyMemory(Pass):
    """Refuses a planned program with overlapping live buffers, a misaligned offset, a wrong `restrict` or a race.

    It changes nothing, and always runs before C is printed.
    """

    name = "verify-memory"
    levels = ("loop",)

    def run(self, module: ModuleOp) -> None:
        if not is_planned(module):
            raise CompileError("verify-memory needs every buffer's offset", help="run plan-buffers first")
        Arena(module).verify()
        if not loop.has_threads(module):
            return
        settings, kernels = Settings.of(module), loop.kernels_by_name(module)
        calls = loop.ops_in(loop.program_of(module).statements(), loop.CallOp)
        for callee, call in {call.callee: call for call in reversed(calls)}.items():
            verify_steps(kernels[callee], call, settings)
        verify_barriers(module)
