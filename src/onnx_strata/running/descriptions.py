"""What a session tells of its model, under the names that ONNX Runtime uses."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import TensorProto
from xdsl.dialects.builtin import ModuleOp

from onnx_strata.c.interface import Argument
from onnx_strata.dialects.core import MODEL, module_entry
from onnx_strata.dialects.types import MapType, OptionalType, SequenceType, TensorType, ValueType


@dataclass(frozen=True)
class PortInfo:
    """An input or an output. An extent that varies is given by its name."""

    name: str
    shape: list[int | str]
    dtype: np.dtype[Any]
    type: str = ""
    """Such as `tensor(float)`."""


@dataclass(frozen=True)
class ModelMetadata:
    """What the model's file says of itself."""

    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def describe_port(argument: Argument) -> PortInfo:
    name, own = argument.port
    shape = [dim if isinstance(dim, int) else dim.name if dim.op == "symbol" else str(dim) for dim in own.dims]
    return PortInfo(name, shape, argument.data.dtype.numpy, _spell_type(own))


def describe_model(module: ModuleOp) -> ModelMetadata:
    model = module_entry(module, MODEL)
    return ModelMetadata(
        producer_name=model.get("producer", ""),
        graph_name=model.get("graph", ""),
        domain=model.get("domain", ""),
        description=model.get("doc", ""),
        graph_description=model.get("graph_doc", ""),
        version=model.get("model_version", 0),
        custom_metadata_map=dict(model.get("metadata", {})),
    )


def _spell_type(own: ValueType) -> str:
    if isinstance(own, SequenceType):
        return f"seq({_spell_type(own.element)})"
    if isinstance(own, OptionalType):
        return f"optional({_spell_type(own.element)})"
    if isinstance(own, MapType):
        key = "string" if any(isinstance(key, str) for key in own.keys) else "int64"
        one = f"map({key},{_spell_type(own.element)})"
        return f"seq({one})" if len(own.dims) > 1 else one
    assert isinstance(own, TensorType)
    return f"tensor({TensorProto.DataType.Name(own.dtype.onnx).lower()})"
