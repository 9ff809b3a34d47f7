"""`--keep-last`: cuts outputs down to their last step along an axis. The passes then compute no more than that."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from onnx import helper

from onnx_strata.dialects.diagnostics import CompileError, require_known
from onnx_strata.dialects.onnx_protos import with_subgraphs
from onnx_strata.reading.additions import Additions, opset_of
from onnx_strata.reading.model_file import ModelFile

_BOUNDS_AS_INPUTS = 10
"""The opset from which Slice takes them so."""


def with_last_steps(model: ModelFile, axes: Mapping[str, int], states: Collection[str]) -> ModelFile:
    additions = Additions(model)
    graph, opset = additions.proto.graph, opset_of(additions.proto)
    require_known("output", axes, [value.name for value in graph.output])
    if not opset:
        additions.proto.opset_import.append(helper.make_opsetid("", opset := _BOUNDS_AS_INPUTS))
    for name, axis in axes.items():
        maker = next((n for n, node in enumerate(graph.node) if name in node.output), None)
        if maker is None or name in states:
            cause = "no node computes it" if maker is None else "it is a state"
            raise CompileError(f"--keep-last cannot cut output '{name}', since {cause}", help="leave it out")
        for value in (value for value in graph.output if value.name == name):
            dims = value.type.tensor_type.shape.dim
            if value.type.tensor_type.HasField("shape"):
                if not -len(dims) <= axis < len(dims):
                    raise CompileError(f"--keep-last names axis {axis} of output '{name}', which has {len(dims)} axes")
                dims[axis].Clear()
                axis %= len(dims)
        whole = additions.fresh(f"{name}_whole")
        for body in with_subgraphs([graph]):
            for names in (names for node in body.node for names in (node.input, node.output)):
                names[:] = [whole if each == name else each for each in names]
            for value in (*body.value_info, *(() if body is graph else body.output)):
                value.name = whole if value.name == name else value.name
        bounds: dict[str, Any] = {"starts": [-1], "ends": [np.iinfo(np.int64).max], "axes": [axis]}
        if opset < _BOUNDS_AS_INPUTS:
            additions.append(helper.make_node("Slice", [whole], [name], **bounds), maker)
        else:
            inputs = [additions.constant(graph, np.array(each), f"{name}_{role}") for role, each in bounds.items()]
            additions.append(helper.make_node("Slice", [whole, *inputs], [name]), maker)
    return additions.finished()
