"""Turns ONNX's nodes, graphs and functions into ops of the `onnx` dialect."""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, helper
from xdsl.ir import Block, SSAValue

from onnx_strata.dialects import dtypes
from onnx_strata.dialects.core import ConstantOp, Node, ReturnOp, hint
from onnx_strata.dialects.diagnostics import CompileError
from onnx_strata.dialects.limits import LimitError, limit, require_within
from onnx_strata.dialects.onnx import FUNCTION_BODY, find_schema, onnx_op, schema_attributes
from onnx_strata.dialects.onnx_gradient import differentiated_function, is_gradient, named_values
from onnx_strata.dialects.tensor_protos import array_of, dense_size
from onnx_strata.dialects.types import UNKNOWN, TensorType, ValueType

Scope = ChainMap[str, SSAValue]

_TYPES_LOST = (
    AttributeProto.TYPE_PROTO,
    AttributeProto.TYPE_PROTOS,
    AttributeProto.SPARSE_TENSOR,
    AttributeProto.SPARSE_TENSORS,
)
"""Attribute types whose Python values look like those of strings and dense tensors."""
_AS_GOOD = {AttributeProto.FLOAT: AttributeProto.INT, AttributeProto.FLOATS: AttributeProto.INTS}
"""ONNX's text syntax takes `alpha = 2` for an integer."""


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def imported_opsets(owner: onnx.ModelProto | FunctionProto) -> dict[str, int]:
    if odd := [entry for entry in owner.opset_import if not 0 <= entry.version < 1 << 31]:
        raise CompileError(f"its opset for domain '{odd[0].domain}' is {odd[0].version}, which is no version")
    return {domain_of(entry.domain): entry.version for entry in owner.opset_import}


def graph_inputs(graph: GraphProto) -> list[onnx.ValueInfoProto]:
    """The inputs that have no initializer."""
    stored = stored_tensors(graph)
    return [value for value in graph.input if value.name not in stored]


def stored_tensors(graph: GraphProto) -> dict[str, onnx.TensorProto | onnx.SparseTensorProto]:
    """A graph's initializers by name. One that is also listed as an input is a constant all the same."""
    return {**{each.name: each for each in graph.initializer}, **{s.values.name: s for s in graph.sparse_initializer}}


def attribute_value(attribute: AttributeProto) -> Any:
    """A Python value. A type becomes its serialised TypeProto, in hexadecimal."""

    def plain(value: Any) -> Any:
        if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
            return array_of(value)
        if isinstance(value, onnx.TypeProto):
            return value.SerializeToString().hex()
        return value.decode() if isinstance(value, bytes) else value

    try:
        value = helper.get_attribute_value(attribute)
        if value is None or attribute.type == AttributeProto.GRAPHS:
            raise ValueError("its type is not supported")
        return [plain(item) for item in value] if isinstance(value, list) else plain(value)
    except ValueError as error:
        raise CompileError(f"cannot read attribute '{attribute.name}': {error}") from error


def with_subgraphs(bodies: Iterable[GraphProto | FunctionProto]) -> list[Any]:
    """These, and then all the subgraphs inside them, each after the one that holds it."""
    found = list(bodies)
    for body in found:
        found += [each.g for node in body.node for each in node.attribute if each.HasField("g")]
    return found


def values_read(node: NodeProto) -> Iterable[str]:
    """Its inputs, and the outer values that its subgraphs use."""
    yield from node.input
    yield from named_values(node)
    for attribute in node.attribute:
        if attribute.type == AttributeProto.GRAPH:
            graph = attribute.g
            own = {*stored_tensors(graph), *(value.name for value in graph.input)}
            own.update(name for each in graph.node for name in each.output)
            inner = [*(name for each in graph.node for name in values_read(each)), *(v.name for v in graph.output)]
            yield from (name for name in inner if name not in own)


def in_order(nodes: Sequence[NodeProto]) -> Iterable[int]:
    """The nodes' positions, each after those that it reads from."""
    producer = {name: i for i, node in enumerate(nodes) for name in node.output if name}
    edges = [(producer[name], i) for i, node in enumerate(nodes) for name in values_read(node) if name in producer]
    if all(source < reader for source, reader in edges):
        return range(len(nodes))
    import networkx  # a fifth of a second, which sorted graphs need not pay

    graph = networkx.DiGraph(edges)
    graph.add_nodes_from(range(len(nodes)))
    if not networkx.is_directed_acyclic_graph(graph):
        cycle = [Node(str(i), nodes[i].op_type, nodes[i].name).label() for i, _ in networkx.find_cycle(graph)]
        raise CompileError(f"the graph has a cycle through {', '.join(cycle[:6])}")
    return list(networkx.lexicographical_topological_sort(graph))


def _single(value: onnx.ValueInfoProto) -> ValueType:
    """Only a Loop's body tells whether its counter and its condition are scalars or have the shape [1]."""
    declared = value.type.tensor_type
    if declared.elem_type and [dim.dim_value for dim in declared.shape.dim] == [1]:
        return TensorType.of(dtypes.from_onnx(declared.elem_type), [1])
    return UNKNOWN


