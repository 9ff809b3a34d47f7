"""How the verifier words what it finds."""

from __future__ import annotations

from collections.abc import Sequence

from onnx_strata.dialects import loop
from onnx_strata.dialects.core import label_of
from onnx_strata.dialects.diagnostics import CompileError
from onnx_strata.dialects.text import line_of

_MOST_NODES_NAMED = 4


def title(op: loop.Statement | loop.ProgramOp) -> str:
    """A step of the program, as the subject of a sentence."""
    if isinstance(op, loop.ProgramOp):
        return "the caller"
    return f"@{op.callee}" if isinstance(op, loop.CallOp) else op.name


def fault(
    message: str, steps: Sequence[loop.Statement | loop.ProgramOp], *, note: str = "", help: str = ""
) -> CompileError:
    """An error at the first of the steps, with the ONNX nodes of them all."""
    notes = [note] if note else []
    for op in dict.fromkeys(steps):
        labels = [node.label() for node in op.nodes]
        if len(labels) > _MOST_NODES_NAMED:
            labels[_MOST_NODES_NAMED:] = [f"and {len(labels) - _MOST_NODES_NAMED} more"]
        if labels:
            notes.append(f"{title(op)} computes {', '.join(labels)}")
    error = CompileError(message, note="\n".join(notes), help=help)
    error.node, error.line = label_of(steps[0]), line_of(steps[0])
    return error
