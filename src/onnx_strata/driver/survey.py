"""`onnx-compile --check`: everything in a model that cannot be compiled, where compiling stops at the first."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import onnx
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from onnx_strata.dialects import dtypes, index
from onnx_strata.dialects.core import GraphOp, declared_shapes, graph_of, name_of, nodes_of, returned
from onnx_strata.dialects.diagnostics import CompileError, InvalidShapeError, NeedsValueError
from onnx_strata.dialects.expr import Dim
from onnx_strata.dialects.onnx import FUNCTION_BODY, OnnxOp, opsets_of
from onnx_strata.dialects.onnx_protos import graph_inputs, with_subgraphs
from onnx_strata.dialects.settings import Settings
from onnx_strata.dialects.types import UNKNOWN, UNNAMED, TensorType
from onnx_strata.driver.pass_manager import PassManager
from onnx_strata.driver.plugin_loader import load_installed_formulas
from onnx_strata.driver.preparation import prepare
from onnx_strata.passes.base import erase_dead
from onnx_strata.passes.formulas.branches import has_several_ranks
from onnx_strata.passes.formulas.builder import Builder
from onnx_strata.passes.formulas.language import Value
from onnx_strata.passes.formulas.tracer import Tracer, is_supported
from onnx_strata.passes.formulas.values import argument
from onnx_strata.passes.onnx.lower_to_tensor import LowerToTensor
from onnx_strata.passes.pipeline import default_pipeline
from onnx_strata.passes.tensor.streaming.fit_ram_limit import FitRamLimit
from onnx_strata.passes.tensor_sizes import too_large
from onnx_strata.reading.declared_types import declared_dims, declared_type
from onnx_strata.reading.importer import import_model
from onnx_strata.reading.input_shapes import Extent, close_input_shapes, open_dimensions, set_input_shapes
from onnx_strata.reading.model_file import ModelFile


class Survey(NamedTuple):
    faults: list[CompileError]
    notes: list[str]


def survey(
    model: ModelFile,
    settings: Settings,
    dims: Mapping[str, Extent] | None = None,
    input_shapes: Mapping[str, Sequence[Extent]] | None = None,
) -> Survey:
    """Runs every formula that it can on its operands' types. No loop is scheduled, and no C is written."""
    readable, refused = _without_refused_inputs(model)
    faults = list(refused.values())
    try:
        module = import_model(readable, settings)
    except CompileError as error:
        return Survey([*faults, error], ["the graph cannot be read, so its nodes are not checked"])
    load_installed_formulas(module)
    set_input_shapes(module, dims, input_shapes)
    notes = close_input_shapes(module)
    faults += _shape_faults(graph_of(module), refused)
    surveyor = _Surveyor(module, readable.proto)
    faults += surveyor.faults()
    notes += surveyor.notes()
    if faults:
        return Survey(faults, notes)
    faults, later = _lowered(model, settings, dims, input_shapes)
    return Survey(faults, notes + later)


def _without_refused_inputs(model: ModelFile) -> tuple[ModelFile, dict[str, CompileError]]:
    """The model with a tensor of unknown rank for each input whose type is refused, and those refusals by name."""
    refused = {}
    for value in graph_inputs(model.proto.graph):
        try:
            declared_type(value.type.map_type.value_type if value.type.HasField("map_type") else value.type, value.name)
        except CompileError as error:
            refused[value.name] = CompileError(f"input '{value.name}': {error.message}")
    if not refused:
        return model, refused
    copy = deepcopy(model.proto)
    for value in copy.graph.input:
        if value.name in refused:
            value.type.CopyFrom(onnx.helper.make_tensor_type_proto(dtypes.F32.onnx, None))
    return replace(model, proto=copy), refused


def _shape_faults(graph: GraphOp, refused: Mapping[str, CompileError]) -> Iterator[CompileError]:
    yield from open_dimensions(graph)
    for name, own in graph.inputs:
        if own == UNKNOWN and name not in refused:
            yield CompileError(f"input '{name}' has no shape", help=f"give it one with --input-shape={name}=...")