def _require_type(attribute: AttributeProto, domain: str, op_type: str, opset: int) -> None:
    schema = find_schema(domain, op_type, opset)
    if schema is None or attribute.name not in schema_attributes(schema):
        return
    wanted: Any = schema_attributes(schema)[attribute.name].type
    if attribute.type not in (wanted := int(wanted), _AS_GOOD.get(wanted)):
        found, needed = (AttributeProto.AttributeType.Name(kind) for kind in (attribute.type, wanted))
        raise CompileError(f"its attribute '{attribute.name}' has type {found}, and must have type {needed}")


class NodeReader:
    """Appends ops for nodes. Types are left unknown: the formulas give them."""

    def __init__(
        self, opsets: Mapping[str, int], functions: Iterable[FunctionProto] = (), positions: Sequence[int] | None = None
    ) -> None:
        self._positions = positions
        """The numbers of the outermost graph's nodes, where some have been left out."""
        self._module_opsets = self._opsets = opsets
        self._functions = {(domain_of(f.domain), f.name, f.overload): f for f in functions}
        self._arguments: Mapping[str, AttributeProto] = {}
        self._calls: list[FunctionProto] = []
        self._depth = self._count = self._bytes = 0
        self._sizes: dict[tuple[str, str, str], int] = {}
        self.subgraphs: dict[str, GraphProto] = {}
        """The subgraphs read so far, by node and attribute, such as `4/body`."""
        self.attribute_types: dict[str, str] = {}
        """In the same way, the attribute types that neither a schema nor the attribute's value tells."""

    def read_graph(self, graph: GraphProto, block: Block, scope: Scope, path: str = "") -> None:
        """Fills `block`, whose arguments are in `scope` already."""
        if not path:
            require_within("nodes", self._size(graph.node, 0), "the model, with its functions expanded")
        for name, tensor in stored_tensors(graph).items():
            if name not in scope.maps[0]:
                self._charge(tensor)
                block.add_op(constant := ConstantOp(array_of(tensor)).tag(names=[name]))
                scope[name] = constant.result
        self._read_nodes(graph.node, [value.name for value in graph.output], block, scope, path)

    def _size(self, nodes: Iterable[NodeProto], depth: int) -> int:
        """How many ops the nodes will make. It visits each function once, however often that is called."""
        total = 0
        for node in nodes if depth <= limit("nesting") else ():
            key = (domain_of(node.domain), node.op_type, node.overload)
            if key in self._functions and key not in self._sizes:
                self._sizes[key] = 0  # a call of itself is refused when it is read
                self._sizes[key] = self._size(self._functions[key].node, depth + 1)
            inner = (self._size(each.g.node, depth + 1) for each in node.attribute if each.type == each.GRAPH)
            total += 1 + self._sizes.get(key, 0) + sum(inner)
        return total

    def _charge(self, data: AttributeProto | onnx.TensorProto | onnx.SparseTensorProto) -> None:
        """Counts what takes more memory than it does in the file: a sparse tensor, or a copy for one more call."""
        sparse = [data.sparse_tensor, *data.sparse_tensors] if isinstance(data, AttributeProto) else [data]
        self._bytes += sum(
            dense_size(each) for each in sparse if isinstance(each, onnx.SparseTensorProto) and each.dims
        )
        self._bytes += data.ByteSize() if self._calls else 0
        if self._bytes > limit("bytes"):
            name = data.values.name if isinstance(data, onnx.SparseTensorProto) else data.name
            raise LimitError("bytes", f"with '{name}', the data of sparse tensors and of functions' calls")

    def read_function(
        self, function: FunctionProto, present: Sequence[bool], attributes: Iterable[AttributeProto], path: str
    ) -> Block:
        """The function's body for one call, with an argument per operand that is present."""
        if any(function is caller for caller in self._calls):
            raise CompileError(f"function '{function.name}' calls itself, which ONNX does not allow")
        names = [name for name, there in zip(function.input, present) if there]
        block = Block(arg_types=[UNKNOWN] * len(names))
        scope: Scope = ChainMap({**dict.fromkeys(function.input), **dict(zip(names, block.args))})  # type: ignore[dict-item]
        outer = self._arguments, self._opsets
        self._arguments = {attribute.name: attribute for attribute in (*function.attribute_proto, *attributes)}
        self._opsets = {**self._opsets, **imported_opsets(function)}
        self._calls.append(function)
        self._read_nodes(function.node, function.output, block, scope, path)
        self._calls.pop()
        self._arguments, self._opsets = outer
        return block

    def _read_nodes(
        self, nodes: Sequence[NodeProto], outputs: Sequence[str], block: Block, scope: Scope, path: str
    ) -> None:
        self._count += len(nodes)
        if self._count > limit("nodes"):
            raise LimitError("nodes", "the model, with its functions expanded,")
        if self._depth > limit("nesting"):
            raise LimitError("nesting", "the model")
        self._depth += 1
        for position in in_order(nodes):
            proto = nodes[position]
            number = self._positions[position] if self._positions and not path else position
            node = Node(f"{path}{number}", proto.op_type, proto.name)
            try:
                self._read_node(proto, node, block, scope)
            except CompileError as error:
                error.node = error.node or node.label()
                raise
        self._depth -= 1
        if missing := [name for name in outputs if scope.get(name) is None]:
            raise CompileError(f"no node produces output '{missing[0]}'")
        block.add_op(ReturnOp([scope[name] for name in outputs]))

    def _resolved(self, attributes: Iterable[AttributeProto]) -> Iterable[AttributeProto]:
        """Inside a function, references to its attributes take the call's values or drop out."""
        for attribute in attributes:
            if not attribute.ref_attr_name:
                yield attribute
            elif attribute.ref_attr_name in self._arguments:
                self._charge(self._arguments[attribute.ref_attr_name])
                copy = AttributeProto()
                copy.CopyFrom(self._arguments[attribute.ref_attr_name])
                copy.name = attribute.name
                yield copy

    def _read_node(self, proto: NodeProto, node: Node, block: Block, scope: Scope) -> None:
        if missing := [name for name in proto.input if name and name not in scope]:
            raise CompileError(f"its input '{missing[0]}' is no graph input, initializer or node output")
        inputs = [scope[name] if name else None for name in proto.input]
        least = 2 if proto.op_type == "Loop" else 0  # the one operator whose optional inputs must be spelt out
        while len(inputs) > least and inputs[-1] is None:
            inputs.pop()
        domain, resolved = domain_of(proto.domain), list(self._resolved(proto.attribute))
        opset = self._opsets.get(domain, 0)
        attributes: dict[str, Any] = {}
        if (function := self._functions.get((domain, proto.op_type, proto.overload))) is not None:
            if len(inputs) > len(function.input) or any(proto.output[len(function.output) :]):
                raise CompileError("it has more inputs or outputs than the function that it calls")
            present, path = [value is not None for value in inputs], f"{node.index}/{proto.op_type}/"
            subgraphs = {FUNCTION_BODY: self.read_function(function, present, resolved, path)}
        else:
            attributes, subgraphs = self._read_attributes(resolved, node, domain, scope)
        if is_gradient(proto) and isinstance(attributes.get("y"), str):
            xs, zs = attributes.get("xs", []), attributes.get("zs", [])
            subgraphs["y"] = differentiated_function(xs, zs, attributes.pop("y"), scope)
        op = onnx_op(proto.op_type, domain).make(
            inputs,
            [UNKNOWN if name else None for name in proto.output],
            attributes,
            subgraphs,
            0 if opset == self._module_opsets.get(domain, 0) else opset,
        )
        names = [name for name in proto.output if name]
        if twice := [name for name, count in Counter(names).items() if count > 1 or name in scope.maps[0]]:
            raise CompileError(f"its output '{twice[0]}' is defined a second time")
        block.add_op(op.tag([node], () if self._calls else names))
        scope.update(zip(names, op.results))

    def _read_attributes(
        self, protos: Iterable[AttributeProto], node: Node, domain: str, scope: Scope
    ) -> tuple[dict[str, Any], dict[str, Block]]:
        """A node's attributes as Python values, and apart from them its subgraphs."""
        attributes, subgraphs, opset = dict[str, Any](), dict[str, Block](), self._opsets.get(domain, 0)
        for attribute in protos:
            place = f"{node.index}/{attribute.name}"
            if attribute.name in attributes or attribute.name in subgraphs:
                raise CompileError(f"it has two attributes named '{attribute.name}'")
            if self._functions or not self._calls:  # else it is in the body that a schema gives
                _require_type(attribute, domain, node.op_type, opset)
            if attribute.type == AttributeProto.GRAPH:
                self.subgraphs[place] = attribute.g
                subgraphs[attribute.name] = self._read_subgraph(attribute.g, scope, f"{place}/")
                continue
            self._charge(attribute)
            value = attributes[attribute.name] = attribute_value(attribute)
            is_lost = attribute.type in _TYPES_LOST or (isinstance(value, list) and not value)
            if is_lost and find_schema(domain, node.op_type, opset) is None:
                self.attribute_types[place] = AttributeProto.AttributeType.Name(attribute.type)
        return attributes, subgraphs

    def _read_subgraph(self, graph: GraphProto, outer: Scope, path: str) -> Block:
        names = [value.name for value in graph_inputs(graph)]
        block = Block(arg_types=[_single(value) for value in graph_inputs(graph)])
        for name, argument in zip(names, block.args):
            argument.name_hint = hint(name)
        self.read_graph(graph, block, outer.new_child(dict(zip(names, block.args))), path)
        return block
