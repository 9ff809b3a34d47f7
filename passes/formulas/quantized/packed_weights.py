"""MatMulNBits: the product with a weight whose codes share bytes, with a scale for each block of them."""

from __future__ import annotations

import math

from onnx_strata.dialects.dtypes import F32, I32, INDEX
from onnx_strata.dialects.expr import Expr
from onnx_strata.passes.formulas.language import Tensor, cast, compute, equal, full, require, sum_over, where
from onnx_strata.passes.formulas.operands import chosen, require_all_below, require_choice
from onnx_strata.passes.formulas.quantized.linear import dequantize_element
from onnx_strata.passes.formulas.quantized.packing import bit_field
from onnx_strata.passes.formulas.registry import lowers_contrib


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
    """Each weight is decoded inside the sum, so no float copy of B exists. Float32 meets every `accuracy_level`."""
    require_choice("accuracy_level", accuracy_level, range(5))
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
