"""Runs one node's formula apart from the rest of its graph."""

from __future__ import annotations

from collections.abc import Mapping

from xdsl.ir import Block

from onnx_strata.dialects.core import ConstantOp, ShapeOp
from onnx_strata.dialects.diagnostics import CompileError
from onnx_strata.dialects.onnx import OnnxOp
from onnx_strata.dialects.settings import Settings
from onnx_strata.dialects.types import TensorType
from onnx_strata.passes.formulas.builder import Builder
from onnx_strata.passes.formulas.language import Tensor
from onnx_strata.passes.formulas.tracer import Tracer


def trace_alone(op: OnnxOp, settings: Settings, opsets: Mapping[str, int]) -> tuple[Builder, list[Tensor]] | None:
    """The builder and the results. Operands that are no constants become the block's arguments.

    None where the node is no plain function of tensors, or is not valid: lowering reports that, if it gets there.
    """
    if op.regions or not all(isinstance(each, TensorType) for each in (*op.operand_types, *op.result_types)):
        return None
    block = Block()
    tracer = Tracer(Builder(block, settings), opsets)
    for operand in dict.fromkeys(op.operands):
        if isinstance(operand.owner, ConstantOp | ShapeOp):
            tracer.trace(operand.owner)
        else:
            tracer.values[operand] = Tensor(block.insert_arg(operand.type, len(block.args)))
    try:
        tracer.trace(op)
    except CompileError:
        return None
    return tracer.builder, [tracer.values[result] for result in op.results]
