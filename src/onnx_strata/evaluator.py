"""Evaluates ONNX node by node on NumPy arrays, with the formulas that the compiler lowers. No C is built."""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from onnx import FunctionProto, GraphProto, NodeProto, TypeProto, helper
from xdsl.ir import Block, Operation, SSAValue

from onnx_strata.dialects import dtypes
from onnx_strata.dialects.attributes import from_attribute
from onnx_strata.dialects.core import ConstantOp, StrataOp, label_of, returned
from onnx_strata.dialects.diagnostics import CompileError, suggest
from onnx_strata.dialects.interpreter import Interpreter
from onnx_strata.dialects.onnx import OnnxOp
from onnx_strata.dialects.onnx_protos import NodeReader, domain_of, imported_opsets, stored_tensors
from onnx_strata.dialects.settings import Settings
from onnx_strata.dialects.types import UNKNOWN, ValueType, spell_shape
from onnx_strata.model_file import ModelLike, read_model
from onnx_strata.passes.formulas.builder import Builder
from onnx_strata.passes.formulas.language import Tensor, constant
from onnx_strata.passes.formulas.tracer import Tracer, Value
from onnx_strata.passes.formulas.values import assemble

Log: TypeAlias = Callable[[str], None]
Operators: TypeAlias = Mapping[str, Callable[..., Any]]


class Evaluator:
    """Runs a model (a path or a ModelProto), a GraphProto, a FunctionProto or a NodeProto.

    `opsets` gives versions by domain, over those that the source imports; the default is the newest. `attributes` are
    a function's. `operators` maps "domain.OpType", or "OpType" in the default domain, to a function that takes arrays
    and the node's attributes by name, and returns an array or a tuple of them.
    """

    def __init__(
        self,
        source: ModelLike | GraphProto | FunctionProto | NodeProto,
        *,
        opsets: Mapping[str, int] | None = None,
        attributes: Mapping[str, Any] | None = None,
        operators: Operators | None = None,
    ) -> None:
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
            _require_known("attribute", self._attributes, known)

    def run(self, output_names: Sequence[str] | None, feeds: Mapping[str, Any], log: Log | None = None) -> list[Any]:
        """The named values, which may be intermediates; for None, the outputs. `log` is given a line per node."""
        wanted, found = dict.fromkeys(output_names or self.output_names), {}
        for name, value in self._values(feeds, list(wanted), log):
            if name in wanted:
                found[name] = value
            if len(found) == len(wanted):
                break
        return [found[name] for name in output_names or self.output_names]

    def intermediates(self, feeds: Mapping[str, Any], log: Log | None = None) -> dict[str, Any]:
        """Every input, initializer and node output by name, in the order of the run."""
        return dict(self._values(feeds, (), log))

    def _values(self, feeds: Mapping[str, Any], wanted: Sequence[str], log: Log | None) -> Iterator[tuple[str, Any]]:
        arrays = self._checked(feeds)
        block = self._read(list(arrays))
        ops = [op for op in block.ops if isinstance(op, StrataOp) and op.results]
        _require_known("value", wanted, {*arrays, *(name for op in ops for name in op.names)})
        held: dict[SSAValue, Any] = dict(zip(block.args, arrays.values()))
        waiting = Counter(value for op in ops for value in _read_by(op))
        waiting.update(returned(block))
        yield from arrays.items()
        for op in ops:
            results = [op.array] if isinstance(op, ConstantOp) else self._evaluate(op, held)
            if log and not isinstance(op, ConstantOp):
                log(f"{label_of(op)}: {'; '.join(f'{name} = {describe(y)}' for name, y in zip(op.names, results))}")
            yield from zip(op.names, results)
            held.update(zip(op.results, results))
            for value in _read_by(op):
                waiting[value] -= 1
                if not waiting[value]:
                    del held[value]

    def _checked(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """The feeds in the inputs' order. A function's may be left out, and a node's subgraphs may read more."""
        if not isinstance(self._source, NodeProto):
            _require_known("input", feeds, self.input_names)
        missing = [name for name in self.input_names if name not in feeds]
        if missing and not isinstance(self._source, FunctionProto):
            raise ValueError(f"input '{missing[0]}' is missing")
        names = [name for name in dict.fromkeys([*self.input_names, *feeds]) if name in feeds]
        return {name: _input_array(name, feeds[name], self._types.get(name, TypeProto())) for name in names}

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
        builder = Builder(Block(), Settings())
        tracer = _Tracer(builder, self._opsets, self._operators)
        with builder.node(()):
            tracer.values.update({value: _traced(held[value]) for value in _read_by(op)})
        tracer.trace(op)
        interpreter = Interpreter()
        for step in builder.block.ops:
            interpreter.run(step)
        return [_concrete(tracer.values[result], interpreter.arrays) for result in op.results]


class _Container(NamedTuple):
    """A value that is no tensor, as the arrays that hold it."""

    type: ValueType
    parts: list[Any]


def _traced(value: Any) -> Value:
    if isinstance(value, _Container):
        return assemble(value.type, map(constant, value.parts))
    return constant(value)


def _concrete(value: Value, arrays: Mapping[SSAValue, Any]) -> Any:
    if isinstance(value, Tensor):
        return arrays[value.value]
    return _Container(value.type, [arrays[part.value] for part in value.parts()])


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


def _require_known(kind: str, names: Iterable[str], known: Sequence[str] | set[str]) -> None:
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"there is no {kind} named '{unknown[0]}'; {suggest(unknown[0], known) or 'there are none'}")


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


def describe(value: Any) -> str:
    """A value's type and range, such as `f32[2,3] in [-1.5, 2], 1 NaN`."""
    if isinstance(value, _Container):
        return str(value.type)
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
