"""The `inline-functions` pass."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp

from onnx_strata.dialects.core import StrataOp, returned
from onnx_strata.dialects.onnx import FUNCTION_BODY, OnnxOp
from onnx_strata.passes.base import Pass, insert_before, replace_results


@dataclass(frozen=True)
class InlineFunctions(Pass):
    """Leaves no call of a local function: its nodes stand in its place."""

    name = "inline-functions"
    levels = ("onnx",)

    def run(self, module: ModuleOp) -> None:
        for call in list(module.walk()):
            if isinstance(call, OnnxOp) and FUNCTION_BODY in call.blocks:
                _inline(call)


def _inline(call: OnnxOp) -> None:
    """Moves the body's ops before the call. Those that give its results take their names."""
    body = call.blocks[FUNCTION_BODY]
    for argument, operand in zip(body.args, call.operands):
        argument.replace_all_uses_with(operand)
    values = [value for value, output in zip(returned(body), call.outputs) if output is not None]
    names = dict(zip(values, call.names))
    for op in list(body.ops)[:-1]:
        insert_before(call, body.detach_op(op))
        if isinstance(op, StrataOp):
            op.tag(names=[names.get(result, "") for result in op.results])
    replace_results(call, values)
