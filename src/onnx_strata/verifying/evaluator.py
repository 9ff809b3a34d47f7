"""Evaluates ONNX node by node on NumPy arrays, with the formulas that the compiler lowers. No C is built."""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from onnx import FunctionProto, GraphProto, NodeProto, TypeProto, helper
from xdsl.ir import Block, Operation, SSAValue

from onnx_strata.dialects import dtypes
from onnx_strata.dialects.attributes import from_attribute
from onnx_strata.dialects.core import RANDOM_STATE, ConstantOp, StrataOp, label_of, returned
from onnx_strata.dialects.diagnostics import CompileError, require_known
from onnx_strata.dialects.interpreter import Interpreter
from onnx_strata.dialects.onnx import OnnxOp
from onnx_strata.dialects.onnx_protos import NodeReader, domain_of, imported_opsets, stored_tensors
from onnx_strata.dialects.parts import blank, from_parts
from onnx_strata.dialects.settings import Settings
from onnx_strata.dialects.types import (
    UNKNOWN,
    MapType,
    OptionalType,
    SequenceType,
    TensorType,
    ValueType,
    element_of,
    spell_shape,
)
from onnx_strata.passes.formulas.builder import Builder
from onnx_strata.passes.formulas.containers import Listed, Map, Optional
from onnx_strata.passes.formulas.language import Tensor, Value, constant
from onnx_strata.passes.formulas.tracer import Tracer
from onnx_strata.reading.declared_types import declared_type
from onnx_strata.reading.model_file import ModelLike, read_model

Log: TypeAlias = Callable[[str], None]
Operators: TypeAlias = Mapping[str, Callable[..., Any]]

_DESCRIBED_ITEMS = 3


