"""DequantizePacked: the block formats of GGUF files. Each is a formula for element j of one block."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from onnx_strata.dialects.dtypes import BF16, F16, F32, F64, I8, I32, U16
from onnx_strata.dialects.expr import Dim, Expr
from onnx_strata.dialects.scalar import bitcast, const
from onnx_strata.passes.formulas.language import (
    Tensor,
    cast,
    compute,
    constant,
    equal,
    maximum,
    minimum,
    require,
    size,
    where,
)
from onnx_strata.passes.formulas.operands import chosen, require_shape
from onnx_strata.passes.formulas.quantized.packing import bit_field
from onnx_strata.passes.formulas.registry import lowers

_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_TWICE_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


class _Block(NamedTuple):
    """One block of the payload. Offsets count bytes from its start, and integers come as int32."""

    payload: Tensor
    start: Expr

    def word(self, offset: Dim, length: int = 1) -> Expr:
        """`length` bytes, little-endian."""
        parts = (cast(self.payload.at(self.start + offset + n), I32) << 8 * n for n in range(length))
        return reduce(Expr.__or__, parts)

    def signed(self, offset: Dim) -> Expr:
        return cast(bitcast(self.payload.at(self.start + offset), I8), I32)

    def half(self, offset: int) -> Expr:
        return _half(self.word(offset, 2))

    def code(self, offset: Dim, j: Dim, bits: int, run: int = 1) -> Expr:
        """Code j of an array in which each `run` bytes hold `run` codes in their lowest bits, then `run` more above."""
        planes = 8 // bits
        return bit_field(self.word(offset + j // (run * planes) * run + j % run), j // run % planes * bits, bits)


def _half(bits: Expr) -> Expr:
    return cast(bitcast(cast(bits, U16), F16), F32)


def _times(scale: Expr, *factors: Expr) -> Expr:
    """The product in float32, from left to right."""
    return reduce(lambda product, factor: product * cast(factor, F32), factors, scale)


def _listed(values: Sequence[int], position: Expr) -> Expr:
    return constant(values, I8)[position]


def _grid(name: str, row: Expr, column: Expr) -> Expr:
    """An entry of one of the specification's codebooks, which the onnx package ships as packed indices."""
    from onnx.reference.ops._gguf_codebooks import CODEBOOKS  # slow to import, and seldom needed

    width, values, bits, text = CODEBOOKS[f"{name}_grid"]
    stream = np.unpackbits(np.frombuffer(bytes.fromhex(text), np.uint8), bitorder="little")
    indices = stream.reshape(-1, width, bits) @ (1 << np.arange(bits))
    return constant(np.take(values, indices), I8)[row, column]


def _five_bits(b: _Block, offset: int, j: Expr) -> Expr:
    return b.code(offset, j, 1) << 4 | b.code(offset + 4, j, 4, 16)


