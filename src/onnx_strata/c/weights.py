"""Spells the constants: as literals in either C file, or as a binary file for the assembler."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from onnx_strata.c.storage import to_memory
from onnx_strata.c.text import WIDTH, c_type, comment, literal, pointer_to, stored_type, string_literal
from onnx_strata.dialects import loop
from onnx_strata.dialects.constants import Constant
from onnx_strata.dialects.diagnostics import CompileError
from onnx_strata.dialects.dtypes import C64, C128, F32, F64, STRING, U8, U16
from onnx_strata.dialects.settings import Settings
from onnx_strata.passes.loop.liveness import arena_alignment, byte_size

INLINE_LIMIT = 2_000_000
"""Bytes. Literals cost a C compiler about a second and 100 MB for each megabyte."""

_INCBIN = """\
#ifdef __APPLE__
__asm__(".const_data\\n.balign 64\\n.private_extern _{symbol}\\n_{symbol}:\\n" {directive} "\\n.text");
#else
__asm__(".pushsection .rodata\\n.balign 64\\n.globl {symbol}\\n.hidden {symbol}\\n{symbol}:\\n"
        {directive} "\\n.popsection");
#endif
extern const unsigned char {symbol}[] __attribute__((visibility("hidden")));"""


def weight_bytes(weights: Sequence[loop.WeightOp], settings: Settings) -> int:
    return sum(byte_size(weight.type, settings) for weight in weights)


def weights_mode(weights: Sequence[loop.WeightOp], settings: Settings) -> str:
    if settings.weights != "auto":
        return settings.weights
    return "inline" if weight_bytes(weights, settings) <= INLINE_LIMIT else "incbin"


@dataclass
class Weights:
    names: dict[str, str] = field(default_factory=dict)
    """The C expression for each weight."""
    declarations: list[str] = field(default_factory=list)
    """What stands in the main C file."""
    definitions: list[str] = field(default_factory=list)
    """What stands in a C file of its own."""
    binary: bytearray | None = None


def spell_weights(weights: Sequence[loop.WeightOp], prefix: str, stem: str, settings: Settings) -> Weights:
    mode, spelt = weights_mode(weights, settings), Weights()
    if mode == "incbin":
        return _as_binary(weights, f"{prefix}_weights", f"{stem}_weights.bin", settings)
    aligned = f" __attribute__((aligned({arena_alignment(settings)})))" * (settings.machine.lanes > 1)
    for weight in weights:
        name, items = f"{prefix}_{weight.buffer}", _items(weight.constant, settings) or ["0"]
        spelt.names[weight.buffer] = pointer_to(name, weight.type.dtype)
        element = "uint8_t" if weight.type.dtype is STRING else stored_type(weight.type.dtype)
        head = f"const {element} {name}[{len(items)}]"
        body = [f"{head}{aligned} = {{ /* {weight.type} */", *_rows(items), "};"]
        if mode == "inline":
            spelt.declarations += ["static " + body[0], *body[1:]]
        else:
            spelt.declarations.append(f"extern {head};")
            spelt.definitions += body
    return spelt


def _memory(constant: Constant, settings: Settings) -> Any:
    try:
        return to_memory(constant.array, constant.dtype, settings.max_string)
    except ValueError as error:
        raise CompileError(f"a constant cannot be stored: {error}") from error


def _items(constant: Constant, settings: Settings) -> list[str]:
    """The literals of its array, which for the types that C lacks are bits, bytes or parts."""
    dtype = constant.dtype
    if dtype.is_storage_only or dtype is STRING:
        dtype = U16 if dtype.bits == 16 else U8
    dtype = {C64: F32, C128: F64}.get(dtype, dtype)
    return [literal(value, dtype) for value in _memory(constant, settings).view(dtype.numpy).tolist()]


def _rows(items: Sequence[str]) -> Iterator[str]:
    count = max((WIDTH - 4) // (max(map(len, items)) + 2), 1)
    for start in range(0, len(items), count):
        yield f"    {', '.join(items[start : start + count])},"


def _as_binary(weights: Sequence[loop.WeightOp], symbol: str, file: str, settings: Settings) -> Weights:
    spelt, binary = Weights(), bytearray()
    for weight in weights:
        binary += bytes(-len(binary) % arena_alignment(settings))
        spelt.names[weight.buffer] = f"(const {c_type(weight.type.dtype)} *)(const void *)({symbol} + {len(binary)})"
        binary += _memory(weight.constant, settings).data
    spelt.binary = binary
    # The checksum changes this file whenever the weights change, so that a build sees it.
    spelt.declarations = comment(
        [f"{len(binary)} bytes of weights, little-endian, sha256 {hashlib.sha256(binary).hexdigest()}"]
    )
    directive = string_literal(b".incbin " + string_literal(file.encode()).encode())
    spelt.declarations += _INCBIN.format(symbol=symbol, directive=directive).splitlines()
    return spelt
