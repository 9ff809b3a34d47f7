"""ONNX's types, as the IR remembers them from a file and as export writes them.

A file can declare what the IR's own types cannot hold, such as a tensor of unknown rank. A description is that
declaration as plain values: `"f32"`, `{f32 = [1, "n"]}`, `{sequence = "f32"}`, `{map = ["i64", "f32"]}`, or `""`.
"""

from __future__ import annotations

from collections.abc import Container
from typing import Any

from onnx import TypeProto, helper
from xdsl.ir import Attribute

from onnx_strata.dialects import dtypes, index
from onnx_strata.dialects.diagnostics import CompileError
from onnx_strata.dialects.expr import Dim, Expr
from onnx_strata.dialects.types import UNKNOWN, UNNAMED, MapType, OptionalType, SequenceType, TensorType, ValueType


def declared_dims(declared: TypeProto) -> list[int | str]:
    """Numbers and names. Exporters write an open extent without a name as nothing, as -1 or as "?"."""
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else _name(dim.dim_param)
        for dim in declared.tensor_type.shape.dim
    ]


def _name(written: str) -> str:
    return "" if written.strip() in ("", "-1", "*") else written.strip("?")


def declared_type(declared: TypeProto, name: str, capacity: int = 0, rank: int | None = None) -> ValueType:
    """The IR's type for the value `name`. With `rank`, a tensor that declares no shape has that many open extents."""
    kind = declared.WhichOneof("value")
    if kind in ("sequence_type", "optional_type"):
        inner = declared_type(getattr(declared, kind).elem_type, name, capacity, rank)
        if kind == "optional_type" and isinstance(inner, TensorType | SequenceType):
            return OptionalType(inner)
        if isinstance(inner, TensorType):
            return SequenceType.of(inner, capacity)
        if inner == UNKNOWN:
            return UNKNOWN
    if kind != "tensor_type":
        raise CompileError("its type is no tensor, sequence of tensors, or optional of those")
    dtype = dtypes.from_onnx(declared.tensor_type.elem_type)
    if rank is None and not declared.tensor_type.HasField("shape"):
        return UNKNOWN
    extents = enumerate(declared_dims(declared) or [""] * (rank or 0))
    return TensorType.of(
        dtype, [n if isinstance(n, int) else index.symbol(n or f"{UNNAMED}{name}.{d}") for d, n in extents]
    )


def describe(declared: TypeProto, with_shape: bool = True) -> Any:
    kind = declared.WhichOneof("value")
    if kind == "tensor_type" and declared.tensor_type.elem_type:
        name = dtypes.from_onnx(declared.tensor_type.elem_type).name
        return {name: declared_dims(declared)} if with_shape and declared.tensor_type.HasField("shape") else name
    if kind in ("sequence_type", "optional_type"):
        return {kind.removesuffix("_type"): describe(getattr(declared, kind).elem_type)}
    if kind == "map_type":
        return {"map": [dtypes.from_onnx(declared.map_type.key_type).name, describe(declared.map_type.value_type)]}
    return ""


def describe_inferred(own: Attribute, named: Container[Expr]) -> Any:
    """The description of an IR type. An open extent keeps its name if it is one of the symbols in `named`."""

    def extent(dim: Dim) -> int | str:
        if isinstance(dim, int):
            return dim
        return dim.name if dim in named and not dim.name.startswith(UNNAMED) else ""

    if isinstance(own, TensorType):
        return {own.dtype.name: [extent(dim) for dim in own.shape]}
    if isinstance(own, SequenceType):
        regular = all(isinstance(dim, int) or dim in named for dim in own.dims) and own.capacity
        return {"sequence": describe_inferred(own.element, named) if regular else own.element.dtype.name}
    if isinstance(own, OptionalType):
        return {"optional": describe_inferred(own.element, named)}
    if isinstance(own, MapType):
        key = dtypes.STRING if any(isinstance(key, str) for key in own.keys) else dtypes.I64
        one = {"map": [key.name, own.element.dtype.name]}
        return {"sequence": one} if len(own.dims) > 1 else one
    return ""


def type_proto(description: Any) -> TypeProto:
    if not description:
        return TypeProto()
    if isinstance(description, str):
        return helper.make_tensor_type_proto(dtypes.BY_NAME[description].onnx, None)
    ((kind, inner),) = description.items()
    if kind == "sequence":
        return helper.make_sequence_type_proto(type_proto(inner))
    if kind == "optional":
        return helper.make_optional_type_proto(type_proto(inner))
    if kind == "map":
        return helper.make_map_type_proto(dtypes.BY_NAME[inner[0]].onnx, type_proto(inner[1]))
    return helper.make_tensor_type_proto(dtypes.BY_NAME[kind].onnx, [None if dim == "" else dim for dim in inner])
