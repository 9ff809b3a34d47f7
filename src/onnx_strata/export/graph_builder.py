"""Builds ONNX models from Python."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import AttributeProto, helper, numpy_helper

from onnx_strata.dialects import dtypes
from onnx_strata.dialects.diagnostics import CompileError, suggest
from onnx_strata.dialects.onnx import find_schema, newest_opset, schema_attributes
from onnx_strata.dialects.onnx_protos import domain_of
from onnx_strata.export.graph_writer import Names

DEFAULT_OPSET = 22
"""ONNX Runtime loads it, which it does not do for the newest opset of the onnx package."""
_OLDEST_IR = 4
"""The first in which an initializer need not be an input."""

Shape = Sequence[int | str | None]


@dataclass(frozen=True)
class Value:
    """An input, a constant or a node's output."""

    name: str


class Operators:
    """`operators.Relu(x)` adds a node."""

    def __init__(self, add_node: Callable[..., Any]) -> None:
        self._add_node = add_node

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        if op_type.startswith("_"):
            raise AttributeError(op_type)
        return partial(self._add_node, op_type)


class GraphBuilder:
    """Collects a graph's inputs, nodes and outputs. `model()` infers the outputs' types and validates the whole."""

    def __init__(self, opset: int = DEFAULT_OPSET, name: str = "graph") -> None:
        self._graph = onnx.GraphProto(name=name)
        self._opsets = {"": opset}
        self._names = Names()
        self.op = self.domain("")

    def domain(self, name: str, version: int | None = None) -> Operators:
        """The operators of a domain, by default at the version in use, or else the newest that onnx knows, or 1."""
        name = domain_of(name)
        used = self._opsets.setdefault(name, version or newest_opset(name))
        if version not in (None, used):
            raise CompileError(f"domain '{name or 'ai.onnx'}' is in use at version {used}, so it cannot be {version}")
        return Operators(partial(self._add_node, name))

    def subgraph(self, name: str = "subgraph") -> GraphBuilder:
        """A builder to pass as a graph attribute. Its nodes may use this graph's values."""
        inner = GraphBuilder(name=name)
        inner._opsets, inner._names = self._opsets, self._names
        return inner

    def input(self, name: str, dtype: DTypeLike, shape: Shape) -> Value:
        """An extent is a number, a name, or None for an open one without a name."""
        self._graph.input.append(_value_info(self._exactly(name), dtype, shape))
        return Value(name)

    def constant(self, array: ArrayLike, name: str = "") -> Value:
        name = self._exactly(name) if name else self._names.claim("", "constant")
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
        return Value(name)

    def declare(self, value: Value, dtype: DTypeLike, shape: Shape) -> Value:
        """States a type that ONNX cannot infer, such as that of a custom operator's result."""
        self._graph.value_info.append(_value_info(value.name, dtype, shape))
        return value

    def output(self, *values: Value) -> None:
        for value in values:
            self._graph.output.add(name=value.name)

    def model(self) -> onnx.ModelProto:
        """The model so far, which passes `onnx.checker` with `full_check`."""
        imports = [helper.make_opsetid(domain, version) for domain, version in self._opsets.items()]
        ir_version = max(helper.find_min_ir_version_for(imports, ignore_unknown=True), _OLDEST_IR)
        model = helper.make_model(self._graph, opset_imports=imports, ir_version=ir_version)
        try:
            self._type_outputs(model)
            onnx.checker.check_model(model, full_check=True)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            raise CompileError(f"the graph is not valid: {' '.join(str(error).split())}") from error
        return model

    @staticmethod
    def _type_outputs(model: onnx.ModelProto) -> None:
        names = [value.name for value in model.graph.output]
        del model.graph.output[:]  # so that they are inferred like any other value
        graph = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True, data_prop=True).graph
        types = {each.name: helper.make_tensor_type_proto(each.data_type, each.dims) for each in graph.initializer}
        types |= {value.name: value.type for value in (*graph.value_info, *graph.input)}
        for name in names:
            own = types.get(name)
            if own is None or (own.HasField("tensor_type") and not own.tensor_type.HasField("shape")):
                raise CompileError(
                    f"ONNX cannot infer the type and rank of output '{name}'",
                    help="state them with declare(value, dtype, shape)",
                )
            model.graph.output.append(helper.make_value_info(name, own))

    def _exactly(self, name: str) -> str:
        if self._names.claim(name) != name:
            raise CompileError(f"the name '{name}' is empty or in use")
        return name

    def _add_node(
        self, domain: str, op_type: str, /, *inputs: Any, outputs: int | Sequence[str] = 1, name: str = "", **attrs: Any
    ) -> Any:
        schema = find_schema(domain, op_type, self._opsets[domain])
        if schema is None and domain in ("", "ai.onnx.ml"):
            known = {each.name for each in onnx.defs.get_all_schemas() if each.domain == domain} - {op_type}
            raise CompileError(
                f"opset {self._opsets[domain]} has no operator '{op_type}'", help=suggest(op_type, known)
            )
        operands = ["" if x is None else (x if isinstance(x, Value) else self.constant(x)).name for x in inputs]
        if isinstance(outputs, int):
            results = [self._names.claim("", op_type.lower()) for _ in range(outputs)]
        else:
            results = [each and self._exactly(each) for each in ([outputs] if isinstance(outputs, str) else outputs)]
        node = helper.make_node(op_type, operands, results, name or None, domain=domain or None)
        formals = schema_attributes(schema) if schema else {}
        node.attribute.extend(self._attribute(key, value, formals) for key, value in attrs.items() if value is not None)
        self._graph.node.append(node)
        values = tuple(Value(each) if each else None for each in results)
        return values[0] if len(values) == 1 else values

    @staticmethod
    def _attribute(name: str, value: Any, formals: Mapping[str, Any]) -> AttributeProto:
        kind: Any = int(formals[name].type) if name in formals else None
        if isinstance(value, GraphBuilder):
            value = value._graph
        elif isinstance(value, np.ndarray) and kind in (None, AttributeProto.TENSOR):
            value = numpy_helper.from_array(value)
        elif isinstance(value, type | np.dtype):
            value = dtypes.from_numpy(value).onnx
        try:
            return helper.make_attribute(name, float(value) if kind == AttributeProto.FLOAT else value, attr_type=kind)
        except (TypeError, ValueError) as error:
            raise CompileError(f"attribute '{name}' cannot be {value!r}: {error}") from error


def _value_info(name: str, dtype: DTypeLike, shape: Shape) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, dtypes.from_numpy(dtype).onnx, shape)
