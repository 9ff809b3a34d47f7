"""Element types: every one that ONNX defines, the index type, and vectors of them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike
from onnx import TensorProto, helper

from onnx_strata.dialects.diagnostics import CompileError

Kind = Literal["float", "int", "uint", "bool", "index", "complex", "string"]


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """An element type. Each exists once, so compare with `is`."""

    name: str
    kind: Kind
    bits: int
    onnx: int
    lanes: int = 1

    def __repr__(self) -> str:
        return self.name

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        return helper.tensor_dtype_to_np_dtype(self.onnx)

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @property
    def is_packed(self) -> bool:
        """Whether elements share bytes, as in ONNX's `raw_data`."""
        return 0 < self.bits < 8

    @property
    def is_storage_only(self) -> bool:
        """Whether C has no arithmetic on it: values are only moved, selected and cast."""
        return self.is_packed or (self.is_float and self.bits < 32)

    @property
    def widened(self) -> DType:
        """The type that arithmetic on this one is done in."""
        if not self.is_storage_only:
            return self
        return (F32 if self.is_float else I8 if self.kind == "int" else U8).vector(self.lanes)

    @cached_property
    def limits(self) -> tuple[Any, Any]:
        """The lowest and the highest value."""
        if self.kind == "int":
            return -(1 << self.bits - 1), (1 << self.bits - 1) - 1
        if self.kind == "uint":
            return 0, (1 << self.bits) - 1
        return (0, 1) if self.kind == "bool" else (-math.inf, math.inf)

    @property
    def element(self) -> DType:
        return self if self.lanes == 1 else BY_NAME[self.name.rpartition("x")[0]]

    def vector(self, lanes: int) -> DType:
        return self.element if lanes == 1 else _vector(self.element, lanes)


@cache
def _vector(element: DType, lanes: int) -> DType:
    return DType(f"{element.name}x{lanes}", element.kind, element.bits, element.onnx, lanes)


BY_NAME: dict[str, DType] = {}


def _define(name: str, kind: Kind, bits: int, onnx: str) -> DType:
    BY_NAME[name] = DType(name, kind, bits, TensorProto.DataType.Value(onnx))
    return BY_NAME[name]


BOOL = _define("bool", "bool", 8, "BOOL")
I2, I4, I8, I16, I32, I64 = (_define(f"i{bits}", "int", bits, f"INT{bits}") for bits in (2, 4, 8, 16, 32, 64))
U2, U4, U8, U16, U32, U64 = (_define(f"u{bits}", "uint", bits, f"UINT{bits}") for bits in (2, 4, 8, 16, 32, 64))
F64 = _define("f64", "float", 64, "DOUBLE")
F32 = _define("f32", "float", 32, "FLOAT")
F16 = _define("f16", "float", 16, "FLOAT16")
BF16 = _define("bf16", "float", 16, "BFLOAT16")
for _format in ("8e4m3fn", "8e4m3fnuz", "8e5m2", "8e5m2fnuz", "8e8m0", "6e2m3", "6e3m2", "4e2m1"):
    _define(f"f{_format}", "float", int(_format[0]), f"FLOAT{_format.upper()}")
C64 = _define("c64", "complex", 64, "COMPLEX64")
C128 = _define("c128", "complex", 128, "COMPLEX128")
STRING = _define("string", "string", 0, "STRING")

_BY_ONNX = {dtype.onnx: dtype for dtype in BY_NAME.values()}
_BY_NUMPY = {dtype.numpy: dtype for dtype in BY_NAME.values()}

INDEX = _define("index", "index", 64, "INT64")
"""Mathematical integers: extents, loop counters and addresses."""


def from_onnx(code: int) -> DType:
    """The type with this `TensorProto.DataType` number."""
    if code not in _BY_ONNX:
        raise CompileError(f"{code} is no ONNX element type")
    return _BY_ONNX[code]


def from_numpy(dtype: DTypeLike) -> DType:
    return STRING if np.dtype(dtype).kind in "OSU" else _BY_NUMPY[np.dtype(dtype)]


def from_name(name: str) -> DType | None:
    """The type spelt `f32` or `f32x16`."""
    element, _, lanes = name.rpartition("x")
    if element in BY_NAME and lanes.isdigit():
        return BY_NAME[element].vector(int(lanes))
    return BY_NAME.get(name)
