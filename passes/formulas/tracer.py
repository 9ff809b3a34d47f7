"""Runs the formulas over `onnx` ops. That one act infers their types, folds them and lowers them."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any, TypeAlias

import onnx
from onnx import AttributeProto, defs, helper
from xdsl.ir import Attribute, Block, Operation, SSAValue

from onnx_strata.dialects import index
from onnx_strata.dialects.attributes import from_attribute
from onnx_strata.dialects.core import ConstantOp, GraphOp, ShapeOp, StrataOp, nodes_of, returned
from onnx_strata.dialects.diagnostics import CompileError, InvalidShapeError
from onnx_strata.dialects.limits import LimitError, limit, require_rank
from onnx_strata.dialects.onnx import FUNCTION_BODY, OnnxOp, find_schema, schema_attributes
from onnx_strata.dialects.onnx_protos import NodeReader, attribute_value
from onnx_strata.dialects.settings import Settings
from onnx_strata.dialects.text import line_of
from onnx_strata.dialects.types import TensorType, dims_of
from onnx_strata.passes.formulas.builder import Builder
from onnx_strata.passes.formulas.language import Tensor
from onnx_strata.passes.formulas.registry import Definition, find_definition

Value: TypeAlias = Any
"""A `Tensor`, or a container that has `type` and `parts()` as a tensor has."""

_MEMORY_HINTS = ("consumed_inputs",)
"""Attributes of opset 1 that only advised a runtime's allocator."""


class Subgraph:
    """A graph attribute. Calling it on values emits its ops wherever the builder stands, and gives its outputs."""

    def __init__(self, tracer: Tracer, block: Block) -> None:
        self._tracer, self.block = tracer, block
        self.arity = len(block.args)
        self.outputs = len(returned(block))

    def __call__(self, *arguments: Value) -> list[Value]:
        if len(arguments) != self.arity:
            raise CompileError(f"its subgraph takes {self.arity} inputs, and is given {len(arguments)}")
        return self._tracer.trace_block(self.block, arguments)


def is_supported(op: OnnxOp, opset: int) -> bool:
    if FUNCTION_BODY in op.blocks or find_definition(op.domain, op.op_type, opset):
        return True
    schema: Any = find_schema(op.domain, op.op_type, opset)
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)


def reachable(graph: GraphOp, settings: Settings) -> Iterable[Operation]:
    """The ops that need a formula. A fixed input may rule a branch out, which only tracing it shows."""
    return graph.block.ops if settings.input_values else graph.walk()


def refuse_unsupported(ops: Iterable[Operation], opsets: Mapping[str, int]) -> None:
    """Raises one error that names every operator without a formula."""
    missing: dict[str, list[OnnxOp]] = {}
    for op in ops:
        if isinstance(op, OnnxOp) and not is_supported(op, op.opset(opsets)):
            missing.setdefault(f"{op.name.removeprefix('onnx.')} (opset {op.opset(opsets)})", []).append(op)
    if missing:
        notes = [
            f"{name}: {', '.join(node.label() for node in nodes_of(found[:3]))}"
            + f", and {len(found) - 3} more" * (len(found) > 3)
            for name, found in missing.items()
        ]
        raise CompileError(
            f"unsupported operator{'s' * (len(missing) > 1)}: {', '.join(missing)}",
            note="\n".join(notes),
            help="export the model without them, or give them formulas in a plugin",
        )


