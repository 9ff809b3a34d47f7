"""Calls a node's formula as `lowers` describes, and words its failures for the user."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from onnx import defs

from onnx_strata.dialects import index
from onnx_strata.dialects.attributes import from_attribute
from onnx_strata.dialects.diagnostics import CompileError, InvalidShapeError, NeedsValueError
from onnx_strata.dialects.onnx import OnnxOp, find_schema, schema_attributes
from onnx_strata.dialects.onnx_protos import attribute_value
from onnx_strata.dialects.types import dims_of
from onnx_strata.passes.formulas.builder import current
from onnx_strata.passes.formulas.language import Tensor, Value
from onnx_strata.passes.formulas.registry import Definition

_MEMORY_HINTS = ("consumed_inputs",)
"""Attributes of opset 1 that only advised a runtime's allocator."""


def call_formula(
    definition: Definition, op: OnnxOp, opset: int, inputs: Sequence[Value], subgraphs: Mapping[str, Any]
) -> list[Value]:
    if not definition.containers and (odd := [x for x in inputs if x is not None and not isinstance(x, Tensor)]):
        raise CompileError(f"it takes tensors, and is given {odd[0].type}")
    schema = find_schema(op.domain, op.op_type, opset)
    attributes = {name: from_attribute(value) for name, value in op.written.items() if name not in _MEMORY_HINTS}
    given = [x.astype(x.dtype.widened) if definition.widen and isinstance(x, Tensor) else x for x in inputs]
    context = {"outputs": len(op.outputs), "opset": opset}
    positional, keywords = _arguments(definition, given, {**attributes, **subgraphs}, schema, context)
    try:
        results = definition.function(*positional, **keywords)
    except CompileError as error:
        raise _with_cause(error, inputs) from None
    except (ValueError, IndexError, KeyError, TypeError, AttributeError, ArithmeticError) as error:
        operands = ", ".join("_" if x is None else str(x.type) for x in inputs)
        message = f"the operator does not accept operands ({operands}) with these attributes"
        raise InvalidShapeError(message, note=str(error)) from error
    results = list(results) if isinstance(results, list | tuple) else [results]
    return _narrowed(results, inputs, schema) if definition.widen else results


def _with_cause(error: CompileError, inputs: Sequence[Value]) -> CompileError:
    """A refusal of operands whose extents depend on data says which inputs that data is."""
    has_no_cause = type(error) is CompileError or (isinstance(error, NeedsValueError) and not error.inputs)
    extents = index.symbols(dims_of(x.type for x in inputs if x is not None))
    explained = current().needs(extents, error.message, error.help)
    explained.node = error.node
    return explained if has_no_cause and explained.inputs else error


@cache
def attribute_defaults(schema: defs.OpSchema | None) -> dict[str, Any]:
    known = schema_attributes(schema) if schema else {}
    return {name: attribute_value(each.default_value) for name, each in known.items() if each.default_value.type}


def _arguments(
    definition: Definition,
    inputs: Sequence[Value],
    attributes: Mapping[str, Any],
    schema: defs.OpSchema | None,
    context: Mapping[str, Any],
) -> tuple[list[Any], dict[str, Any]]:
    """Matches operands and attributes with the formula's parameters, and refuses what it has none for."""
    defaults = attribute_defaults(schema)
    offered, remaining = {**context, **defaults, **attributes}, list(inputs)
    positional: list[Any] = []
    keywords: dict[str, Any] = {}
    for parameter in definition.parameters:
        has_default = parameter.default is not parameter.empty
        is_missing = parameter.kind is parameter.KEYWORD_ONLY and not has_default and parameter.name not in offered
        if is_missing and schema is None:  # a schema checks its own required attributes
            raise CompileError(f"its attribute '{parameter.name}' is required")
        fallback = offered.pop(parameter.name, parameter.default if has_default else None)
        if parameter.kind is parameter.VAR_POSITIONAL:
            positional, remaining = positional + remaining, []
        elif parameter.kind is parameter.KEYWORD_ONLY:
            keywords[parameter.name] = fallback
        elif parameter.kind is parameter.VAR_KEYWORD:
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

    def type_variable(formals: Sequence[Any], position: int) -> str:
        return formals[min(position, len(formals) - 1)].type_str

    narrowed = []
    for position, result in enumerate(results):
        if isinstance(result, Tensor):
            peers = [
                x.dtype
                for at, x in tensors.items()
                if x.dtype.widened is result.dtype
                and (schema is None or type_variable(schema.inputs, at) == type_variable(schema.outputs, position))
            ]
            result = result.astype(peers[0]) if peers else result
        narrowed.append(result)
    return narrowed
