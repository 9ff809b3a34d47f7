"""Adds nodes to a copy of a model, while its own nodes keep the numbers that messages know them by."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

import onnx
from onnx import numpy_helper

from onnx_strata.dialects.onnx_protos import stored_tensors, values_read, with_subgraphs
from onnx_strata.reading.model_file import ModelFile

_IR_WITH_CONSTANTS = 4
"""Before this IR version, every initializer had to be an input as well."""


def opset_of(model: onnx.ModelProto) -> int:
    """That of ONNX's own operators; 0 if it has none."""
    return max((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), default=0)


class Additions:
    """A new node of the main graph has the number of the node that it serves."""

    def __init__(self, model: ModelFile) -> None:
        self.model, self.proto = model, deepcopy(model.proto)
        self.proto.ir_version = max(self.proto.ir_version, _IR_WITH_CONSTANTS)
        self.positions = list(model.positions or range(len(self.proto.graph.node)))
        self.names: set[str] = set()
        for graph in with_subgraphs([self.proto.graph]):
            self.names |= {*stored_tensors(graph), *(each.name for each in graph.input)}
            self.names |= {name for node in graph.node for name in node.output}

    def fresh(self, stem: str) -> str:
        candidates = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(1)))
        self.names.add(name := next(each for each in candidates if each not in self.names))
        return name

    def constant(self, graph: onnx.GraphProto, array: Any, stem: str) -> str:
        graph.initializer.append(numpy_helper.from_array(array, name := self.fresh(stem)))
        return name

    def append(self, node: onnx.NodeProto, served: int) -> None:
        """`served` is a place among the main graph's nodes."""
        self.proto.graph.node.append(node)
        self.positions.append(self.positions[served] if self.positions else 0)

    def replace_constants(self, graph: onnx.GraphProto, makers: Mapping[str, Sequence[onnx.NodeProto]]) -> None:
        """Each of these constants is computed by its nodes, which stand before the first node that needs it."""
        if not makers:
            return
        lists: Sequence[Any] = graph.initializer, graph.input
        for values in lists:
            for n in reversed([n for n, each in enumerate(values) if each.name in makers]):
                del values[n]
        is_main, waiting, nodes, positions = graph is self.proto.graph, dict(makers), list[onnx.NodeProto](), []
        for n, node in enumerate(graph.node):
            if makers.keys().isdisjoint(node.output):
                own = [*(new for name in values_read(node) for new in waiting.pop(name, ())), node]
                nodes += map(deepcopy, own)
                positions += [self.positions[n] if is_main else 0] * len(own)
        del graph.node[:]
        graph.node.extend(nodes)
        if is_main:
            self.positions = positions

    def finished(self) -> ModelFile:
        return replace(self.model, proto=deepcopy(self.proto), positions=self.positions)  # which frees what was deleted
