"""Turns a model into a module of the `onnx` dialect."""

from __future__ import annotations

import math
from collections import ChainMap
from pathlib import Path
from typing import Any

import onnx
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

from onnx_strata.dialects import dtypes, index
from onnx_strata.dialects.core import MODEL, GraphOp, hint, set_module_entry
from onnx_strata.dialects.diagnostics import CompileError
from onnx_strata.dialects.expr import Dim
from onnx_strata.dialects.onnx import OPSETS, OnnxOp, newest_opset
from onnx_strata.dialects.onnx_protos import NodeReader, imported_opsets, stored_tensors
from onnx_strata.dialects.settings import Settings
from onnx_strata.dialects.types import UNKNOWN, TensorType, ValueType
from onnx_strata.model_file import ModelFile

UNNAMED = "?"
"""How the symbol of a dimension that has no name starts."""


def import_model(model: ModelFile, settings: Settings) -> ModuleOp:
    """The model as written. Its open dimensions are symbols without bounds, and only its inputs have types so far."""
    proto, graph, opsets = model.proto, model.proto.graph, imported_opsets(model.proto) or {"": 1}
    stored = stored_tensors(graph)
    inputs = [value for value in graph.input if value.name not in stored]
    names = [value.name for value in inputs]
    if twice := [name for n, name in enumerate(names) if name in names[:n]]:
        raise CompileError(f"two inputs are named '{twice[0]}'")
    block = Block(arg_types=[_input_type(value) for value in inputs])
    for name, argument in zip(names, block.args):
        argument.name_hint = hint(name)
    NodeReader(opsets, proto.functions).read_graph(graph, block, ChainMap(dict(zip(names, block.args))))
    for domain in {op.domain for op in block.walk() if isinstance(op, OnnxOp)} & {"", "ai.onnx.ml"}:
        if not 1 <= opsets.get(domain, 1) <= newest_opset(domain):
            raise CompileError(
                f"its opset is {opsets[domain]}, and opsets from 1 to {newest_opset(domain)} are supported"
            )
    module = ModuleOp([GraphOp(block, names, [value.name for value in graph.output])])
    settings.store(module)
    set_module_entry(module, OPSETS, {domain or "ai.onnx": version for domain, version in opsets.items()})
    set_module_entry(module, MODEL, _description(model))
    return module


def _declared_dims(value: onnx.ValueInfoProto) -> list[int | str]:
    """Numbers and names. Exporters write an open extent without a name as nothing, as -1 or as "?"."""
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param.strip("?")
        for dim in value.type.tensor_type.shape.dim
    ]


def _input_type(value: onnx.ValueInfoProto) -> ValueType:
    if not value.type.HasField("tensor_type"):
        raise CompileError(f"input '{value.name}' is no tensor")
    try:
        dtype = dtypes.from_onnx(value.type.tensor_type.elem_type)
    except CompileError as error:
        raise CompileError(f"input '{value.name}': {error.message}") from error
    if not value.type.tensor_type.HasField("shape"):
        return UNKNOWN
    shape: list[Dim] = [
        dim if isinstance(dim, int) else index.symbol(dim or f"{UNNAMED}{value.name}.{axis}", 0, math.inf)
        for axis, dim in enumerate(_declared_dims(value))
    ]
    return TensorType.of(dtype, shape)


def _description(model: ModelFile) -> dict[str, Any]:
    proto, graph = model.proto, model.proto.graph
    entries = {
        "file": Path(model.path).name.encode(errors="replace").decode(),
        "sha256": model.sha256,
        "graph": graph.name,
        "producer": proto.producer_name,
        "producer_version": proto.producer_version,
        "metadata": {entry.key: entry.value for entry in proto.metadata_props},
        "unranked_inputs": {
            value.name: value.type.tensor_type.elem_type
            for value in graph.input
            if value.type.HasField("tensor_type") and not value.type.tensor_type.HasField("shape")
        },
        "output_shapes": {v.name: _declared_dims(v) for v in graph.output if v.type.tensor_type.HasField("shape")},
    }
    return {key: value for key, value in entries.items() if value}
