"""Rewrites a model's products of bytes as uint8 by uint8, which ONNX Runtime computes exactly on every processor.

With AVX2 and no VNNI, it adds pairs of uint8 by int8 products in 16 bits, where they saturate. Moving an operand and
its zero point by the same amount changes no result. The amounts are computed in the graph, since an operand may be an
input, and its type may be unknown until a function is called.
"""

from __future__ import annotations

from collections.abc import Iterator
from copy import deepcopy
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from onnx_strata.dialects.onnx_protos import with_subgraphs
from onnx_strata.reading.additions import opset_of


class _Product(NamedTuple):
    operands: dict[int, int]
    """The position of each operand's zero point, by its own."""
    result_zero_point: int | None = None


_QLINEAR = _Product({0: 2, 3: 5}, 7)
_PRODUCTS = {
    ("", "MatMulInteger"): _Product({0: 2, 1: 3}),
    ("", "ConvInteger"): _Product({0: 2, 1: 3}),
    ("", "QLinearMatMul"): _QLINEAR,
    ("", "QLinearConv"): _QLINEAR,
    ("com.microsoft", "QLinearConv"): _QLINEAR,
    ("com.microsoft", "QGemm"): _Product({0: 2, 3: 5}, 8),
    ("com.microsoft", "MatMulIntegerToFloat"): _Product({0: 4, 1: 5}),
    ("com.microsoft", "DynamicQuantizeMatMul"): _Product({1: 3}),
    ("com.microsoft", "DynamicQuantizeLSTM"): _Product({1: 9, 2: 11}),
    ("com.microsoft", "QAttention"): _Product({0: 6, 1: 7}),
}
_FIRST_WITH_FLOAT8 = 21


def with_unsigned_products(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy that computes the same, or the model itself if it has no such product."""
    if not any(_product(node) for body in with_subgraphs([model.graph, *model.functions]) for node in body.node):
        return model
    copy, numbers = deepcopy(model), count()
    opset = opset_of(copy) or 13
    owners: list[onnx.ModelProto | onnx.FunctionProto] = [copy, *copy.functions]
    for owner in owners:
        if not any(each.domain in ("", "ai.onnx") for each in owner.opset_import):
            owner.opset_import.append(helper.make_opsetid("", opset))
    for body in reversed(with_subgraphs([copy.graph, *copy.functions])):  # a rebuilt list holds copies of its nodes
        rewriter = _Rewriter(numbers, opset)
        for node in body.node:
            rewriter.add(node)
        del body.node[:]
        body.node.extend(rewriter.nodes)
    return copy


def _product(node: onnx.NodeProto) -> _Product | None:
    return _PRODUCTS.get((node.domain.removeprefix("ai.onnx"), node.op_type))


class _Rewriter:
    """Collects a body's new nodes. They compute in float32, which every opset has, and which holds bytes exactly."""

    def __init__(self, numbers: Iterator[int], opset: int) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._numbers, self._opset = numbers, opset

    def add(self, node: onnx.NodeProto) -> None:
        if not (product := _product(node)):
            self.nodes.append(node)
            return
        for operand, zero_point in product.operands.items():
            node.input.extend([""] * (zero_point + 1 - len(node.input)))
            node.input[operand], node.input[zero_point] = self._unsigned(node.input[operand], node.input[zero_point])
        position = product.result_zero_point
        if position is not None and any(node.input[position : position + 1]):
            self._add_quantising(node, position)
        else:
            self.nodes.append(node)

    def _unsigned(self, operand: str, zero_point: str) -> list[str]:
        """Both as uint8, less the lowest of their elements if that is negative."""
        zero = self._constant(0)
        floats = [self._float(operand), self._float(zero_point) if zero_point else zero]
        lowest = self._node("Min", zero, *(self._node("ReduceMin", each, keepdims=0) for each in floats))
        return [self._uint8(each, lowest) for each in floats]

    def _add_quantising(self, node: onnx.NodeProto, position: int) -> None:
        """The result becomes uint8 too, at the same distance from both ends of its range, and is then turned back."""
        one, zero_point, result = self._constant(1), node.input[position], node.output[0]
        lowest = self._float(self._node("QuantizeLinear", self._constant(-512), one, zero_point))
        node.input[position], node.output[0] = self._uint8(self._float(zero_point), lowest), self._name()
        self.nodes.append(node)
        steps = self._node("DequantizeLinear", node.output[0], one, node.input[position])
        self.nodes.append(helper.make_node("QuantizeLinear", [steps, one, zero_point], [result]))

    def _float(self, value: str) -> str:
        if self._opset >= _FIRST_WITH_FLOAT8:  # this refuses a float8, which the casts would turn into other numbers
            value = self._node("BitwiseOr", value, value)
        return self._node("Cast", value, to=TensorProto.FLOAT)

    def _uint8(self, value: str, lowest: str) -> str:
        return self._node("Cast", self._node("Sub", value, lowest), to=TensorProto.UINT8)

    def _constant(self, number: float) -> str:
        return self._node("Constant", value=numpy_helper.from_array(np.array(number, np.float32)))

    def _node(self, op_type: str, *operands: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(op_type, operands, [name := self._name()], **attributes))
        return name

    def _name(self) -> str:
        return f"strata.unsigned.{next(self._numbers)}"
