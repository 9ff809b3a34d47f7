"""The `check-input-shapes` pass."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp

from onnx_strata.dialects import index, loop
from onnx_strata.dialects.core import MODEL, module_entry
from onnx_strata.dialects.expr import Expr
from onnx_strata.passes.base import Pass, erase


@dataclass(frozen=True)
class CheckInputShapes(Pass):
    """Starts a program whose caller passes shapes with a `loop.input_dim` for each axis of each input that it reads.

    The first axis that a symbol stands for sets it. Every other axis must be what its type says.
    """

    name = "check-input-shapes"
    levels = ("loop",)

    def run(self, module: ModuleOp) -> None:
        program = loop.program_of(module)
        for op in loop.ops_in(program.statements(), loop.InputDimOp):
            erase(op)
        if program.has_dims:
            unread = module_entry(module, MODEL).get("unread_inputs", [])
            loop.replace_body(program.body.block, [*_checks(program, unread), *program.statements()])


def _checks(program: loop.ProgramOp, unread: Collection[str]) -> Iterator[loop.InputDimOp]:
    """The formulas that read a sequence check its shapes."""
    known: set[Expr] = set()
    for port, (name, data) in zip(program.inputs, loop.port_data("input", program.inputs).items()):
        is_sequence = len(port.type.parts()) > 1
        if is_sequence or port.name in unread:
            continue
        for axis, extent in enumerate(map(index.lift, data.shape)):
            yield loop.InputDimOp.of(name, axis, extent, sets=extent.op == "symbol" and extent not in known)
            known.add(extent)
