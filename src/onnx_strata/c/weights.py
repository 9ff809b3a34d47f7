"""Spells the constants: as literals in either C file, or as a binary file for the assembler."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from onnx_strata.c.text import WIDTH, c_type, comment, literal, string_literal
from onnx_strata.dialects import loop
from onnx_strata.dialects.constants import Constant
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
        name = spelt.names[weight.buffer] = f"{prefix}_{weight.buffer}"
        head = f"const {c_type(weight.type.dtype)} {name}[{max(weight.constant.array.size, 1)}]"
        body = [f"{head}{aligned} = {{ /* {weight.type} */", *_rows(weight.constant), "};"]
        if mode == "inline":
            spelt.declarations += ["static " + body[0], *body[1:]]
        else:
            spelt.declarations.append(f"extern {head};")
            spelt.definitions += body
    return spelt


def _rows(constant: Constant) -> Iterator[str]:
    items = [literal(value, constant.dtype) for value in constant.array.ravel().tolist()] or ["0"]
    count = max((WIDTH - 4) // (max(map(len, items)) + 2), 1)
    for start in range(0, len(items), count):
        yield f"    {', '.join(items[start : start + count])},"


def _as_binary(weights: Sequence[loop.WeightOp], symbol: str, file: str, settings: Settings) -> Weights:
    spelt, binary = Weights(), bytearray()
    for weight in weights:
        binary += bytes(-len(binary) % arena_alignment(settings))
        spelt.names[weight.buffer] = f"(const {c_type(weight.type.dtype)} *)(const void *)({symbol} + {len(binary)})"
        binary += weight.constant.data()
    spelt.binary = binary
    # The checksum changes this file whenever the weights change, so that a build sees it.
    spelt.declarations = comment(
        [f"{len(binary)} bytes of weights, little-endian, sha256 {hashlib.sha256(binary).hexdigest()}"]
    )
    directive = string_literal(b".incbin " + string_literal(file.encode()).encode())
    spelt.declarations += _INCBIN.format(symbol=symbol, directive=directive).splitlines()
    return spelt
