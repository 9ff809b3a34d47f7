"""Gradient names the values that it relates. Passes rename, fold and erase values, so import copies what lies between.

In the IR, the attribute `y` is therefore a region, which computes y from one argument for each of `xs` and `zs`.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from onnx import NodeProto
from xdsl.ir import Block, Operation, SSAValue

from onnx_strata.dialects.core import ReturnOp, operands_within
from onnx_strata.dialects.diagnostics import CompileError
from onnx_strata.dialects.types import UNKNOWN

TRAINING_DOMAIN = "ai.onnx.preview.training"


def is_gradient(node: Any) -> bool:
    """Takes a NodeProto or an op."""
    return (node.domain, node.op_type) == (TRAINING_DOMAIN, "Gradient")


def named_values(node: NodeProto) -> list[str]:
    """The values that a node refers to through its attributes."""
    texts = [text for each in node.attribute for text in (each.s, *each.strings)] if is_gradient(node) else []
    return [text.decode(errors="replace") for text in texts if text]


def differentiated_function(xs: list[str], zs: list[str], y: str, scope: Mapping[str, SSAValue]) -> Block:
    """A copy of the ops between the variables and y. What does not depend on the variables is captured."""
    if missing := [name for name in (*xs, *zs, y) if scope.get(name) is None]:
        raise CompileError(f"it names '{missing[0]}', which is no graph input, initializer or node output")
    variables = [scope[name] for name in (*xs, *zs)]
    if len(set(variables)) < len(variables):
        raise CompileError("it names a value twice in xs and zs")
    block = Block(arg_types=[UNKNOWN] * len(variables))
    arguments: dict[SSAValue, SSAValue] = dict(zip(variables, block.args))
    copies, seen, stack = dict(arguments), set[Operation](), [(scope[y], False)]
    while stack:
        value, finished = stack.pop()
        if value in arguments or not isinstance(op := value.owner, Operation):
            continue
        operands = [operand for operand in operands_within(op) if not op.is_ancestor(operand.owner)]
        if finished and any(operand in copies for operand in operands):
            block.add_op(copy := op.clone(copies))
            copies |= arguments  # a variable stays one where its node is copied for another output
            for inner in copy.walk():
                inner.attributes.pop("names", None)
        elif op not in seen:
            seen.add(op)
            stack += [(value, True), *((operand, False) for operand in operands)]
    block.add_op(ReturnOp([copies.get(scope[y], scope[y])]))
    return block
