"""Codes of a few bits that share bytes: Pack, Unpack, and the product with a weight that is stored so."""

from __future__ import annotations

from onnx import TensorProto

from onnx_strata.dialects.diagnostics import Status
from onnx_strata.dialects.dtypes import F32, I32, INDEX, U8, U32, U64
from onnx_strata.dialects.expr import Dim, Expr
from onnx_strata.passes.formulas.language import (
    Tensor,
    axis_of,
    cast,
    ceildiv,
    clamp,
    compute,
    constant,
    equal,
    full,
    maximum,
    primitive,
    replaced,
    require,
    require_all,
    sum_over,
    where,
)
from onnx_strata.passes.formulas.numeric.arithmetic import chosen
from onnx_strata.passes.formulas.quantized.linear import dequantize_element
from onnx_strata.passes.formulas.registry import lowers

_remainder = primitive("rem")


def bit_field(word: Expr, start: Dim, width: int) -> Expr:
    """`width` bits of a word from bit `start` up, as int32."""
    return cast(word, I32) >> cast(start, I32) & (1 << width) - 1


def _grouping(bits: int | None, radix: int | None, group_size: int | None) -> tuple[int, int, int]:
    """The radix, the codes in a group, and the bits that a group takes."""
    if bits is not None:
        require(radix is None and group_size is None, "bits excludes radix and group_size")
        require(1 <= bits <= 8, f"bits is {bits}, and must be from 1 to 8")
        return 1 << bits, 1, bits
    require(radix is not None and group_size is not None, "it needs either bits, or both radix and group_size")
    assert radix is not None and group_size is not None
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
    word = chosen("output_type", output_type, {TensorProto.UINT8: U8, TensorProto.UINT32: U32})
    require_all(x, lambda code: code <= radix - 1, f"a code is above {radix - 1}", Status.INDEX)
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
    room, wanted = x.shape[d] * x.dtype.bits // width, cast(count.item(), INDEX)
    length = clamp(wanted, 0, room * digits)
    words = ceildiv(ceildiv(length, digits) * width, x.dtype.bits)
    require(equal(length, wanted) & equal(words, x.shape[d]), f"the count of codes does not fit {x}")
    groups, powers = _recut(x, d, x.dtype.bits, width, room), constant([radix**k for k in range(digits)], U64)

    def code(*i: Expr) -> Expr:
        return cast(_remainder(groups[replaced(i, d, i[d] // digits)] / powers.at(i[d] % digits), radix), U8)

    return compute(replaced(x.shape, d, length), code)


def _table(p: Tensor, rows: int, columns: int, role: str) -> Tensor:
    """An operand that exporters store either flat or with its axes."""
    require(equal(p.size, rows * columns), f"{role} is {p}, and must hold {rows} by {columns} elements")
    return p.reshape(rows, columns)


@lowers("MatMulNBits", domain="com.microsoft")
def matmul_n_bits(
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    g_idx: Tensor | None,
    bias: Tensor | None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Tensor:
    """Each weight is decoded inside the sum, so no float copy of B exists. Float32 meets every `accuracy_level`."""
    require(None not in (K, N, block_size), "it needs the attributes K, N and block_size")
    require(0 <= accuracy_level <= 4, f"accuracy_level is {accuracy_level}, and must be from 0 to 4")
    require(not weight_prepacked, "its weight is laid out for a GPU: export it with weight_prepacked = 0")
    require(block_size >= 16 and block_size.bit_count() == 1, f"block_size {block_size} is no power of two from 16")
    require(a.rank > 0 and equal(a.shape[-1], K), f"the last extent of {a} must be K = {K}")
    if b.size == 0:
        y = full((*a.shape[:-1], N), 0, F32)
    else:
        per_byte = chosen("bits", bits, {2: 4, 4: 2, 8: 1})
        y = _packed_product(a, b, scales, zero_points, g_idx, K, N, block_size, per_byte)
    return y if bias is None else y + _table(bias, 1, N, "the bias").reshape(N)


def _packed_product(
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    g_idx: Tensor | None,
    depth: int,
    columns: int,
    block_size: int,
    per_byte: int,
) -> Tensor:
    """A times the transposed weight. `g_idx` gives each k's block of scales, in place of the one that it lies in."""
    blocks, blob, bits = -(-depth // block_size), block_size // per_byte, 8 // per_byte
    b, scales = _table(b, columns, blocks * blob, "the weight"), _table(scales, columns, blocks, "the scale")
    if zero_points is not None:
        row = blocks if zero_points.dtype.is_float else -(-blocks // per_byte)
        zero_points = _table(zero_points, columns, row, "the zero point")
    if g_idx is not None:
        require(g_idx.rank == 1 and g_idx.shape[0] >= depth, f"g_idx is {g_idx}, and must have {depth} elements")
        require_all(g_idx, lambda g: (g >= 0) & (g < blocks), f"g_idx is outside [0, {blocks})", Status.INDEX)

    def weight(n: Expr, block: Expr, code: Expr) -> Expr:
        if zero_points is None:
            return dequantize_element(code, scales[n, block], cast(1 << bits - 1, I32))
        if zero_points.dtype.is_float:
            return dequantize_element(cast(code, F32), scales[n, block], zero_points[n, block])
        zero_point = bit_field(zero_points[n, block // per_byte], block % per_byte * bits, bits)
        return dequantize_element(code, scales[n, block], zero_point)

    def element(*i: Expr) -> Expr:
        def term(block: Expr, byte: Expr, slot: Expr) -> Expr:
            position = block * blob + byte
            k, code = position * per_byte + slot, bit_field(b.at(i[-1], position), slot * bits, bits)
            own = block if g_idx is None else cast(g_idx[k], INDEX)
            return where(k < depth, a[*i[:-1], k] * weight(i[-1], own, code), 0)

        return sum_over((blocks, blob, per_byte), term)

    return compute((*a.shape[:-1], columns), element)
