"""The `simplify-shapes` pass."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from onnx_strata.dialects import index, scalar, tensor
from onnx_strata.dialects.core import ConstantOp, ShapeOp, StrataOp, graph_of
from onnx_strata.dialects.dtypes import INDEX
from onnx_strata.dialects.expr import Expr, walk
from onnx_strata.dialects.onnx import OnnxOp, is_op, opsets_of
from onnx_strata.dialects.settings import Settings
from onnx_strata.dialects.types import TensorType, tensor_type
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
        settings, opsets, graph = Settings.of(module), opsets_of(module), graph_of(module)
        given = graph.input_symbols
        for op in list(graph.block.ops):  # lowering resolves those in subgraphs
            elements = _elements(op, settings, opsets) if isinstance(op, OnnxOp) else None
            if elements is not None and (simpler := _holding(elements, tensor_type(op.results[0]), given)) is not None:
                replace(op, simpler)
        erase_dead(module)


def _elements(op: OnnxOp, settings: Settings, opsets: Mapping[str, int]) -> Sequence[Expr] | None:
    """The elements of a node's one small result, if they follow from shapes and constants and the node cannot fail."""
    own = op.result_types[0] if len(op.results) == 1 else None
    if not isinstance(own, TensorType) or not own.is_static or own.capacity > SMALL:
        return None
    known = all(isinstance(operand.owner, ConstantOp | ShapeOp) for operand in op.operands)
    if not (known or is_op(op, "Shape", "Size")) or dequantizes_weight(op):
        return None
    if (traced := trace_alone(op, settings, opsets)) is None:
        return None
    builder, (result,) = traced
    checks = [step.bound()[0] for step in builder.block.ops if isinstance(step, tensor.CheckOp)]
    return (
        builder.known.elements(result.value) if all(builder.known.resolved(c) is index.TRUE for c in checks) else None
    )


def _holding(elements: Sequence[Expr], own: TensorType, given: set[Expr]) -> StrataOp | None:
    """A constant, or a `strata.shape` if the elements are plain arithmetic on the `given` symbols."""
    if all(element.op == "const" for element in elements):
        array = np.array([element.value for element in elements], own.dtype.numpy)
        return ConstantOp(array.reshape([int(dim) for dim in own.shape]))
    if not own.dtype.is_integer:
        return None
    extents = [scalar.cast(element, INDEX) for element in elements]
    exact = all(scalar.cast(extent, own.dtype) is element for extent, element in zip(extents, elements))
    plain = all(map(_is_arithmetic, extents)) and given.issuperset(index.symbols(extents))
    return ShapeOp(extents, own) if exact and plain else None
