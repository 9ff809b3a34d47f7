"""Turns the blocks of the `onnx` level into ONNX's nodes, graphs and functions."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, TensorProto, helper
from xdsl.ir import Block, Operation, SSAValue

from onnx_strata.dialects.core import ConstantOp, ShapeOp, label_of, name_of, returned
from onnx_strata.dialects.diagnostics import CompileError
from onnx_strata.dialects.expr import Expr
from onnx_strata.dialects.onnx import FUNCTION_BODY, OnnxOp, find_schema, schema_attributes
from onnx_strata.dialects.onnx_gradient import is_gradient
from onnx_strata.export.shape_nodes import OLDEST_OPSET, ShapeNodes
from onnx_strata.reading.declared_types import describe_inferred, type_proto


class Names:
    """Hands out each name once. It makes up none that is `wanted`, since that one's owner may come later."""

    def __init__(self, taken: Iterable[str] = (), wanted: Iterable[str] = ()) -> None:
        self._taken, self._wanted = set(taken), set(wanted)
        self._counts: Counter[str] = Counter()

    def claim(self, name: str, stem: str = "") -> str:
        """`name` if it is free, and else a numbered one. `stem` stands in for an empty name."""
        stem = name or stem
        if not name or name in self._taken:
            name = ""
            while not name or name in self._taken or name in self._wanted:
                self._counts[stem] += 1
                name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name


@dataclass
class ModelParts:
    """What all the graphs and functions of one model share. `description` is the module's `strata.model`."""

    opsets: Mapping[str, int]
    description: Mapping[str, Any]
    tensor: Callable[[Any], TensorProto]
    functions: dict[bytes, FunctionProto] = field(default_factory=dict)
    function_names: Names = field(default_factory=Names)

    def opset_imports(self) -> list[onnx.OperatorSetIdProto]:
        return [helper.make_opsetid(domain, version) for domain, version in self.opsets.items()]

    def declared(self, table: str, op: OnnxOp, attribute: str) -> Any:
        """What the file said about an attribute of the node that `op` came from, or None."""
        return self.description.get(table, {}).get(f"{op.nodes[0].index}/{attribute}") if op.nodes else None


@dataclass
class Namespace:
    """The names in the main graph or in one function, with their subgraphs."""

    names: Names
    values: dict[SSAValue, str] = field(default_factory=dict)
    node_names: Names = field(default_factory=Names)
    extents: dict[Expr, tuple[str, int]] = field(default_factory=dict)
    """The input and the axis that each symbol is the extent of."""

    def name(self, value: SSAValue) -> str:
        if value not in self.values:
            self.values[value] = self.names.claim(name_of(value), value.name_hint or "value")
        return self.values[value]


