"""The `simplify-shapes` pass."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from onnx_strata.dialects import index, scalar, tensor
from onnx_strata.dialects.core import ConstantOp, ShapeOp, graph_of
from onnx_strata.dialects.dtypes import INDEX
from onnx_strata.dialects.expr import Expr, walk
from onnx_strata.dialects.onnx import OnnxOp, is_op, opsets_of
from onnx_strata.dialects.settings import Settings
from onnx_strata.dialects.types import TensorType, dims_of
from onnx_strata.passes.base import Pass, erase_dead, replace
from onnx_strata.passes.fold_constants import dequantizes_weight
from onnx_strata.passes.formulas.known_values import SMALL
from onnx_strata.passes.isolated import trace_alone


def _is_arithmetic(expr: Expr) -> bool:
    return all(each.op in ("const", "symbol", "poly", "floordiv", "mod", "min", "max") for each in walk([expr]))


@dataclass(frozen=True)
class SimplifyShapes(Pass):
    """Leaves no chain of Shape, Gather, Concat and the like: each is one constant, or one `strata.shape`."""

    name = "simplify-shapes"
    levels = ("onnx",)

    def run(self, module: ModuleOp) -> None:
        settings, opsets = Settings.of(module), opsets_of(module)
        graph = graph_of(module)
        given = set(index.symbols(dims_of(graph.block.arg_types)))
        for op in list(graph.block.ops):  # lowering resolves those in subgraphs
            if (
                not isinstance(op, OnnxOp)
                or len(op.results) != 1
                or not isinstance(own := op.results[0].type, TensorType)
            ):
                continue
            known = all(isinstance(operand.owner, ConstantOp | ShapeOp) for operand in op.operands)
            if not own.is_static or own.capacity > SMALL or not (known or is_op(op, "Shape", "Size")):
                continue
            if dequantizes_weight(op) or not (traced := trace_alone(op, settings, opsets)):
                continue
            builder, (result,) = traced
            checks = [step.bound()[0] for step in builder.block.ops if isinstance(step, tensor.CheckOp)]
            if not all(builder.known.resolved(check) is index.TRUE for check in checks):
                continue
            elements = builder.known.elements(result.value)
            if all(element.op == "const" for element in elements):
                array = np.array([element.attr for element in elements], own.dtype.numpy)
                replace(op, ConstantOp(array.reshape([int(dim) for dim in own.shape])))
            elif own.dtype.is_integer:
                extents = [scalar.cast(element, INDEX) for element in elements]
                exact = all(scalar.cast(extent, own.dtype) is element for extent, element in zip(extents, elements))
                if exact and all(map(_is_arithmetic, extents)) and given.issuperset(index.symbols(extents)):
                    replace(op, ShapeOp(extents, own))
        erase_dead(module)
