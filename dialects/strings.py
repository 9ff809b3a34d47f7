"""The primitives on strings, in Python. `runtime_c/strings.h` has each as `strata_NAME`.

A string is UTF-8 without NUL. While one is put together byte by byte, Python holds its loose bytes as surrogates.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any

from onnx_strata.dialects.dtypes import BOOL, F64, I32, INDEX, STRING, U8, U64, DType
from onnx_strata.dialects.opcodes import Op

_INTEGER = re.compile(r"\s*([-+]?)0*(\d+)", re.ASCII)
_FLOAT = re.compile(r"\s*([-+]?(?!0x)(?:inf|nan|(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?))", re.ASCII | re.IGNORECASE)


def encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def decoded(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def concat(a: str, b: str) -> str:
    return decoded(encoded(a) + encoded(b))


def _float_text(x: float) -> str:
    return "NaN" if math.isnan(x) else f"{x:.8g}".replace("inf", "INF")


def _parse_float(text: str) -> float:
    return float(match[1]) if (match := _FLOAT.match(text)) else 0.0


def _leading_integer(text: str) -> int | None:
    match = _INTEGER.match(text)
    return int(match[1] + match[2]) if match and len(match[2]) <= 20 and int(match[2]) < 1 << 64 else None


def _is_integer(text: str, signed: bool) -> bool:
    n = _leading_integer(text)
    return n is not None and (not signed or -(1 << 63) <= n < 1 << 63)


STRING_FUNCTIONS: dict[Op, tuple[Callable[..., Any], tuple[DType, ...], DType]] = {
    "length": (lambda text: len(encoded(text)), (STRING,), I32),
    "byte": (lambda text, i: encoded(text)[i] if 0 <= i < len(encoded(text)) else 0, (STRING, INDEX), U8),
    "char": (lambda byte: decoded(bytes([byte]).strip(b"\0")), (U8,), STRING),
    "concat": (concat, (STRING, STRING), STRING),
    "substring": (lambda text, i, j: decoded(encoded(text)[max(i, 0) : max(j, 0)]), (STRING, INDEX, INDEX), STRING),
    "digits": (str, (U64,), STRING),
    "float_text": (_float_text, (F64,), STRING),
    "float_width": (lambda x: len(_float_text(x)), (F64,), I32),
    "is_float": (lambda text: bool(_FLOAT.match(text)), (STRING,), BOOL),
    "parse_float": (_parse_float, (STRING,), F64),
    "is_integer": (_is_integer, (STRING, BOOL), BOOL),
    "parse_integer": (lambda text: (_leading_integer(text) or 0) % (1 << 64), (STRING,), U64),
}
"""By name: the function on single elements, its operands' types, and its result's."""
