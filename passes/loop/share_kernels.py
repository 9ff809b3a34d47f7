"""The `share-kernels` pass."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp

from onnx_strata.dialects import loop
from onnx_strata.passes.base import Pass, erase


@dataclass(frozen=True)
class ShareKernels(Pass):
    """Leaves no two equal kernels. Weights are arguments, so layers of the same shape share their code."""

    name = "share-kernels"
    levels = ("loop",)

    def run(self, module: ModuleOp) -> None:
        first: dict[Hashable, str] = {}
        renamed = {}
        for kernel in loop.kernels_of(module):
            renamed[kernel.symbol] = first.setdefault(kernel_key(kernel), kernel.symbol)
            if renamed[kernel.symbol] != kernel.symbol:
                erase(kernel)
        for call in loop.ops_in(loop.program_of(module).statements(), loop.CallOp):
            call.redirect(renamed[call.callee], call.buffers)


def kernel_key(kernel: loop.KernelOp) -> Hashable:
    """What equal kernels have in common."""
    return kernel.parameters, kernel.exact, str(kernel.schedules), _key(kernel.statements())


def _key(statements: Iterable[loop.Statement]) -> Hashable:
    return tuple((op.name, op.held, op.fields, *map(_key, op.branches())) for op in statements)
