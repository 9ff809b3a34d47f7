"""The primitives on strings, in Python. `runtime_c/strings.h` has each as `strata_NAME`.

A string is UTF-8 without NUL. While one is put together byte by byte, Python holds its loose bytes as surrogates.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from onnx_strata.dialects.dtypes import I32, INDEX, STRING, U8, DType


def encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def decoded(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def concat(a: str, b: str) -> str:
    return decoded(encoded(a) + encoded(b))


STRING_FUNCTIONS: dict[str, tuple[Callable[..., Any], tuple[DType, ...], DType]] = {
    "length": (lambda text: len(encoded(text)), (STRING,), I32),
    "byte": (lambda text, i: encoded(text)[i] if 0 <= i < len(encoded(text)) else 0, (STRING, INDEX), U8),
    "char": (lambda byte: decoded(bytes([byte]).strip(b"\0")), (U8,), STRING),
    "concat": (concat, (STRING, STRING), STRING),
}
"""By name: the function on single elements, its operands' types, and its result's."""
