"""Conversions between element types."""

from __future__ import annotations

import ml_dtypes
from onnx import TensorProto

from onnx_strata.dialects import dtypes
from onnx_strata.dialects.diagnostics import CompileError
from onnx_strata.dialects.dtypes import BOOL, C64, F32, F64, I64, STRING, U8, U32, U64, DType
from onnx_strata.dialects.expr import Expr
from onnx_strata.dialects.scalar import bitcast
from onnx_strata.passes.formulas.language import Tensor, cast, clamp, elementwise, is_infinite, is_nan, primitive, where
from onnx_strata.passes.formulas.operands import chosen, require_choice
from onnx_strata.passes.formulas.registry import lowers
from onnx_strata.passes.formulas.text.conversion import from_text, to_text

_E8M0 = dtypes.from_onnx(TensorProto.FLOAT8E8M0)
_ROUNDING = {"up": (1 << 52) - 1, "nearest": 1 << 51, "down": 0}
"""What is added to a double's bits, so that the carry rounds its exponent."""


def convert_element(x: Expr, dtype: DType, saturate: int = 1, round_mode: str = "up") -> Expr:
    """A number as Cast converts it. `saturate` applies to the float8 types, and `round_mode` to float8e8m0."""
    if x.dtype is dtype is _E8M0:
        return x
    if dtype is _E8M0:
        return _power_of_two(x, saturate, round_mode)
    if saturate and dtype.is_float and dtype.bits == 8:
        largest = float(ml_dtypes.finfo(dtype.numpy).max)
        x = clamp(x if x.dtype is F64 else cast(x, F32), -largest, largest)
    if x.dtype.is_float and dtype.is_packed and dtype.is_integer:  # undefined out of range; ml_dtypes gives 0
        x, (lowest, highest) = cast(x, x.dtype.widened), dtype.limits
        x = where((x > lowest - 1) & (x < highest + 1), x, 0)
    return cast(x, dtype)


def _power_of_two(x: Expr, saturate: int, round_mode: str) -> Expr:
    """The magnitude of x as float8e8m0. It goes through a double, in which the smallest one is a normal number."""
    magnitude = abs(cast(x, F64))
    bits = bitcast(clamp(magnitude, 2.0**-127, 2.0**127), I64) + _ROUNDING[round_mode]
    is_number = ~is_nan(magnitude) if saturate else (magnitude >= 2.0**-127) & (magnitude <= 2.0**127)
    return bitcast(cast(where(is_number, (bits >> 52) - (1023 - 127), 255), U8), _E8M0)


def convert(x: Tensor, dtype: DType, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """A tensor as Cast converts it."""
    if x.dtype is dtype and not dtype.is_storage_only:
        return x
    if dtype is STRING:
        return to_text(x)
    if x.dtype is STRING:
        x = from_text(x, F64 if dtype.is_float else dtype)
    return elementwise(lambda v: convert_element(v, dtype, saturate, round_mode), x)


def _named_type(to: int | str) -> DType:
    """Opset 1 spells the type's name, and later ones give its number."""
    return dtypes.from_onnx(chosen("to", to, dict(TensorProto.DataType.items())) if isinstance(to, str) else to)


@lowers("Cast", widen=False)
def cast_to(x: Tensor, *, to: int | str, saturate: int = 1, round_mode: str = "up", opset: int) -> Tensor:
    """A float that an integer type cannot hold gives some value of that type, as the specification allows."""
    dtype = _named_type(to)
    require_choice("round_mode", round_mode, _ROUNDING)
    if opset < 24 and dtype.name.endswith("fnuz") and x.dtype.is_float:  # these had no saturation of infinities
        x = elementwise(lambda v: where(is_infinite(v), float("nan"), v), x.astype(x.dtype.widened))
    return convert(x, dtype, saturate, round_mode)


@lowers("CastLike", widen=False)
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up", opset: int) -> Tensor:
    return cast_to(x, to=like.dtype.onnx, saturate=saturate, round_mode=round_mode, opset=opset)


def _reinterpret(x: Expr, dtype: DType) -> Expr:
    if x.dtype is C64:
        real, imag = (cast(bitcast(primitive(part)(x), U32), U64) for part in ("real", "imag"))
        return bitcast(real | imag << 32, dtype)
    if dtype is C64:
        bits = bitcast(x, U64)
        return primitive("complex")(*(bitcast(cast(half, U32), F32) for half in (bits, bits >> 32)))
    return cast(bitcast(x, U8), BOOL) if dtype is BOOL else bitcast(x, dtype)


@lowers("BitCast", widen=False)
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    """As a bool, every byte but zero becomes 1."""
    dtype = dtypes.from_onnx(to)
    if x.dtype.bits != dtype.bits:
        raise CompileError(f"{x.dtype} and {dtype} differ in width", help="use Cast to convert the values")
    return x if x.dtype is dtype else elementwise(lambda v: _reinterpret(v, dtype), x)
