"""MatMulNBits and MatMulBnb4: products with a weight whose codes share bytes, with a scale for each block of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from onnx_strata.dialects.dtypes import F32, I8, I32, INDEX
from onnx_strata.dialects.expr import Dim, Expr
from onnx_strata.passes.formulas.builder import current
from onnx_strata.passes.formulas.language import (
    Tensor,
    cast,
    compute,
    constant,
    elementwise,
    equal,
    full,
    reduce_axes,
    require,
    sum_over,
    where,
)
from onnx_strata.passes.formulas.operands import chosen, require_all_below, require_choice
from onnx_strata.passes.formulas.quantized.linear import dequantize_element, quantize_element
from onnx_strata.passes.formulas.quantized.packing import bit_field, code_at, require_block_size
from onnx_strata.passes.formulas.registry import lowers_contrib

_FP4 = [sign * magnitude / 12 for sign in (1, -1) for magnitude in (0, 0.0625, 8, 12, 4, 6, 2, 3)]
_NF4 = [
    *(-1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
]
"""What the codes of bitsandbytes' two formats stand for, as shares of their block's largest magnitude."""


def _table(p: Tensor, rows: int, columns: int, role: str) -> Tensor:
    """An operand that exporters store either flat or with its axes."""
    require(equal(p.size, rows * columns), f"{role} is {p}, and must hold {rows} by {columns} elements")
    return p.reshape(rows, columns)


@lowers_contrib("MatMulNBits")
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
    """Each weight is decoded inside the sum, so no float copy of B exists.

    `accuracy_level` 4 allows A to be rounded to int8, which is done where the target has an instruction for it.
    """
    require_choice("accuracy_level", accuracy_level, range(5))
    require(not weight_prepacked, "its weight is laid out for a GPU: export it with weight_prepacked = 0")
    require_block_size(block_size)
    require(a.rank > 0 and equal(a.shape[-1], K), f"the last extent of {a} must be K = {K}")
    if b.size == 0:
        y = full((*a.shape[:-1], N), 0, F32)
    else:
        per_byte = chosen("bits", bits, {2: 4, 4: 2, 8: 1})
        is_regular = bits == 4 and g_idx is None and K % block_size == 0 and block_size <= 256
        is_regular &= zero_points is None or zero_points.dtype.is_integer
        settings = current().settings
        rounds = accuracy_level == 4 and is_regular and settings.machine.nibble_matrix and not settings.strict_float
        read = _rounded_to_bytes(a, block_size) if rounds else a.__getitem__
        y = _packed_product(read, a.shape, b, scales, zero_points, g_idx, K, N, block_size, per_byte)
    return y if bias is None else y + _table(bias, 1, N, "the bias").reshape(N)


def _rounded_to_bytes(a: Tensor, size: int) -> Callable[[Sequence[Expr]], Expr]:
    """Reads each block of the last axis as int8 times a scale, with which its largest magnitude is 127."""
    blocks = a.reshape(*a.shape[:-1], a.shape[-1] // size, size)
    largest = reduce_axes("max", elementwise(abs, blocks), [blocks.rank - 1])
    scales = elementwise(lambda top: top / 127, largest)
    steps = elementwise(lambda x, scale: quantize_element(x, scale, None, I8), blocks, scales)
    return lambda i: dequantize_element(
        steps[*i[:-1], i[-1] // size, i[-1] % size], scales[*i[:-1], i[-1] // size, 0], None
    )


def _packed_product(
    a: Callable[[Sequence[Expr]], Expr],
    shape: Sequence[Dim],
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
    blocks, blob, bits = math.ceil(depth / block_size), block_size // per_byte, 8 // per_byte
    b, scales = _table(b, columns, blocks * blob, "the weight"), _table(scales, columns, blocks, "the scale")
    if zero_points is not None:
        row = blocks if zero_points.dtype.is_float else math.ceil(blocks / per_byte)
        zero_points = _table(zero_points, columns, row, "the zero point")
    if g_idx is not None:
        require(g_idx.rank == 1 and g_idx.shape[0] >= depth, f"g_idx is {g_idx}, and must have {depth} elements")
        require_all_below(g_idx, blocks, f"g_idx is outside [0, {blocks})")

    def weight(n: Expr, block: Expr, code: Expr) -> Expr:
        if zero_points is None:
            return dequantize_element(code, scales[n, block], cast(1 << bits - 1, I32))
        if zero_points.dtype.is_float:
            return dequantize_element(cast(code, F32), scales[n, block], zero_points[n, block])
        return dequantize_element(code, scales[n, block], code_at(zero_points, (n, block), bits))

    def element(*i: Expr) -> Expr:
        def term(block: Expr, byte: Expr, slot: Expr) -> Expr:
            position = block * blob + byte
            k, code = position * per_byte + slot, bit_field(b.at(i[-1], position), slot * bits, bits)
            own = block if g_idx is None else cast(g_idx[k], INDEX)
            return where(k < depth, a((*i[:-1], k)) * weight(i[-1], own, code), 0)

        return sum_over((blocks, blob, per_byte), term)

    return compute((*shape[:-1], columns), element)


@lowers_contrib("MatMulBnb4")
def matmul_bnb4(
    a: Tensor,
    b: Tensor,
    absmax: Tensor,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,
) -> Tensor:
    """The codes of the [N, K] weight run on from row to row, high nibble first, and so do its blocks.

    `training_mode` only tells a runtime that the weight may change.
    """
    require_block_size(block_size)
    levels = constant(chosen("quant_type", quant_type, {0: _FP4, 1: _NF4}), F32)
    depth, columns = (K, N) if transB else (N, K)
    require(a.rank > 0 and equal(a.shape[-1], depth), f"the last extent of {a} must be {depth}")
    for p, count, role in ((b, math.ceil(N * K / 2), "the weight"), (absmax, math.ceil(N * K / block_size), "absmax")):
        require(p.size >= count, f"{role} is {p}, and must hold {count} elements")

    def weight(position: Expr) -> Expr:
        code = bit_field(b.flat(position // 2), 4 - position % 2 * 4, 4)
        return levels.at(code) * absmax.flat(position // block_size)

    def element(*i: Expr) -> Expr:
        return sum_over(depth, lambda k: a.at(*i[:-1], k) * weight(i[-1] * K + k if transB else k * K + i[-1]))

    return compute((*a.shape[:-1], columns), element)
