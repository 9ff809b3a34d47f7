"""Which outputs of a model depend on random draws, so that no other runtime can give their values."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from onnx_strata.dialects.core import GraphOp, constant_of, graph_of, name_of, returned
from onnx_strata.dialects.onnx import FUNCTION_BODY, OnnxOp, is_op
from onnx_strata.passes.formulas.numeric.draws import RANDOM_OPERATORS

_DROPOUT_WITHOUT_IS_TEST = 7


def drawn_values(module: ModuleOp, feeds: Mapping[str, Any]) -> set[str]:
    """The names of those values and outputs of an `onnx`-level module. The feeds may switch a Dropout on or off."""
    graph, drawn = graph_of(module), set[SSAValue]()
    for op in graph.block.ops:
        if any(_draws(inner, feeds) or not drawn.isdisjoint(inner.operands) for inner in op.walk()):
            drawn.update(op.results)
    outputs = {name for name, value in zip(graph.output_names, returned(graph.block)) if value in drawn}
    return outputs | set(map(name_of, drawn))


def _draws(op: Operation, feeds: Mapping[str, Any]) -> bool:
    if not (isinstance(op, OnnxOp) and is_op(op, "Dropout")):
        return is_op(op, *RANDOM_OPERATORS)
    if op.opset() < _DROPOUT_WITHOUT_IS_TEST:
        return not op.attr("is_test")
    ratio, training = [*op.inputs, None, None][1:3]
    return training is not None and not any(_is_zero(value, feeds) for value in (ratio, training) if value is not None)


def _is_zero(value: SSAValue, feeds: Mapping[str, Any]) -> bool:
    """Whether it is known to be: as a constant, as a fed input, or as either passed to a function."""
    owner, array = value.owner, constant_of(value)
    if isinstance(owner, Block):
        parent = owner.parent_op()
        if isinstance(parent, OnnxOp) and FUNCTION_BODY in parent.blocks:
            return _is_zero(parent.operands[owner.args.index(value)], feeds)
        array = feeds.get(name_of(value)) if isinstance(parent, GraphOp) else None
    elif isinstance(owner, OnnxOp) and is_op(owner, "Constant"):
        array = owner.attr("value", owner.attr("value_float"))
    return array is not None and not np.any(array)
