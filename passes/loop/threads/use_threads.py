"""The `use-threads` pass."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from xdsl.dialects.builtin import ModuleOp

from onnx_strata.dialects import index, loop
from onnx_strata.dialects.core import PyAttr
from onnx_strata.dialects.diagnostics import CompileError
from onnx_strata.dialects.expr import ACCESSES, WRITES, Expr, rewrite
from onnx_strata.dialects.limits import require_within
from onnx_strata.dialects.loop import ForOp, KernelOp
from onnx_strata.dialects.scalar import rebuild
from onnx_strata.dialects.settings import Settings
from onnx_strata.dialects.types import TensorType
from onnx_strata.passes.base import Pass
from onnx_strata.passes.loop.threads.barriers import Barriers
from onnx_strata.passes.loop.threads.splitting import Splitter, cycles

_LINE = 64


@dataclass(frozen=True)
class UseThreads(Pass):
    """Shares the steps of parallel loops among the threads of `--threads`, and puts barriers between the kernels.

    A kernel stays with the first thread unless sharing it saves `cycles`. No sum is split, so the results are the same
    for any number of threads.
    """

    name = "use-threads"
    levels = ("loop",)

    cycles: int = 30_000

    def run(self, module: ModuleOp) -> None:
        require_within("threads", Settings.of(module).threads, "the team")
        thread, program = index.var("thread", Settings.of(module).threads), loop.program_of(module)
        if index.extent(thread) == 1 or loop.has_threads(module):
            return
        buffers = {op.buffer: op for op in loop.descend(program.statements()) if isinstance(op, loop.BufferOp)}
        if any(op.offset is not None for op in buffers.values()):
            raise CompileError("use-threads would break the buffers' places", help="run it before plan-buffers")
        shared = {kernel.symbol: kernel for kernel in loop.kernels_of(module) if self._share(kernel, thread)}
        if not shared:
            return
        for kernel in loop.kernels_of(module):
            if kernel.symbol not in shared:
                body = ForOp.of(index.var("thread", 1), loop.copied(kernel.statements()), "threads")
                loop.replace_body(kernel.body.block, [body])
        for call in loop.descend(program.statements()):
            if isinstance(call, loop.CallOp) and call.callee in shared:
                for parameter, name in zip(shared[call.callee].parameters, call.buffers):
                    if parameter.scratch:
                        buffers[name].properties["fields"] = PyAttr((name, parameter.type, None))
        Barriers(shared).place(program.statements())

    def _share(self, kernel: KernelOp, thread: Expr) -> bool:
        # Elements narrower than a byte are written by rewriting their neighbours.
        packed = any(p.written and p.type.dtype.is_packed for p in kernel.parameters)
        if packed or (alone := cycles(kernel.statements())) <= self.cycles:
            return False
        split = Splitter(kernel, thread).block(kernel.statements())
        if split is None or alone - split.cycles <= self.cycles:
            return False
        sizes = {p.name: -(-p.type.capacity // _LINE) * _LINE for p in kernel.parameters if p.scratch}
        body = [
            op.mapped(lambda exprs: rewrite(exprs, lambda e: _own_copy(e, thread, sizes))) for op in split.statements
        ]
        loop.replace_body(kernel.body.block, [ForOp.of(thread, body, "threads")])
        kernel.set_parameters(
            replace(p, type=TensorType.of(p.type.dtype, [index.extent(thread), sizes[p.name]])) if p.scratch else p
            for p in kernel.parameters
        )
        return True


def _own_copy(access: Expr, thread: Expr, sizes: Mapping[str, int]) -> Expr | None:
    if access.op not in ACCESSES or access.attr not in sizes:
        return None
    args = list(access.args)
    args[access.op in WRITES] += thread * sizes[access.attr]
    return rebuild(access, tuple(args))
