"""Shrinks a model to a few nodes on which a command still fails."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple, TypeVar

import onnx
from onnx import ModelProto, NodeProto, helper

from onnx_strata.dialects import index
from onnx_strata.dialects.core import graph_of, name_of
from onnx_strata.dialects.diagnostics import CompileError
from onnx_strata.dialects.onnx_protos import graph_inputs, in_order, stored_tensors, values_read
from onnx_strata.dialects.settings import Settings
from onnx_strata.dialects.types import TensorType, dims_of
from onnx_strata.opt.failing_command import FailingCommand
from onnx_strata.passes.onnx.infer_types import infer_types
from onnx_strata.reading.declared_types import describe_inferred, type_proto
from onnx_strata.reading.importer import import_model
from onnx_strata.reading.model_file import ModelFile

T = TypeVar("T")


class Cut(NamedTuple):
    """A part of a model: its nodes by position, its outputs, and the inputs that stay even if nothing reads them."""

    nodes: tuple[int, ...]
    outputs: tuple[str, ...]
    inputs: tuple[str, ...]


def reduce_model(model: ModelProto, command: str, log: Callable[[str], None] = lambda _: None) -> ModelProto:
    """A part of `model` on which the shell command fails in the same way. `{}` in it stands for the model's file."""
    with tempfile.TemporaryDirectory(prefix="onnx-strata-") as folder:
        test = FailingCommand(command, model, Path(folder, "candidate.onnx"))
        log(f"the command fails with status {test.failure.status}: {test.failure.message or 'no message'}")
        must_be_valid, fewest = _is_valid(model), len(model.graph.node)

        def fails(candidate: ModelProto) -> bool:
            nonlocal fewest
            if (must_be_valid and not _is_valid(candidate)) or not test.fails_alike(candidate):
                return False
            if len(candidate.graph.node) < fewest:
                fewest = len(candidate.graph.node)
                log(f"run {test.runs}: {fewest} of {len(model.graph.node)} nodes left")
            return True

        smallest = reduce_while(model, fails)
    log(f"reduced {len(model.graph.node)} nodes to {len(smallest.graph.node)} in {test.runs} runs")
    return smallest


def reduce_while(
    model: ModelProto, fails: Callable[[ModelProto], bool], types: Mapping[str, onnx.TypeProto] | None = None
) -> ModelProto:
    """A part of `model` that still `fails`. With `types`, it is cut only at those values."""
    cutter, smallest = Cutter(model, types), model

    @cache
    def cut_fails(cut: Cut) -> bool:
        nonlocal smallest
        if not cut.outputs or not fails(candidate := cutter.model(cut)):
            return False
        smallest = candidate
        return True

    cut = _shrink(cutter.whole(), lambda c: c.nodes, cutter.with_nodes, cut_fails)
    cut = _shrink(cut, lambda c: c.outputs, lambda c, kept: c._replace(outputs=kept), cut_fails)
    _shrink(cut, lambda c: c.inputs, lambda c, kept: c._replace(inputs=kept), cut_fails)
    return smallest


def _shrink(
    cut: Cut,
    items: Callable[[Cut], tuple[T, ...]],
    keeping: Callable[[Cut, tuple[T, ...]], Cut],
    fails: Callable[[Cut], bool],
) -> Cut:
    """Drops halves of the items, then quarters, and so on until no single one can go.

    Each item that matters costs at most two runs per halving.
    """
    size = len(items(cut))
    while items(cut):
        size, before = (min(size, len(items(cut))) + 1) // 2, items(cut)
        for start in reversed(range(0, len(before), size)):
            dropped = set(before[start : start + size])
            candidate = keeping(cut, tuple(item for item in items(cut) if item not in dropped))
            if len(items(candidate)) < len(items(cut)) and fails(candidate):
                cut = candidate
        if size == 1 and items(cut) == before:
            break
    return cut


