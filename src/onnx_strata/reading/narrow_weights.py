"""`--quantize-weights`: stores a model's weights in a narrow type, with the nodes that turn them back into floats.

The result is an ordinary model, so it is also what `--verify` compares with and what `--emit=onnx` writes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from onnx_strata.dialects.dtypes import F16, I4
from onnx_strata.dialects.onnx_protos import with_subgraphs
from onnx_strata.reading.additions import Additions, opset_of
from onnx_strata.reading.model_file import ModelFile

_SMALLEST = 1024
"""Elements. A smaller weight is not worth the error."""
_BLOCKS = (32, 48, 40, 24, 16)
"""How many int4 weights may share a scale, the best first."""
_CONTRIB = "com.microsoft"
_FIRST_OPSETS = {"int8": 13, "int4": 21}
"""Before these, only ONNX Runtime's own DequantizeLinear takes that type with a scale for each slice."""


class _Axes(NamedTuple):
    """Of a weight: the one along which a layer's results lie, and the innermost of those that it sums over."""

    channel: int
    depth: int


def _axes_in(node: onnx.NodeProto, position: int, rank: int) -> _Axes | None:
    """None unless that operand is the node's weight."""
    given = {each.name: helper.get_attribute_value(each) for each in node.attribute if each.type != each.GRAPH}
    match node.op_type if node.domain in ("", "ai.onnx") else "", position:
        case "Conv", 1:
            return _Axes(0, 1)
        case "ConvTranspose", 1:
            return _Axes(1, 0)
        case "Gemm", 1:
            return _Axes(0, 1) if given.get("transB") else _Axes(1, 0)
        case "MatMul", 1:
            return _Axes(rank - 1, rank - 2)
        case ("MatMul", 0) | ("LSTM" | "GRU" | "RNN", 1 | 2):
            return _Axes(rank - 2, rank - 1)
        case "Gather", 0 if not given.get("axis"):
            return _Axes(0, rank - 1)
    return None


def _weight_axes(name: str, rank: int, readers: Mapping[str, Sequence[onnx.NodeProto]]) -> Iterator[_Axes]:
    """For each use of a value as a weight, also behind an Identity or a Transpose."""
    for node in readers[name]:
        if node.op_type in ("Identity", "Transpose"):
            usual = range(rank) if node.op_type == "Identity" else range(rank)[::-1]
            order = next((each.ints for each in node.attribute if each.name == "perm"), usual)
            if sorted(order) == list(range(rank)):
                yield from (_Axes(order[a], order[b]) for a, b in _weight_axes(node.output[0], rank, readers))
        elif axes := _axes_in(node, list(node.input).index(name), rank):
            yield axes


def with_narrow_weights(model: ModelFile, kind: str) -> ModelFile:
    """`kind` is float16, int8 or int4. Weights that are not finite in it stay as they are."""
    additions = Additions(model)
    bodies = list(with_subgraphs([additions.proto.graph]))
    readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
    for node in (node for body in bodies for node in body.node):
        for name in dict.fromkeys(node.input):
            readers[name].append(node)
    count = 0
    for graph in reversed(bodies):  # inner ones first, since a rebuilt list holds copies of its nodes
        decoders = {}
        for name, tensor in list(_constants(graph)):
            is_wide = tensor.data_type == TensorProto.FLOAT or (
                tensor.data_type == TensorProto.FLOAT16 and kind != "float16"
            )
            rank, is_large = len(tensor.dims), np.prod(tensor.dims) >= _SMALLEST
            if is_wide and rank > 1 and is_large and (axes := next(_weight_axes(name, rank, readers), None)):
                weights = numpy_helper.to_array(tensor)
                if np.abs(weights).max() <= np.finfo(np.float16 if kind == "float16" else np.float32).max:
                    decoders[name] = _Encoder(additions, graph, name).encode(weights, axes, kind)
        additions.replace_constants(graph, decoders)
        count += len(decoders)
    if not count:
        return replace(
            model, notes=[*model.notes, f"--quantize-weights found no float weight of {_SMALLEST} elements or more"]
        )
    return additions.finished()


def _constants(graph: onnx.GraphProto) -> Iterator[tuple[str, TensorProto]]:
    yield from ((tensor.name, tensor) for tensor in graph.initializer)
    for node in graph.node:
        if node.op_type == "Constant":
            yield from ((node.output[0], each.t) for each in node.attribute if each.name == "value")


class _Encoder:
    """Makes the constants of one weight, and the chain of nodes from those to a value of its name."""

    def __init__(self, additions: Additions, graph: onnx.GraphProto, name: str) -> None:
        self.additions, self.graph, self.name = additions, graph, name
        self.nodes: list[onnx.NodeProto] = []

    def encode(self, weights: Any, axes: _Axes, kind: str) -> list[onnx.NodeProto]:
        block = next((size for size in _BLOCKS if weights.shape[axes.depth] % size == 0), None)
        if kind == "float16":
            self._add("Cast", self._constant(weights.astype(np.float16), "float16"), to=TensorProto.FLOAT)
        elif kind == "int4" and block:
            self._in_blocks(weights.astype(np.float32), axes, block)
        else:
            self._by_channel(weights.astype(np.float32), axes.channel)
        if weights.dtype == F16.numpy:
            self._add("Cast", self.nodes[-1].output[0], to=TensorProto.FLOAT16)
        self.nodes[-1].output[0] = self.name
        return self.nodes

    def _by_channel(self, weights: Any, axis: int) -> None:
        others = tuple(n for n in range(weights.ndim) if n != axis)
        scales = _usable(np.abs(weights).max(others, keepdims=True) / 127)
        self._dequantize("int8", np.rint(weights / scales).clip(-127, 127).astype(np.int8), scales, axis)

    def _in_blocks(self, weights: Any, axes: _Axes, size: int) -> None:
        """The weight of a block that is farthest from zero becomes -8, so that all 16 codes are of use."""
        order = [axes.channel, *(n for n in range(weights.ndim) if n not in axes), axes.depth]
        blocks = (moved := weights.transpose(order)).reshape(-1, size)
        scales = _usable(np.take_along_axis(blocks, np.abs(blocks).argmax(1)[:, None], 1) / -8)
        codes = np.rint(blocks / scales).clip(-8, 7).astype(np.int8).astype(I4.numpy)
        value = self._dequantize("int4", codes, scales, 0)
        value = self._add("Reshape", value, self._constant(np.array(moved.shape, np.int64), "shape"))
        if order != sorted(order):
            self._add("Transpose", value, perm=np.argsort(order).tolist())

    def _dequantize(self, kind: str, codes: Any, scales: Any, axis: int) -> str:
        proto = self.additions.proto
        domain = "" if opset_of(proto) >= _FIRST_OPSETS[kind] else _CONTRIB
        if domain and all(each.domain != domain for each in proto.opset_import):
            proto.opset_import.append(helper.make_opsetid(domain, 1))
        operands = self._constant(codes, kind), self._constant(scales.reshape(-1), "scale")
        return self._add("DequantizeLinear", *operands, axis=axis, domain=domain)

    def _constant(self, array: Any, role: str) -> str:
        return self.additions.constant(self.graph, array, f"{self.name}_{role}")

    def _add(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        result = self.additions.fresh(f"{self.name}_{op_type}")
        self.nodes.append(helper.make_node(op_type, inputs, [result], **attributes))
        return result


def _usable(scales: Any) -> Any:
    """Any scale will do for weights that are all zero, or as good as that."""
    return np.where(np.abs(scales) < np.finfo(np.float32).tiny, np.float32(1), scales)