class GraphWriter:
    """Fills one graph or function."""

    def __init__(self, target: GraphProto | FunctionProto, parts: ModelParts, space: Namespace) -> None:
        self._target, self._parts, self._space = target, parts, space
        self._shapes = ShapeNodes(self._helper_node, self._helper_constant, space.extents)

    def write_ops(self, block: Block) -> None:
        for op in list(block.ops)[:-1]:
            try:
                self._write_op(op)
            except CompileError as error:
                error.node = error.node or label_of(op)
                raise

    def add_node(self, op_type: str, inputs: Sequence[str], outputs: Sequence[str], **attributes: Any) -> NodeProto:
        self._target.node.append(helper.make_node(op_type, inputs, outputs, **attributes))
        return self._target.node[-1]

    def _helper_node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        output = self._space.names.claim("", op_type.lower())
        self.add_node(op_type, inputs, [output], **attributes)
        return output

    def _helper_constant(self, array: Any) -> str:
        self._add_constant(array, name := self._space.names.claim("", "constant"))
        return name

    def _add_constant(self, array: Any, name: str) -> None:
        tensor = self._parts.tensor(array)
        if isinstance(self._target, FunctionProto):  # which has no initializers
            self.add_node("Constant", [], [name], value=tensor)
        else:
            tensor.name = name
            self._target.initializer.add().CopyFrom(tensor)

    def _write_op(self, op: Operation) -> None:
        if isinstance(op, ConstantOp):
            self._add_constant(op.array, self._space.name(op.result))
        elif isinstance(op, ShapeOp):
            if self._parts.opsets[""] < OLDEST_OPSET:
                raise CompileError(
                    f"a strata.shape cannot be written before opset {OLDEST_OPSET}", help="leave out simplify-shapes"
                )
            op_type, inputs, attributes = self._shapes.last_node(op)
            self.add_node(op_type, inputs, [self._space.name(op.result)], **attributes)
        elif isinstance(op, OnnxOp) and is_gradient(op) and "y" in op.blocks:
            self._write_gradient(op)
        elif isinstance(op, OnnxOp):
            self._write_node(op)
        else:
            raise CompileError(f"ONNX has no form for {op.name}")

    def _write_gradient(self, op: OnnxOp) -> None:
        """ONNX wants the differentiated nodes in the graph itself, after variables with names of their own."""
        block, count = op.blocks["y"], len(op.attr("xs"))
        variables = [self._space.name(argument) for argument in block.args]
        for variable, operand in zip(variables, op.operands):
            self.add_node("Identity", [self._space.name(operand)], [variable])
        self.write_ops(block)
        outputs = ["" if value is None else self._space.name(value) for value in op.outputs]
        named = {"xs": variables[:count], "zs": variables[count:] or None, "y": self._space.name(returned(block)[0])}
        self.add_node(op.op_type, variables, outputs, domain=op.domain, **named)

    def _write_node(self, op: OnnxOp) -> None:
        is_call = FUNCTION_BODY in op.blocks
        inputs, outputs = (op.operands, op.results) if is_call else (op.inputs, op.outputs)
        node = self.add_node(
            self._function(op) if is_call else op.op_type,
            ["" if value is None else self._space.name(value) for value in inputs],
            ["" if value is None else self._space.name(value) for value in outputs],
            domain=op.domain or None,
        )
        if op.nodes and op.nodes[0].name:
            node.name = self._space.node_names.claim(op.nodes[0].name)
        if not is_call:
            node.attribute.extend(self._attribute(op, name) for name in op.written)
            for name in op.blocks:
                self._write_subgraph(op, name, node.attribute.add(name=name, type=AttributeProto.GRAPH).g)

    def _attribute(self, op: OnnxOp, name: str) -> AttributeProto:
        schema = find_schema(op.domain, op.op_type, self._parts.opsets[op.domain])
        formal: Any = schema_attributes(schema).get(name) if schema else None
        kind = formal.type.name if formal else self._parts.declared("attribute_types", op, name)
        value = op.attr(name)
        if not kind and isinstance(value, list) and not value:
            kind = "INTS"
        try:
            if isinstance(value, list):
                value = [self._element(item, kind or "") for item in value]
            else:
                value = self._element(value, kind or "")
            return helper.make_attribute(name, value, attr_type=kind and AttributeProto.AttributeType.Value(kind))
        except (TypeError, ValueError) as error:
            raise CompileError(f"cannot write attribute '{name}': {error}") from error

    def _element(self, value: Any, kind: str) -> Any:
        if kind.startswith("SPARSE_TENSOR"):
            places = self._parts.tensor(np.arange(value.size, dtype=np.int64))
            return helper.make_sparse_tensor(self._parts.tensor(value.ravel()), places, value.shape)
        if kind.startswith("TYPE_PROTO"):
            return onnx.TypeProto.FromString(bytes.fromhex(value))
        if isinstance(value, np.ndarray):
            return self._parts.tensor(value)
        return float(value) if kind.startswith("FLOAT") else value

    def _write_subgraph(self, op: OnnxOp, attribute: str, graph: GraphProto) -> None:
        block, declared = op.blocks[attribute], self._parts.declared("subgraphs", op, attribute) or {}
        graph.name = attribute
        inputs = [self._space.name(argument) for argument in block.args]
        outputs = GraphWriter(graph, self._parts, self._space)._write_body(block, returned(block))
        for side, names, values in (("input", inputs, block.args), ("output", outputs, returned(block))):
            # The file's types hold for every run of the subgraph, and inferred ones may be those of a single run.
            types = declared.get(f"{side}s", [])
            if len(types) != len(values):
                types = [describe_inferred(value.type, self._space.extents) for value in values]
            for name, description in zip(names, types):
                getattr(graph, side).add(name=name, type=type_proto(description) if description else None)

    def _write_body(self, block: Block, results: Sequence[SSAValue]) -> list[str]:
        """Returns a name for each result. A constant, a captured value or a repeated one goes through Identity."""
        self.write_ops(block)
        outputs: list[str] = []
        for value in results:
            name = self._space.name(value)
            is_computed = isinstance(value.owner, OnnxOp | ShapeOp) and value.owner.parent is block
            is_carried = value.owner is block and isinstance(self._target, GraphProto)
            is_direct = (is_computed or is_carried) and name not in outputs
            outputs.append(name if is_direct else self._helper_node("Identity", name))
        return outputs

    def _function(self, call: OnnxOp) -> str:
        """The name of a function with this call's body. Calls share one where their bodies are equal."""
        block, space = call.blocks[FUNCTION_BODY], Namespace(Names())
        function = FunctionProto(name=call.op_type, domain=call.domain, opset_import=self._parts.opset_imports())
        function.input.extend(space.name(argument) for argument in block.args)
        results = [value for value, output in zip(returned(block), call.outputs) if output is not None]
        function.output.extend(GraphWriter(function, self._parts, space)._write_body(block, results))
        if (key := function.SerializeToString(deterministic=True)) not in self._parts.functions:
            function.name = self._parts.function_names.claim(call.op_type)
            self._parts.functions[key] = function
        return self._parts.functions[key].name