def _lowered(model: ModelFile, settings: Settings, *shapes: Any) -> Survey:
    """What only folding, the outputs' declared shapes or the tensors' sizes bring to light."""
    passes = default_pipeline(settings.machine)
    names = [each.name for each in passes]
    start, end = names.index(LowerToTensor.name) + 1, names.index(FitRamLimit.name)
    lowering = PassManager(passes[:start])
    try:
        lowering.run(module := prepare(model, settings, *shapes)[0])
        if too_large(graph_of(module)):  # it may never be stored
            PassManager(passes[start:end]).run(module)
    except CompileError as error:
        return Survey([error], [])
    return Survey(list(filter(None, [too_large(graph_of(module))])), lowering.notes)


class _HiddenError(CompileError):
    """A node cannot be judged, since a fault elsewhere hides what it reads."""


class _Surveyor(Tracer):
    """Goes on past a fault, with the types that ONNX infers or the file declares for the node's results.

    A block raises its first fault once all its nodes are tried, and the others travel with that. So where a formula
    makes a run-time error of an invalid branch, they are no faults, as in compiling.
    """

    def __init__(self, module: ModuleOp, proto: onnx.ModelProto) -> None:
        super().__init__(Builder(Block(), Settings.of(module)), opsets_of(module))
        self.builder.declared = declared_shapes(module)
        self._unchecked: set[Operation] = set()
        self._graph, self._proto = graph_of(module), proto
        self._companions: dict[CompileError, list[CompileError]] = {}
        self._deferred: list[CompileError] = []
        """The faults that a formula has turned into run-time errors."""
        self._certain: list[CompileError] = []
        """The refusals of an attribute's text, which hold whatever the shapes are."""
        self._entered: set[Block] = set()
        self._assumed: set[SSAValue] = set()
        """The values that stand in for those of a failed node, and all that is computed from them."""
        erase_dead(pruned := module.clone())
        self._live = set(nodes_of(pruned.walk()))
        self._has_open_inputs = any(index.largest(n) == float("inf") for _, own in self._graph.inputs for n in own.dims)

    def faults(self) -> list[CompileError]:
        """In the order of the nodes."""
        for value, (name, own) in zip(self._graph.block.args, self._graph.inputs):
            if own != UNKNOWN:
                self.values[value] = argument(self.builder, own, name)
        found = self._try_block(self._graph.block) + self._certain
        outputs = map(self.values.get, returned(self._graph.block))
        found += [y.refusal for y in outputs if has_several_ranks(y) and not self._has_open_inputs]
        ops = [op for op in self._graph.walk() if isinstance(op, OnnxOp)]
        found += [self._at(op, self._unsupported()) for op in ops if not is_supported(op, op.opset(self.opsets))]
        places = {self._label(op): position for position, op in enumerate(ops)}
        unique = {str(error): error for error in found if not isinstance(error, _HiddenError)}
        self._deferred = [error for error in self._companions if error.message and str(error) not in unique]
        return sorted(unique.values(), key=lambda error: places.get(error.node, len(ops)))

    def notes(self) -> list[str]:
        notes = [f"{error.node}: a run that gets here returns an error: {error.message}" for error in self._deferred]
        if count := len(self._unchecked):
            notes.append(
                f"the faults above hide the operands of {count} node{'s' * (count > 1)}, "
                "whose types and attribute values are not checked"
            )
        return list(dict.fromkeys(notes))

    def trace_block(self, block: Block, arguments: Sequence[Value]) -> list[Value]:
        if block.parent is None:  # a schema's function body, whose faults are those of its node
            return super().trace_block(block, arguments)
        self.values.update(zip(block.args, arguments, strict=True))
        if found := self._try_block(block):
            self._companions[found[0]] = found[1:]
            raise found[0]
        if not all(value in self.values for value in returned(block)):
            raise _HiddenError("")
        return [self.values[value] for value in returned(block)]

    def _try_block(self, block: Block) -> list[CompileError]:
        self._entered.add(block)
        found = []
        for op in list(block.ops)[:-1]:
            if isinstance(op, OnnxOp):
                found += self._try_node(op)
            else:
                self.trace(op)
        return found

    def _try_node(self, op: OnnxOp) -> list[CompileError]:
        is_assumed = any(value in self._assumed for inner in op.walk() for value in inner.operands)
        if is_assumed:
            self._assumed.update(op.results, *(block.args for block in op.blocks.values()))
        found = self._attempt(op)
        if not found:
            return []
        if is_assumed and isinstance(found[0], NeedsValueError):  # the real operand may be a constant
            self._unchecked.add(op)
            found[0] = _HiddenError("")
        found += self._further_attributes(op, found[0])
        for block in op.blocks.values():
            if block not in self._entered:
                with self.builder.scratch():
                    found += [error for error in self._try_block(block) if not isinstance(error, InvalidShapeError)]
        for result in op.results:
            self.values.pop(result, None)
            if own := self._expected_type(name_of(result)):
                self.values[result] = argument(self.builder, own)
                self._assumed.add(result)
        return found

    def _attempt(self, op: OnnxOp) -> list[CompileError]:
        opset = op.opset(self.opsets)
        if not is_supported(op, opset):
            return [self._at(op, self._unsupported())]
        if FUNCTION_BODY not in op.blocks and (fault := op.schema_fault(opset)):
            return [self._at(op, CompileError(fault))]
        if not all(value in self.values for value in op.operands):
            self._unchecked.add(op)
            return [_HiddenError("")]
        outer = self.builder.bounded
        self.builder.bounded = not self._has_open_inputs and self._live.issuperset(op.nodes)
        try:
            self.trace(op)
        except CompileError as error:
            return [error, *self._companions.pop(error, ())]
        finally:
            self.builder.bounded = outer
        return []

    def _further_attributes(self, op: OnnxOp, error: CompileError) -> list[CompileError]:
        """A formula stops at the first attribute that it refuses, so the node is tried again without that one."""
        written, found = dict(op.attributes), []
        while name := self._blamed(op, error):
            found.append(error)
            if isinstance(op.attr(name), str):
                self._certain.append(error)
            del op.attributes[name]
            error = next(iter(self._attempt(op)), _HiddenError(""))
        op.attributes = written
        return found[1:]

    def _blamed(self, op: OnnxOp, error: CompileError) -> str:
        """The node's attribute that the error mentions, by its name or by its text; or ""."""
        words = set(re.findall(r"\w+", error.message)) if error.node == self._label(op) else set()
        quoted = [
            name for name in op.written if isinstance(text := op.attr(name), str) and f"'{text}'" in error.message
        ]
        return next(iter([name for name in op.written if name in words] or quoted), "")

    def _label(self, op: OnnxOp) -> str:
        return op.nodes[0].label(f", opset {op.opset(self.opsets)}") if op.nodes else ""

    def _at(self, op: OnnxOp, error: CompileError) -> CompileError:
        error.node = self._label(op)
        return error

    @staticmethod
    def _unsupported() -> CompileError:
        return CompileError("the operator is not supported", help="give it a formula in a plugin")

    def _expected_type(self, name: str) -> TensorType | None:
        """ONNX's word on a value's type, where each extent is a number or a dimension of an input."""
        declared = self._inferred.get(name)
        if declared is None or not declared.tensor_type.HasField("shape"):
            return None
        extents = declared_dims(declared)
        with suppress(KeyError, CompileError):
            shape = [n if isinstance(n, int) else self._dimensions[n] for n in extents]
            return TensorType.of(dtypes.from_onnx(declared.tensor_type.elem_type), shape)
        return None

    @cached_property
    def _dimensions(self) -> dict[str, Dim]:
        pairs = zip(graph_inputs(self._proto.graph), self._graph.inputs)
        named = {name: dim for value, port in pairs for name, dim in zip(declared_dims(value.type), port.type.dims)}
        return {name: dim for name, dim in named.items() if isinstance(name, str) and name.strip(UNNAMED)}

    @cached_property
    def _inferred(self) -> dict[str, onnx.TypeProto]:
        """By name. One that two subgraphs give different types is left out."""
        model = self._proto
        with suppress(Exception):  # inference refuses an invalid model with errors of many classes
            model = onnx.shape_inference.infer_shapes(model)
        types: dict[str, onnx.TypeProto] = {}
        for graph in with_subgraphs([model.graph]):
            for name, own in {value.name: value.type for value in (*graph.output, *graph.value_info)}.items():
                types[name] = own if types.get(name, own) == own else onnx.TypeProto()
        return types
