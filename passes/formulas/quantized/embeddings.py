"""Look-ups in quantised tables. Only the rows that are read are dequantised."""

from __future__ import annotations

from collections.abc import Sequence

from onnx_strata.dialects.dtypes import I32, U8
from onnx_strata.dialects.expr import Expr
from onnx_strata.passes.formulas.language import Tensor, cast, ceildiv, compute, equal, replaced, require, where, within
from onnx_strata.passes.formulas.layers.contrib import embedding_rows, normalized_embeddings
from onnx_strata.passes.formulas.operands import axis_of, require_choice, require_shape, required, wrapped
from onnx_strata.passes.formulas.quantized.layers import per_tensor
from onnx_strata.passes.formulas.quantized.linear import dequantize, dequantize_element
from onnx_strata.passes.formulas.quantized.packing import code_at, require_block_size
from onnx_strata.passes.formulas.registry import lowers_contrib


@lowers_contrib("GatherBlockQuantized", widen=False)
def gather_block_quantized(
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """Bytes hold codes of `bits` bits along their last axis. An index that is out of range gives zeros."""
    gathered, blocked = axis_of(gather_axis, data.rank), axis_of(quantize_axis, data.rank)
    is_packed = data.dtype is U8
    is_narrow = is_packed or data.dtype.bits == 4 or (data.dtype.is_float and data.dtype.bits == 8)
    require(is_narrow, f"the data is {data}, and must be uint8, float8 or a type of 4 bits")
    if not data.dtype.is_float:
        require_choice("bits", bits, (2, 4, 8) if is_packed else (4,))
    per_byte = 8 // bits if is_packed else 1
    require(
        per_byte == 1 or gathered < blocked == data.rank - 1, "quantize_axis must be the last, and gather_axis another"
    )
    shape = [*data.shape[:-1], data.shape[-1] * per_byte]
    if block_size == 0 and data.dtype.is_float:
        block_size = max(int(shape[blocked]), 1)
    else:
        require_block_size(block_size)
    blocks = replaced(shape, blocked, ceildiv(shape[blocked], block_size))
    if data.dtype.is_float:
        require(zero_points is None, f"{data} takes no zero points")
        is_blocked = scales.rank == data.rank and equal(scales.shape[blocked], blocks[blocked])
        require(is_blocked, f"the scale is {scales}, and must have {blocks[blocked]} blocks along axis {blocked}")
        scales.require_broadcasts_to(blocks)
    else:
        require_shape(scales, blocks, "the scale")
    if zero_points is not None:
        require(zero_points.dtype is data.dtype, f"{data} and its zero point {zero_points} must have one element type")
        require_shape(zero_points, [*blocks[:-1], ceildiv(blocks[-1], per_byte)], "the zero point")

    def code(x: Tensor, place: Sequence[Expr]) -> Expr:
        return code_at(x, place, bits) if is_packed else x[place]

    def element(*i: Expr) -> Expr:
        row = wrapped(indices.at(*i[gathered : gathered + indices.rank]), shape[gathered])
        place = [*i[:gathered], row, *i[gathered + indices.rank :]]
        block = replaced(place, blocked, place[blocked] // block_size)
        middle = cast(1 << bits - 1, I32) if is_packed else None
        zero_point = middle if zero_points is None else code(zero_points, block)
        scale = scales[[0 if n == 1 else b for b, n in zip(block, scales.shape)]]
        return where(within([row], [shape[gathered]]), dequantize_element(code(data, place), scale, zero_point), 0)

    return compute(replaced(shape, gathered, *indices.shape), element).astype(scales.dtype)


@lowers_contrib("QEmbedLayerNormalization")
def quantized_embed_layer_normalization(
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None,
    *parameters: Tensor | None,
    epsilon: float = 1e-12,
) -> list[Tensor]:
    """The parameters are a scale for each of the five quantised operands, and then their zero points."""
    require(len(parameters) == 10, f"it has {8 + len(parameters)} inputs, and takes 18")

    def dequantized(q: Tensor, position: int) -> Tensor:
        scale = required(parameters[position], f"its input {8 + position}, a scale, is required")
        return dequantize(q, per_tensor(scale), per_tensor(parameters[5 + position]))

    rows = embedding_rows(ids, None, segment_ids, words, positions, segments)
    rows = [dequantized(q, position) for position, q in enumerate(rows)]
    return normalized_embeddings(rows, dequantized(gamma, 3), dequantized(beta, 4), mask, epsilon)[:2]