class Cutter:
    """Makes models of some of a model's nodes. A value whose node is gone becomes an input."""

    def __init__(self, model: ModelProto, types: Mapping[str, onnx.TypeProto] | None = None) -> None:
        self._model, graph = model, model.graph
        self._nodes = list(graph.node)
        with suppress(CompileError):  # a cycle may be the very failure
            self._nodes = [graph.node[position] for position in in_order(graph.node)]
        self._reads = [[name for name in values_read(node) if name] for node in self._nodes]
        self._producers = {name: n for n, node in enumerate(self._nodes) for name in node.output if name}
        self._declared = {value.name: value for value in (*graph.value_info, *graph.output, *graph.input)}
        self._types = _value_types(model) if types is None else types

    def whole(self) -> Cut:
        graph = self._model.graph
        outputs, inputs = (tuple(value.name for value in values) for values in (graph.output, graph_inputs(graph)))
        return Cut(tuple(range(len(self._nodes))), outputs, inputs)

    def with_nodes(self, cut: Cut, nodes: Iterable[int]) -> Cut:
        """These nodes, and those whose results cannot be inputs for want of a type. Loose ends become outputs."""
        kept = set(pending := list(nodes))
        for position in pending:
            needed = {self._producers.get(name) for name in self._reads[position] if name not in self._types}
            pending += (added := [each for each in needed if each is not None and each not in kept])
            kept.update(added)
        read = {name for position in kept for name in self._reads[position]}
        outputs = [name for name in cut.outputs if name not in self._producers or self._producers[name] in kept]
        for position in sorted(kept):
            loose = [name for name in self._nodes[position].output if name and name not in read]
            outputs += [name for name in loose if name in self._types] or loose
        return Cut(tuple(sorted(kept)), tuple(dict.fromkeys(outputs)), cut.inputs)

    def model(self, cut: Cut) -> ModelProto:
        source, nodes = self._model.graph, [self._nodes[position] for position in cut.nodes]
        made = {name for node in nodes for name in node.output}
        used = [*cut.inputs, *(name for position in cut.nodes for name in self._reads[position]), *cut.outputs]
        outside = dict.fromkeys(name for name in used if name not in made)
        listed, inner = {value.name for value in source.input}, made.difference(cut.outputs)
        fields = {field.name: value for field, value in self._model.ListFields() if field.name != "graph"}
        model = ModelProto(**{**fields, "functions": _called(nodes, self._model.functions)})
        graph = model.graph
        graph.name = source.name
        graph.node.extend(nodes)
        graph.input.extend(value for value in source.input if value.name in outside)
        graph.input.extend(self._port(name) for name in outside if name in self._producers and name not in listed)
        graph.output.extend(map(self._port, cut.outputs))
        graph.initializer.extend(each for each in source.initializer if each.name in outside)
        graph.sparse_initializer.extend(each for each in source.sparse_initializer if each.values.name in outside)
        graph.value_info.extend(value for value in source.value_info if value.name in inner)
        return model

    def _port(self, name: str) -> onnx.ValueInfoProto:
        if name in self._types:
            return helper.make_value_info(name, self._types[name])
        return self._declared.get(name, onnx.ValueInfoProto(name=name))


def _called(nodes: Iterable[NodeProto], functions: Sequence[onnx.FunctionProto]) -> list[onnx.FunctionProto]:
    pending, called = list(nodes), set()
    for node in pending:
        pending += [inner for attribute in node.attribute for inner in attribute.g.node]
        if (key := (node.domain, node.op_type)) not in called:
            called.add(key)
            pending += [inner for each in functions if (each.domain, each.name) == key for inner in each.node]
    return [each for each in functions if (each.domain, each.name) in called]


def _is_valid(model: ModelProto) -> bool:
    try:
        onnx.checker.check_model(model)
    except onnx.checker.ValidationError:
        return False
    return True


def _value_types(model: ModelProto) -> dict[str, onnx.TypeProto]:
    """The types that are complete enough for an input. The formulas see through shape chains, where ONNX stops."""
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    stored = stored_tensors(model.graph)
    types = {
        value.name: value.type
        for value in (*model.graph.value_info, *model.graph.output)
        if value.name not in stored
        and value.type.WhichOneof("value")
        and (value.type.tensor_type.HasField("shape") or not value.type.HasField("tensor_type"))
    }
    with suppress(Exception):  # a fault in import or in a formula may be the very failure
        module = import_model(ModelFile(model), Settings())
        infer_types(module, failed=lambda _: None)
        block = graph_of(module).block
        named = set(index.symbols(dims_of(block.arg_types)))
        for value in (result for op in block.ops for result in op.results if isinstance(result.type, TensorType)):
            types[name_of(value)] = type_proto(describe_inferred(value.type, named))
    return types