class Tracer:
    """Maps each `onnx`-level value to what its formula built. With `annotate`, it also sets the value's type."""

    def __init__(self, builder: Builder, opsets: Mapping[str, int], annotate: bool = False) -> None:
        self.builder = builder
        self.opsets = opsets
        self.annotate = annotate
        self.values: dict[SSAValue, Value] = {}
        self._visits = Counter[Operation]()

    def bind(self, value: SSAValue, traced: Value) -> None:
        self.values[value] = traced
        if self.annotate:
            value._type = traced.type  # xDSL's public way replaces the value, which would lose it as a key

    def trace_block(self, block: Block, arguments: Sequence[Value]) -> list[Value]:
        for argument, traced in zip(block.args, arguments, strict=True):
            self.bind(argument, traced)
        for op in block.ops:
            if op is not block.last_op:
                self.trace(op)
        return [self.values[value] for value in returned(block)]

    def trace(self, op: Operation) -> None:
        if isinstance(op, ConstantOp | ShapeOp):
            self.builder.block.add_op(copy := op.clone())
            self.values[op.result] = Tensor(copy.result)
            return
        if not isinstance(op, OnnxOp):
            raise CompileError(f"{op.name} cannot stand at the onnx level")
        inputs = [None if value is None else self.values[value] for value in op.inputs]
        opset, last = op.opset(self.opsets), self.builder.block.last_op
        self._visits[op] += 1
        try:
            if self._visits[op] > limit("retraces"):  # a loop's body is traced until its types settle
                raise LimitError("retraces", "finding the types in the loops around it")
            with self.builder.node(op.nodes or self.builder.nodes, op.names if any(op.names) else self.builder.outputs):
                results = self._apply(op, opset, inputs)
            for position, output in enumerate(op.outputs):
                if output is not None and (position >= len(results) or results[position] is None):
                    raise CompileError(f"its output {position} is not supported with these attributes")
                if output is not None and isinstance(results[position], Tensor):
                    require_rank(results[position].rank)
        except CompileError as error:
            if op.nodes and not error.node:
                error.node = op.nodes[0].label(f", opset {opset}")
            error.line = error.line or line_of(op)
            raise
        for output, result in zip(op.outputs, results):
            if output is not None:
                self.bind(output, result)
        if self.builder.block.last_op is not last:
            self._name_results(op)

    def _name_results(self, op: OnnxOp) -> None:
        for output, name in zip(op.results, op.names):
            result = self.values[output]
            if name and isinstance(result, Tensor) and isinstance(owner := result.value.owner, StrataOp):
                names = zip(owner.results, owner.names)
                owner.tag(names=[old or (name if each is result.value else "") for each, old in names])

    def _apply(self, op: OnnxOp, opset: int, inputs: list[Value]) -> Sequence[Value]:
        if FUNCTION_BODY in op.blocks:
            return self.trace_block(op.blocks[FUNCTION_BODY], [value for value in inputs if value is not None])
        if fault := op.schema_fault(opset):
            raise CompileError(fault)
        schema, definition = find_schema(op.domain, op.op_type, opset), find_definition(op.domain, op.op_type, opset)
        if definition is None:
            if schema is None or not is_supported(op, opset):
                raise CompileError("the operator is not supported", help="give it a formula in a plugin")
            return self._expand(op, schema, opset, inputs)
        if not definition.containers and (odd := [x for x in inputs if x is not None and not isinstance(x, Tensor)]):
            raise CompileError(f"it takes tensors, and is given {odd[0].type}")
        attributes = {name: from_attribute(value) for name, value in op.written.items() if name not in _MEMORY_HINTS}
        attributes |= {name: Subgraph(self, block) for name, block in op.blocks.items()}
        given = [x.astype(x.dtype.widened) if definition.widen and isinstance(x, Tensor) else x for x in inputs]
        context = {"outputs": len(op.outputs), "opset": opset}
        positional, keywords = _arguments(definition, given, attributes, _defaults(schema), context)
        try:
            results = definition.function(*positional, **keywords)
        except CompileError as error:
            raise self._with_cause(error, inputs) from None
        except (ValueError, IndexError, KeyError, TypeError, AttributeError, ArithmeticError) as error:
            operands = ", ".join("_" if x is None else str(x.type) for x in inputs)
            message = f"the operator does not accept operands ({operands}) with these attributes"
            raise InvalidShapeError(message, note=str(error)) from error
        results = list(results) if isinstance(results, list | tuple) else [results]
        return _narrowed(results, inputs, schema) if definition.widen else results

    def _with_cause(self, error: CompileError, inputs: Sequence[Value]) -> CompileError:
        """A refusal of operands whose extents depend on data says which inputs that data is."""
        extents = index.symbols(dims_of(x.type for x in inputs if x is not None))
        cause = self.builder.needs(extents, error.message, error.help)
        cause.node = error.node
        return cause if cause.inputs and (type(error) is CompileError or not getattr(error, "inputs", True)) else error

    def _expand(self, op: OnnxOp, schema: Any, opset: int, inputs: Sequence[Value]) -> Sequence[Value]:
        """Traces the function body that the schema gives for this node."""
        known = schema_attributes(schema)
        node = helper.make_node(
            op.op_type,
            ["" if value is None else f"x{n}" for n, value in enumerate(inputs)],
            ["" if value is None else f"y{n}" for n, value in enumerate(op.outputs)],
        )
        node.attribute.extend(attribute_proto(name, value, known[name].type) for name, value in op.written.items())
        defaults = [each.default_value for name, each in known.items() if name not in op.written]
        node.attribute.extend(default for default in defaults if default.type)
        if op.blocks:
            raise CompileError("an operator with a subgraph needs a formula of its own")
        if schema.has_context_dependent_function:
            versions = schema.context_dependent_function_opset_versions
            version = max((v for v in versions if v <= opset), default=min(versions))
            types = [_type_proto(value).SerializeToString() for value in inputs]
            body = schema.get_context_dependent_function_with_opset_version(version, node.SerializeToString(), types)
        else:
            versions = schema.function_opset_versions
            body = schema.get_function_with_opset_version(
                max((v for v in versions if v <= opset), default=min(versions))
            )
        function = onnx.FunctionProto.FromString(body)
        if not function.node:
            raise CompileError("the operator's definition does not cover these operands and attributes")
        for position in reversed(range(len(function.output))):
            if position >= len(op.outputs) or op.outputs[position] is None:
                del function.output[position]
        present = [value is not None for value in inputs]
        block = NodeReader(self.opsets).read_function(function, present, node.attribute, "")
        for inner in block.walk():
            inner.attributes.pop("nodes", None)  # its ops belong to the node that is being expanded
        results = iter(self.trace_block(block, [value for value in inputs if value is not None]))
        return [None if output is None else next(results) for output in op.outputs]


