"""The function body that ONNX's schema gives for an operator without a formula."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from xdsl.ir import Block

from onnx_strata.dialects.attributes import from_attribute
from onnx_strata.dialects.diagnostics import CompileError
from onnx_strata.dialects.onnx import OnnxOp, find_schema, schema_attributes
from onnx_strata.dialects.onnx_protos import NodeReader
from onnx_strata.dialects.types import TensorType, ValueType


def schema_body(op: OnnxOp, types: Sequence[ValueType | None], opset: int, opsets: Mapping[str, int]) -> Block:
    """`onnx` ops from the node's inputs, which have these types, to its outputs. Those left out have no place."""
    if op.blocks:
        raise CompileError("an operator with a subgraph needs a formula of its own")
    schema = find_schema(op.domain, op.op_type, opset)
    node = _node_proto(op, schema)
    function = onnx.FunctionProto.FromString(_serialized_body(schema, node, types, opset))
    if not function.node:
        raise CompileError("the operator's definition does not cover these operands and attributes")
    for position in reversed(range(len(function.output))):
        if position >= len(op.outputs) or op.outputs[position] is None:
            del function.output[position]
    block = NodeReader(opsets).read_function(function, [own is not None for own in types], node.attribute, "")
    for inner in block.walk():
        inner.attributes.pop("nodes", None)  # its ops belong to the node that is being expanded
    return block


def _node_proto(op: OnnxOp, schema: Any) -> onnx.NodeProto:
    """The node with all its attributes, the defaults too."""
    inputs = ["" if value is None else f"x{n}" for n, value in enumerate(op.inputs)]
    outputs = ["" if value is None else f"y{n}" for n, value in enumerate(op.outputs)]
    node = helper.make_node(op.op_type, inputs, outputs)
    formal: Any
    for name, formal in schema_attributes(schema).items():
        if name in op.written:
            value = from_attribute(op.written[name])
            value = onnx.numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
            node.attribute.append(helper.make_attribute(name, value, attr_type=int(formal.type)))
        elif formal.default_value.type:
            node.attribute.append(formal.default_value)
    return node


def _serialized_body(schema: Any, node: onnx.NodeProto, types: Sequence[ValueType | None], opset: int) -> bytes:
    def nearest(versions: Sequence[int]) -> int:
        return max((version for version in versions if version <= opset), default=min(versions))

    if not schema.has_context_dependent_function:
        return schema.get_function_with_opset_version(nearest(schema.function_opset_versions))
    version = nearest(schema.context_dependent_function_opset_versions)
    protos = [_type_proto(own).SerializeToString() for own in types]
    return schema.get_context_dependent_function_with_opset_version(version, node.SerializeToString(), protos)


def _type_proto(own: ValueType | None) -> onnx.TypeProto:
    if not isinstance(own, TensorType):
        return onnx.TypeProto()
    return helper.make_tensor_type_proto(own.dtype.onnx, [n if isinstance(n, int) else str(n) for n in own.shape])
