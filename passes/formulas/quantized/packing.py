"""Codes of a few bits that share bytes: Pack and Unpack."""

from __future__ import annotations

from collections.abc import Sequence

from onnx_strata.dialects.diagnostics import CompileError
from onnx_strata.dialects.dtypes import I32, INDEX, U8, U32, U64
from onnx_strata.dialects.expr import Dim, Expr
from onnx_strata.passes.formulas.language import (
    Tensor,
    cast,
    ceildiv,
    clamp,
    compute,
    constant,
    equal,
    maximum,
    primitive,
    replaced,
    require,
    sum_over,
)
from onnx_strata.passes.formulas.operands import axis_of, chosen, item_of, require_all_below
from onnx_strata.passes.formulas.registry import lowers


def bit_field(word: Expr, start: Dim, width: int) -> Expr:
    """`width` bits of a word from bit `start` up, as int32."""
    return cast(word, I32) >> cast(start, I32) & (1 << width) - 1


def code_at(x: Tensor, place: Sequence[Expr], bits: int) -> Expr:
    """A code from the bytes along the last axis, which hold them from their low bits up. `place[-1]` counts codes."""
    *row, position = place
    if 8 % bits == 0:
        per_byte = 8 // bits
        return bit_field(x[*row, position // per_byte], position % per_byte * bits, bits)
    low, high = (cast(x[*row, position * bits // 8 + n], I32) for n in (0, 1))
    return bit_field(high * 256 + low, position * bits % 8, bits)


def require_block_size(block_size: int) -> None:
    require(block_size >= 16 and block_size.bit_count() == 1, f"block_size {block_size} is no power of two from 16")


def _grouping(bits: int | None, radix: int | None, group_size: int | None) -> tuple[int, int, int]:
    """The radix, the codes in a group, and the bits that a group takes."""
    if bits is not None:
        require(radix is None and group_size is None, "bits excludes radix and group_size")
        require(1 <= bits <= 8, f"bits is {bits}, and must be from 1 to 8")
        return 1 << bits, 1, bits
    if radix is None or group_size is None:
        raise CompileError("it needs either bits, or both radix and group_size")
    fits = 2 <= radix <= 256 and 0 < group_size < 63 and radix**group_size < 1 << 63
    require(fits, f"radix {radix} must be from 2 to 256, and its power {group_size} from 2 to 2^63 - 1")
    return radix, group_size, (radix**group_size - 1).bit_length()


def _recut(x: Tensor, axis: int, old: int, new: int, count: Dim) -> Tensor:
    """The stream of `old`-bit fields along an axis, cut into `count` fields of `new` bits, as uint64."""
    overlapping = ceildiv(new, old) + (new % old != 0 and old % new != 0)

    def field(*i: Expr) -> Expr:
        def part(k: Expr) -> Expr:
            source = i[axis] * new // old + k
            bits, offset = cast(x[replaced(i, axis, source)], U64), source * old - i[axis] * new
            return bits >> cast(maximum(-offset, 0), U64) << cast(maximum(offset, 0), U64)

        return sum_over(overlapping, part) & (1 << new) - 1

    return compute(replaced(x.shape, axis, count), field)


@lowers("Pack")
def pack(
    x: Tensor, *, axis: int, output_type: int, bits: int | None, radix: int | None, group_size: int | None
) -> Tensor:
    d, (radix, digits, width) = axis_of(axis, x.rank), _grouping(bits, radix, group_size)
    word = chosen("output_type", output_type, {U8.onnx: U8, U32.onnx: U32})
    require_all_below(x, radix, f"a code is above {radix - 1}")
    powers = constant([radix**k for k in range(digits)], U64)

    def group(*i: Expr) -> Expr:
        return sum_over(digits, lambda k: cast(x[replaced(i, d, i[d] * digits + k)], U64) * powers.at(k))

    groups = compute(replaced(x.shape, d, ceildiv(x.shape[d], digits)), group)
    return _recut(groups, d, width, word.bits, ceildiv(groups.shape[d] * width, word.bits)).astype(word)


@lowers("Unpack")
def unpack(
    x: Tensor, count: Tensor, *, axis: int, bits: int | None, radix: int | None, group_size: int | None
) -> Tensor:
    d, (radix, digits, width) = axis_of(axis, x.rank), _grouping(bits, radix, group_size)
    room, wanted = x.shape[d] * x.dtype.bits // width, item_of(count, INDEX)
    length = clamp(wanted, 0, room * digits)
    words = ceildiv(ceildiv(length, digits) * width, x.dtype.bits)
    require(equal(length, wanted) & equal(words, x.shape[d]), f"the count of codes does not fit {x}")
    groups, powers = _recut(x, d, x.dtype.bits, width, room), constant([radix**k for k in range(digits)], U64)

    def code(*i: Expr) -> Expr:
        return cast(primitive("rem")(groups[replaced(i, d, i[d] // digits)] / powers.at(i[d] % digits), radix), U8)

    return compute(replaced(x.shape, d, length), code)