def attribute_proto(name: str, attribute: Attribute, kind: Any = None) -> AttributeProto:
    """An op's attribute as ONNX stores it. `kind`, its `AttributeProto` type, is needed for an empty list."""
    value = from_attribute(attribute)
    if hasattr(value, "dtype"):
        value = onnx.numpy_helper.from_array(value)
    return helper.make_attribute(name, value, attr_type=None if kind is None else int(kind))


def _type_proto(value: Value) -> onnx.TypeProto:
    if value is None or not isinstance(value.type, TensorType):
        return onnx.TypeProto()
    return helper.make_tensor_type_proto(value.dtype.onnx, [n if isinstance(n, int) else str(n) for n in value.shape])


@cache
def _defaults(schema: defs.OpSchema | None) -> dict[str, Any]:
    known = schema_attributes(schema) if schema else {}
    return {name: attribute_value(each.default_value) for name, each in known.items() if each.default_value.type}


def _arguments(
    definition: Definition,
    inputs: Sequence[Value],
    attributes: Mapping[str, Any],
    defaults: Mapping[str, Any],
    context: Mapping[str, Any],
) -> tuple[list[Any], dict[str, Any]]:
    """Matches operands and attributes with the formula's parameters, and refuses what it has none for."""
    offered, remaining = {**context, **defaults, **attributes}, list(inputs)
    positional: list[Any] = []
    keywords: dict[str, Any] = {}
    for parameter in definition.parameters:
        fallback = offered.pop(parameter.name, None if parameter.default is parameter.empty else parameter.default)
        if parameter.kind is inspect.Parameter.VAR_POSITIONAL:
            positional, remaining = positional + remaining, []
        elif parameter.kind is inspect.Parameter.KEYWORD_ONLY:
            keywords[parameter.name] = fallback
        elif parameter.kind is inspect.Parameter.VAR_KEYWORD:
            keywords |= {name: offered.pop(name) for name in list(offered) if name not in context}
        else:
            operand = remaining.pop(0) if remaining else None
            positional.append(fallback if operand is None else operand)
    if remaining:
        raise CompileError(f"it has {len(inputs)} inputs, and at most {len(positional)} are supported")
    for name, value in attributes.items():
        if name in offered and (name not in defaults or value != defaults[name]):
            raise CompileError(f"its attribute {name} = {value!r} is not supported")
    return positional, keywords


def _narrowed(results: Sequence[Value], inputs: Sequence[Value], schema: defs.OpSchema | None) -> list[Value]:
    """Results with the types that they would have had, had the operands not been widened."""
    tensors = {position: x for position, x in enumerate(inputs) if isinstance(x, Tensor)}
    if not any(x.dtype.is_storage_only for x in tensors.values()):
        return list(results)

    def variable(formals: Sequence[Any], position: int) -> str:
        return formals[min(position, len(formals) - 1)].type_str

    narrowed = []
    for position, result in enumerate(results):
        if isinstance(result, Tensor):
            peers = [
                x.dtype
                for at, x in tensors.items()
                if (variable(schema.inputs, at) == variable(schema.outputs, position) if schema else True)
                and x.dtype.widened is result.dtype
            ]
            result = result.astype(peers[0]) if peers else result
        narrowed.append(result)
    return narrowed