def _q2_k(b: _Block, j: Expr) -> Expr:
    scale, least = (b.code(j // 16, half, 4) for half in (0, 1))
    return _times(b.half(80), scale, b.code(16, j, 2, 32)) - _times(b.half(82), least)


def _q3_k(b: _Block, j: Expr) -> Expr:
    scale = b.code(104, j // 16, 2, 4) << 4 | b.code(96, j // 16, 4, 8)
    return _times(b.half(108), scale - 32, (b.code(0, j, 1, 32) << 2 | b.code(32, j, 2, 32)) - 4)


def _affine_k(b: _Block, j: Expr, code: Expr) -> Expr:
    """Eight scales and minima of six bits. The last four of each keep their top bits above the first four."""

    def six_bits(which: int) -> Expr:
        first, last = b.word(4 + 4 * which + j // 32 % 4), b.code(12 + j // 32 % 4, which, 4)
        return where(j < 128, first & 63, first >> 6 << 4 | last)

    return _times(b.half(0), six_bits(0), code) - _times(b.half(2), six_bits(1))


def _q6_k(b: _Block, j: Expr) -> Expr:
    return _times(b.half(208), b.signed(192 + j // 16), (b.code(128, j, 2, 32) << 4 | b.code(0, j, 4, 64)) - 32)


def _iq4_xs(b: _Block, j: Expr) -> Expr:
    scale = b.code(2, j // 32, 2) << 4 | b.code(4, j // 32, 4)
    return _times(b.half(0), scale - 32, _listed(_NONLINEAR, b.code(8, j, 4, 16)))


def _even_sign(seven: Expr, j: Expr) -> Expr:
    """The sign bit of element j, where seven of each eight are stored and the last makes their count even."""
    parity = reduce(lambda bits, shift: bits ^ bits >> shift, (4, 2, 1), seven) & 1
    return bit_field(parity << 7 | seven, j % 8, 1)


def _signed_entry(b: _Block, scale: Expr, unit: float, entry: Expr, sign: Expr) -> Expr:
    return _times(b.half(0) * (cast(scale, F32) + 0.5) * unit, entry, 1 - 2 * sign)


def _xxs(b: _Block, j: Expr, offset: Expr, unit: float, entry: Expr) -> Expr:
    """The word at `offset` holds the signs of 32 elements, and their scale above them."""
    word = b.word(offset, 4)
    return _signed_entry(b, bit_field(word, 28, 4), unit, entry, _even_sign(bit_field(word, j // 8 % 4 * 7, 7), j))


def _iq2_xxs(b: _Block, j: Expr) -> Expr:
    group = 2 + j // 32 * 8
    return _xxs(b, j, group + 4, 0.25, _grid("iq2xxs", b.word(group + j // 8 % 4), j % 8))


def _iq3_xxs(b: _Block, j: Expr) -> Expr:
    return _xxs(b, j, 66 + j // 32 * 4, 0.5, _grid("iq3xxs", b.word(2 + j // 4), j % 4))


def _iq2_xs(b: _Block, j: Expr) -> Expr:
    word = b.word(2 + j // 8 * 2, 2)
    return _signed_entry(b, b.code(66, j // 16, 4), 0.25, _grid("iq2xs", word & 511, j % 8), _even_sign(word >> 9, j))


def _iq2_s(b: _Block, j: Expr) -> Expr:
    row = b.code(66, j // 8, 2) << 8 | b.word(2 + j // 8)
    return _signed_entry(b, b.code(74, j // 16, 4), 0.25, _grid("iq2s", row, j % 8), b.code(34, j, 1))


def _iq3_s(b: _Block, j: Expr) -> Expr:
    row = b.code(66, j // 4, 1) << 8 | b.word(2 + j // 4)
    return _signed_entry(b, b.code(106, j // 32, 4), 2, _grid("iq3s", row, j % 4), b.code(74, j, 1))


def _shifted_ternary(d: Expr, scale: Expr, row: Expr, lower: Expr, j: Expr) -> Expr:
    return _times(d, 2 * scale + 1, cast(_grid("iq1s", row, j % 8), F32) + cast(1 - 2 * lower, F32) * 0.125)


def _iq1_s(b: _Block, j: Expr) -> Expr:
    word = b.word(34 + j // 32 * 2, 2)
    row = bit_field(word, j // 8 % 4 * 3, 3) << 8 | b.word(2 + j // 8)
    return _shifted_ternary(b.half(0), bit_field(word, 12, 3), row, word >> 15, j)


def _iq1_m(b: _Block, j: Expr) -> Expr:
    """The block's own scale is spread over the top nibbles of the four words of scales."""
    d = _half(reduce(Expr.__or__, (b.code(49 + 2 * n, 1, 4) << 4 * n for n in range(4))))
    scale, high = bit_field(b.word(48 + j // 64 * 2, 2), j // 16 % 4 * 3, 3), b.code(32, j // 8, 4)
    return _shifted_ternary(d, scale, (high & 7) << 8 | b.word(j // 8), high >> 3, j)


def _tq1_0(b: _Block, j: Expr) -> Expr:
    """A byte is a fraction of 256 whose ternary digits are the codes. The bytes come in runs of 32, 16 and 4."""
    offset = where(j < 160, j % 32, where(j < 240, 32 + j % 16, 48 + j % 4))
    digit = where(j < 160, j // 32, where(j < 240, j // 16 - 10, j // 4 - 60))
    fraction = b.word(offset) * cast(_listed((1, 3, 9, 27, 81), digit), I32) & 255
    return _times(b.half(52), (fraction * 3 >> 8) - 1)


def _mxfp4(b: _Block, j: Expr) -> Expr:
    """The scale is 2^(e - 128), which is subnormal for the two lowest e."""
    e = b.word(0)
    scale = bitcast(where(e < 2, e + 1 << 21, e - 1 << 23), F32)
    return _times(scale, _listed(_TWICE_E2M1, b.code(1, j, 4, 16)))


def _nvfp4(b: _Block, j: Expr) -> Expr:
    """Each 16 elements have an unsigned E4M3 scale, whose NaN stands for zero."""
    e = b.word(j // 16)
    exponent = bit_field(e, 3, 4)
    units = where(equal(e, 127), 0, (minimum(exponent, 1) << 3 | e & 7) << maximum(exponent - 1, 0))
    return _times(const(2.0**-10, F32), units, _listed(_TWICE_E2M1, b.code(4, j, 4, 8)))


_FORMATS: dict[str, tuple[int, int, Callable[[_Block, Expr], Expr]]] = {
    "gguf:q1_0": (128, 18, lambda b, j: _times(b.half(0), 2 * b.code(2, j, 1) - 1)),
    "gguf:q2_0": (64, 18, lambda b, j: _times(b.half(0), b.code(2, j, 2) - 1)),
    "gguf:q4_0": (32, 18, lambda b, j: _times(b.half(0), b.code(2, j, 4, 16) - 8)),
    "gguf:q4_1": (32, 20, lambda b, j: _times(b.half(0), b.code(4, j, 4, 16)) + b.half(2)),
    "gguf:q5_0": (32, 22, lambda b, j: _times(b.half(0), _five_bits(b, 2, j) - 16)),
    "gguf:q5_1": (32, 24, lambda b, j: _times(b.half(0), _five_bits(b, 4, j)) + b.half(2)),
    "gguf:q8_0": (32, 34, lambda b, j: _times(b.half(0), b.signed(2 + j))),
    "gguf:q8_1": (32, 36, lambda b, j: _times(b.half(0), b.signed(4 + j))),
    "gguf:q2_k": (256, 84, _q2_k),
    "gguf:q3_k": (256, 110, _q3_k),
    "gguf:q4_k": (256, 144, lambda b, j: _affine_k(b, j, b.code(16, j, 4, 32))),
    "gguf:q5_k": (256, 176, lambda b, j: _affine_k(b, j, b.code(16, j, 1, 32) << 4 | b.code(48, j, 4, 32))),
    "gguf:q6_k": (256, 210, _q6_k),
    "gguf:q8_k": (256, 292, lambda b, j: _times(bitcast(b.word(0, 4), F32), b.signed(4 + j))),
    "gguf:iq1_s": (256, 50, _iq1_s),
    "gguf:iq1_m": (256, 56, _iq1_m),
    "gguf:iq2_xxs": (256, 66, _iq2_xxs),
    "gguf:iq2_xs": (256, 74, _iq2_xs),
    "gguf:iq2_s": (256, 82, _iq2_s),
    "gguf:iq3_xxs": (256, 98, _iq3_xxs),
    "gguf:iq3_s": (256, 110, _iq3_s),
    "gguf:iq4_nl": (32, 18, lambda b, j: _times(b.half(0), _listed(_NONLINEAR, b.code(2, j, 4, 16)))),
    "gguf:iq4_xs": (256, 136, _iq4_xs),
    "gguf:tq1_0": (256, 54, _tq1_0),
    "gguf:tq2_0": (256, 66, lambda b, j: _times(b.half(64), b.code(0, j, 2, 32) - 1)),
    "gguf:mxfp4": (32, 17, _mxfp4),
    "gguf:nvfp4": (64, 36, _nvfp4),
}
"""The elements and the bytes in a block, and its formula."""


@lowers("DequantizePacked")
def dequantize_packed(x: Tensor, *, format: str, shape: Sequence[int], output_dtype: int) -> Tensor:
    elements, length, decode = chosen("format", format, _FORMATS)
    dtype = chosen("output_dtype", output_dtype, {each.onnx: each for each in (F32, F16, BF16, F64)})
    whole = len(shape) > 0 and min(shape) >= 0 and shape[-1] % elements == 0
    require(whole, f"the shape {list(shape)} must end in whole blocks of {elements}, and have no negative extent")
    blocks = size(shape) // elements
    require_shape(x, [blocks * length], "the payload")
    return compute((blocks, elements), lambda n, j: decode(_Block(x, n * length), j)).reshape(*shape).astype(dtype)
