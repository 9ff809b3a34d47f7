"""The `infer-types` pass."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

from onnx_strata.dialects.core import declared_shapes, graph_of, operands_within
from onnx_strata.dialects.diagnostics import CompileError
from onnx_strata.dialects.onnx import OnnxOp, opsets_of
from onnx_strata.dialects.settings import Settings
from onnx_strata.dialects.types import UNKNOWN, ValueType
from onnx_strata.passes.base import Pass
from onnx_strata.passes.formulas.builder import Builder
from onnx_strata.passes.formulas.tracer import Tracer, is_supported
from onnx_strata.passes.formulas.values import argument


def infer_types(module: ModuleOp, failed: Callable[[CompileError], None] | None = None) -> None:
    """Sets each value's type from the formulas. A node without one, or one given to `failed`, keeps its types."""
    graph, scratch = graph_of(module), Block()
    tracer = Tracer(Builder(scratch, Settings.of(module)), opsets_of(module), annotate=True)
    tracer.builder.declared = declared_shapes(module)
    for value, name in zip(graph.block.args, graph.input_names):
        if isinstance(value.type, ValueType) and value.type != UNKNOWN:
            tracer.values[value] = argument(tracer.builder, value.type, name)
    for op in list(graph.block.ops)[:-1]:
        inside = [each for each in op.walk() if isinstance(each, OnnxOp)]
        operands = [v for v in operands_within(op) if graph.block in (v.owner, v.owner.parent)]
        supported = all(is_supported(each, each.opset(tracer.opsets)) for each in inside)
        try:
            if supported and all(value in tracer.values for value in operands):
                tracer.trace(op)
                continue
        except CompileError as error:
            if failed is None:
                raise
            failed(error)
        for result in op.results:
            if isinstance(result.type, ValueType) and result.type != UNKNOWN:
                tracer.values[result] = argument(tracer.builder, result.type)


@dataclass(frozen=True)
class InferTypes(Pass):
    """Gives every value the type that its operator's formula yields. Import has run it already."""

    name = "infer-types"
    levels = ("onnx",)

    def run(self, module: ModuleOp) -> None:
        infer_types(module)