class Evaluator:
    """Runs a model (a path or a ModelProto), a GraphProto, a FunctionProto or a NodeProto.

    `opsets` gives versions by domain, over those that the source imports; the default is the newest. `attributes` are
    a function's. `operators` maps "domain.OpType", or "OpType" in the default domain, to a function that takes arrays
    and the node's attributes by name, and returns an array or a tuple of them.

    A sequence is a list, an empty optional None and a map a dictionary. Random operators draw what the first run of a
    compiled model draws.
    """

    def __init__(
        self,
        source: ModelLike | GraphProto | FunctionProto | NodeProto,
        *,
        opsets: Mapping[str, int] | None = None,
        attributes: Mapping[str, Any] | None = None,
        operators: Operators | None = None,
        max_string: int = Settings.max_string,
        max_sequence: int = Settings.max_sequence,
    ) -> None:
        self._settings = Settings(max_string=max_string, max_sequence=max_sequence)
        if attributes and not isinstance(source, FunctionProto):
            raise ValueError("only a function takes attributes")
        self._opsets = imported_opsets(source) if isinstance(source, FunctionProto) else {}
        self._functions: Sequence[FunctionProto] = ()
        if not isinstance(source, GraphProto | FunctionProto | NodeProto):
            model = read_model(source).proto
            source, self._opsets, self._functions = model.graph, imported_opsets(model) or {"": 1}, model.functions
        self._opsets |= {domain_of(domain): version for domain, version in (opsets or {}).items()}
        self._source, self._attributes, self._operators = source, dict(attributes or {}), dict(operators or {})
        if isinstance(source, GraphProto):
            stored = stored_tensors(source)
            self._types = {value.name: value.type for value in source.input if value.name not in stored}
            self.output_names = [value.name for value in source.output]
        else:
            self._types = {name: TypeProto() for name in source.input if name}
            self.output_names = [name for name in source.output if name]
        self.input_names = list(self._types)
        if isinstance(source, FunctionProto):
            known = [*source.attribute, *(each.name for each in source.attribute_proto)]
            require_known("attribute", self._attributes, known)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], log: Log | None = None
    ) -> list[Any]:
        """The named values, which may be intermediates; for None, the outputs. `log` is given a line per node."""
        wanted, found = dict.fromkeys(output_names or self.output_names), {}
        for name, value in self._values(input_feed, list(wanted), log):
            if name in wanted:
                found[name] = value
            if len(found) == len(wanted):
                break
        return [found[name] for name in output_names or self.output_names]

    def intermediates(self, input_feed: Mapping[str, Any], log: Log | None = None) -> dict[str, Any]:
        """Every input, initializer and node output by name, in the order of the run."""
        return dict(self._values(input_feed, (), log))

    def _values(self, feeds: Mapping[str, Any], wanted: Sequence[str], log: Log | None) -> Iterator[tuple[str, Any]]:
        arrays = self._checked(feeds)
        block = self._read(list(arrays))
        ops = [op for op in block.ops if isinstance(op, StrataOp) and op.results]
        require_known("value", wanted, {*arrays, *(name for op in ops for name in op.names)})
        held: dict[SSAValue, Any] = dict(zip(block.args, arrays.values()))
        waiting = Counter(value for op in ops for value in _read_by(op))
        waiting.update(returned(block))
        yield from zip(arrays, map(_plain, arrays.values()))
        for op in ops:
            results = [op.array] if isinstance(op, ConstantOp) else self._evaluate(op, held)
            named = list(zip(op.names, map(_plain, results)))
            if log and not isinstance(op, ConstantOp):
                log(f"{label_of(op)}: {'; '.join(f'{name} = {describe_value(y)}' for name, y in named)}")
            yield from named
            held.update(zip(op.results, results))
            for value in _read_by(op):
                waiting[value] -= 1
                if not waiting[value]:
                    del held[value]

    def _checked(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """The feeds in the inputs' order. A function's may be left out, and a node's subgraphs may read more."""
        if not isinstance(self._source, NodeProto):
            require_known("input", feeds, self.input_names)
        feeds = {name: None for name, own in self._types.items() if own.HasField("optional_type")} | dict(feeds)
        missing = [name for name in self.input_names if name not in feeds]
        if missing and not isinstance(self._source, FunctionProto):
            raise ValueError(f"input '{missing[0]}' is missing")
        names = [name for name in dict.fromkeys([*self.input_names, *feeds]) if name in feeds]
        return {name: _input_value(name, feeds[name], self._types.get(name, TypeProto())) for name in names}

    def _read(self, names: Sequence[str]) -> Block:
        """The source as `onnx` ops, with an argument for each of `names`."""
        source, reader = self._source, NodeReader(self._opsets, self._functions)
        if isinstance(source, FunctionProto):
            attributes = [helper.make_attribute(name, value) for name, value in self._attributes.items()]
            block = reader.read_function(source, [name in names for name in source.input], attributes, "")
            for op in block.ops:
                if isinstance(op, OnnxOp):
                    op.tag(names=[name for name in source.node[int(op.nodes[0].index)].output if name])
            return block
        block = Block(arg_types=[UNKNOWN] * len(names))
        graph = GraphProto(node=[source]) if isinstance(source, NodeProto) else source
        reader.read_graph(graph, block, ChainMap(dict(zip(names, block.args))))
        return block

    def _evaluate(self, op: Operation, held: Mapping[SSAValue, Any]) -> list[Any]:
        """Traces the node's formula on constants, and interprets what that builds."""
        builder = Builder(Block(), self._settings)
        tracer = _Tracer(builder, self._opsets, self._operators)
        with builder.node(()):
            tracer.values.update({value: _traced(held[value]) for value in _read_by(op)})
        tracer.trace(op)
        results = [tracer.values[result] for result in op.results]
        with builder.node(op.nodes if isinstance(op, StrataOp) else ()):
            tensors = [value.items if isinstance(value, Listed) else value.parts() for value in results]
        interpreter = Interpreter(checked=True)
        if builder.random is not None:
            interpreter.arrays[builder.random] = blank(RANDOM_STATE.shape, RANDOM_STATE.dtype)
        for step in builder.block.ops:
            interpreter.run(step)
        return [_concrete(y, [interpreter.arrays[x.value] for x in own]) for y, own in zip(results, tensors)]


class _Container(NamedTuple):
    """A value that is no tensor. Its type says what kind it is and what it holds, even where it is empty."""

    type: ValueType
    value: Any


def _plain(value: Any) -> Any:
    return value.value if isinstance(value, _Container) else value


def _concrete(value: Value, arrays: list[Any]) -> Any:
    if isinstance(value, Tensor):
        return arrays[0]
    return _Container(value.type, arrays if isinstance(value, Listed) else from_parts(value.type, iter(arrays)))


def _traced(held: Any) -> Value:
    if not isinstance(held, _Container):
        return constant(held)
    own, value = held
    dtype = element_of(own).dtype
    if isinstance(own, MapType):
        rows = list(value.values()) if isinstance(value, dict) else [list(row.values()) for row in value]
        return Map(constant(np.array(rows, dtype.numpy)), own.keys)
    if isinstance(own, OptionalType) and isinstance(own.element, TensorType):
        if value is not None:
            return Optional(Listed([constant(value)], dtype))
        empty = TensorType.of(dtype, [n if isinstance(n, int) else 0 for n in own.dims])
        return Optional(Listed([], dtype).packed(SequenceType.of(empty, 1)))
    items = Listed([constant(item) for item in value or ()], dtype)
    return Optional(items, constant(np.array(value is not None, np.int64))) if isinstance(own, OptionalType) else items


class _Tracer(Tracer):
    """Runs the user's NumPy operators as it meets them, which is how their results get shapes."""

    def __init__(self, builder: Builder, opsets: Mapping[str, int], operators: Operators) -> None:
        super().__init__(builder, opsets)
        self._operators = operators

    def _apply(self, op: OnnxOp, opset: int, inputs: list[Value]) -> Sequence[Value]:
        if (function := self._operators.get(op.name.removeprefix("onnx."))) is None:
            return super()._apply(op, opset, inputs)
        if op.regions or any(x is not None and (not isinstance(x, Tensor) or x.known() is None) for x in inputs):
            raise CompileError(
                "a NumPy operator cannot have a subgraph, read a sequence, or read what a loop carries",
                help="give it a formula with @lowers",
            )
        attributes = {name: from_attribute(value) for name, value in op.written.items()}
        try:
            results = function(*(None if x is None else x.known() for x in inputs), **attributes)
        except Exception as error:
            error.add_note(f"while evaluating {label_of(op)}")
            raise
        results = results if isinstance(results, tuple) else (results,)
        return [None if result is None else constant(result) for result in results]


def _read_by(op: Operation) -> list[SSAValue]:
    """Its operands, and the values from around it that its subgraphs read."""
    operands = (value for inner in op.walk() for value in inner.operands)
    return [value for value in dict.fromkeys(operands) if op.parent in (value.owner, value.owner.parent)]


def _input_value(name: str, given: Any, declared: TypeProto) -> Any:
    """Where no type is declared, a dictionary is a map and a list of arrays is a sequence."""
    kind = declared.WhichOneof("value")
    if kind == "optional_type":
        inner = declared.optional_type.elem_type
        if given is None:
            own = declared_type(inner, name)
            return _Container(OptionalType(declared_type(inner, name, rank=0) if own == UNKNOWN else own), None)
        held = _input_value(name, given, inner)
        return _Container(OptionalType(held.type if isinstance(held, _Container) else _type_of(held)), _plain(held))
    if kind == "map_type" or (not kind and isinstance(given, Mapping)):
        if not isinstance(given, Mapping):
            raise ValueError(f"input '{name}' must be a dictionary")
        keys, code = sorted(given), declared.map_type.value_type.tensor_type.elem_type
        values = np.array([given[key] for key in keys], dtypes.from_onnx(code).numpy if code else None)
        return _Container(MapType.of(_type_of(values), keys), dict(zip(keys, values.tolist())))
    is_list = isinstance(given, list | tuple)
    if kind == "sequence_type" or (not kind and is_list and given and isinstance(given[0], np.ndarray)):
        if not is_list:
            raise ValueError(f"input '{name}' must be a list of arrays")
        items = [_input_array(name, item, declared.sequence_type.elem_type) for item in given]
        own = SequenceType.of(_type_of(items[0]), len(items)) if items else declared_type(declared, name, rank=0)
        return _Container(own, items)
    return _input_array(name, given, declared)


def _type_of(array: Any) -> TensorType:
    return TensorType.of(dtypes.from_numpy(array.dtype), array.shape)


def _input_array(name: str, given: Any, declared: TypeProto) -> Any:
    tensor = declared.tensor_type
    if not tensor.elem_type:
        return np.asarray(given)
    dtype = dtypes.from_onnx(tensor.elem_type)
    if hasattr(given, "dtype") and dtypes.from_numpy(given.dtype) is not dtype:
        raise ValueError(f"input '{name}' must be {dtype.numpy}, and is {given.dtype}")
    array = np.asarray(given, dtype.numpy)
    shape = [dim.dim_value if dim.dim_value > 0 else dim.dim_param or "?" for dim in tensor.shape.dim]
    fits = len(shape) == array.ndim and all(isinstance(n, str) or n == m for n, m in zip(shape, array.shape))
    if tensor.HasField("shape") and not fits:
        raise ValueError(f"input '{name}' is {dtype}[{','.join(map(str, shape))}] and is given {list(array.shape)}")
    return array


def describe_value(value: Any) -> str:
    """A value's type and range, such as `f32[2,3] in [-1.5, 2], 1 NaN`."""
    if value is None:
        return "none"
    if isinstance(value, dict):
        return f"map of {len(value)} key{'s' * (len(value) != 1)}"
    if isinstance(value, list):
        shown = "; ".join([*map(describe_value, value[:_DESCRIBED_ITEMS]), *["..."] * (len(value) > _DESCRIBED_ITEMS)])
        return f"sequence of {len(value)}" + f" ({shown})" * bool(value)
    dtype = dtypes.from_numpy(value.dtype)
    text = f"{dtype}{spell_shape(value.shape)}"
    if dtype.kind in ("string", "complex") or not value.size:
        return text
    if dtype.kind != "float":
        return f"{text} in [{int(value.min())}, {int(value.max())}]"
    wide = value.astype(dtype.widened.numpy, copy=False)
    numbers = wide[~np.isnan(wide)]
    extent = f" in [{numbers.min():.6g}, {numbers.max():.6g}]" if numbers.size else ""
    return text + extent + f", {value.size - numbers.size} NaN" * (numbers.size < value.size)
