"""ONNX Runtime's Attention, QAttention and MultiHeadAttention. A scale of zero stands for the default."""

from __future__ import annotations

from collections.abc import Sequence

from onnx_strata.dialects import index
from onnx_strata.dialects.diagnostics import CompileError, Status
from onnx_strata.dialects.dtypes import F64, INDEX
from onnx_strata.dialects.expr import Dim, Expr, to_dim
from onnx_strata.passes.formulas.attention.rotary import rotated
from onnx_strata.passes.formulas.attention.steps import (
    Stages,
    appended,
    attend,
    merge_heads,
    past_length,
    split_heads,
    split_qkv,
    stored,
)
from onnx_strata.passes.formulas.language import (
    Tensor,
    cast,
    compute,
    cos,
    elementwise,
    equal,
    maximum,
    minimum,
    power,
    require,
    sin,
    where,
)
from onnx_strata.passes.formulas.numeric.products import matmul
from onnx_strata.passes.formulas.operands import item_of, required
from onnx_strata.passes.formulas.quantized.layers import per_tensor
from onnx_strata.passes.formulas.quantized.products import matmul_integer_to_float
from onnx_strata.passes.formulas.registry import lowers_contrib
from onnx_strata.passes.formulas.structure.movement import cut, stack, take

_HIDDEN_SCORE = -3.4028234663852886e38
"""The lowest float32, which MultiHeadAttention reports for a key in the future."""


def _unstacked(x: Tensor, axis: int, count: int) -> list[Tensor]:
    require(x.rank == 5 and equal(x.shape[axis], count), f"{x} must have 5 axes, and {count} entries along axis {axis}")
    return [take(x, axis, n) for n in range(count)]


def _kept_keys(mask: Tensor, batch: Dim, queries: Dim, keys: Dim, past: Dim) -> Tensor:
    """Whether a key is no padding, in a shape that broadcasts to the scores.

    A vector holds each batch entry's end. If it is twice as long as the batch, each entry's start follows.
    """
    if mask.rank == 1:
        (count,) = mask.shape
        known = equal(count, batch) | equal(count, 2 * batch) | equal(count, 3 * batch + 2)
        require(known, f"the mask {mask} must have batch, 2 * batch or 3 * batch + 2 elements")

        def kept(b: Expr, _h: Expr, _i: Expr, j: Expr) -> Expr:
            return (j < mask[b]) & (j >= where(equal(count, 2 * batch), mask[batch + b], 0))

        return compute((batch, 1, 1, keys), kept)
    if mask.rank == 4:
        require((past + queries <= mask.shape[2]) & (keys <= mask.shape[3]), f"the mask {mask} is too small")
        mask = cut(cut(mask, 2, past, queries), 3, 0, keys)
    else:
        require(mask.rank in (2, 3), f"the mask {mask} must have 1 to 4 axes")
        mask = mask.reshape(mask.shape[0], *[1] * (4 - mask.rank), *mask.shape[1:])
    return elementwise(lambda m: m > 0, mask)


def _attend_with_past(
    heads: Sequence[Tensor],
    pasts: Sequence[Tensor | None],
    used: Tensor | None,
    mask: Tensor | None,
    bias: Tensor | None,
    mask_filter_value: float,
    scale: float,
    unidirectional: int,
) -> tuple[Stages, list[Tensor]]:
    """Attention and the present key and value. With `used`, the past is a fixed buffer of which so much is filled."""
    q, *new = heads
    past = _start(pasts, used)
    if used is None:
        present = k, v = [appended(old, x) for old, x in zip(pasts, new)]
    else:
        capacity, end = past_length(*pasts), past + new[0].shape[2]
        require((past >= 0) & (end <= capacity), "the past and the new keys do not fit the buffer", Status.INDEX)
        present = [stored(old, x, capacity, lambda _: past) for old, x in zip(pasts, new)]
        k, v = (cut(x, 2, 0, minimum(end, capacity)) for x in present)
    padding = None
    if mask is not None:
        kept = _kept_keys(mask, q.shape[0], q.shape[2], k.shape[2], past)
        padding = elementwise(lambda keep: where(keep, cast(0, q.dtype), mask_filter_value), kept)

    def visible(_b: Expr, i: Expr, j: Expr) -> Expr:
        """As in ONNX Runtime, the last query sees all keys, even where there are more new keys than queries."""
        sees_all = equal(i, q.shape[2] - 1) & (new[0].shape[2] > q.shape[2])
        return (j <= past + i) | sees_all if unidirectional else index.TRUE

    return attend(q, k, v, scale=scale or None, visible=visible, biases=[bias, padding]), present


def _start(pasts: Sequence[Tensor | None], used: Tensor | None) -> Dim:
    """The position of the first new token."""
    return past_length(*pasts) if used is None else to_dim(item_of(used, INDEX))


def _standard_angles(start: Dim, x: Tensor, width: Dim) -> list[Tensor]:
    """The cosines and sines of position / 10000 ** (2 * pair / width)."""

    def angle(s: Expr, pair: Expr) -> Expr:
        return cast(start + s, F64) / power(10000.0, cast(2 * pair, F64) / cast(width, F64))

    angles = compute((x.shape[2], width // 2), angle)
    return [elementwise(function, angles).astype(x.dtype) for function in (cos, sin)]


@lowers_contrib("Attention")
def projected_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    past: Tensor | None,
    attention_bias: Tensor | None,
    used: Tensor | None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
    outputs: int,
) -> list[Tensor]:
    require(x.rank == 3 and weights.rank == 2, f"the input {x} must have 3 axes, and the weights {weights} 2")
    widths: list[Dim] = [*qkv_hidden_sizes] or [weights.shape[1] // 3] * 3
    projected = [matmul(x, w) for w in split_qkv(weights, widths)]
    if bias is not None:
        projected = [y + b for y, b in zip(projected, split_qkv(bias, widths))]
    q, k, v = (split_heads(y, num_heads) for y in projected)
    pasts = [None, None] if past is None else _unstacked(past, 0, 2)
    shared = past is not None and past_present_share_buffer
    used = required(used, "past_present_share_buffer needs the input past_sequence_length") if shared else None
    if do_rotary:
        cosines, sines = _standard_angles(_start(pasts, used), q, rotary_embedding_dim or q.shape[3])
        q, k = (rotated(each, cosines, sines, interleaved=False) for each in (q, k))
    stages, present = _attend_with_past(
        (q, k, v), pasts, used, mask, attention_bias, mask_filter_value, scale, unidirectional
    )
    y = merge_heads(stages.output)
    return [y] if outputs == 1 else [y, stack(present)]


@lowers_contrib("QAttention")
def quantized_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Tensor | None,
    x_zero: Tensor | None,
    weight_zero: Tensor | None,
    past: Tensor | None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    outputs: int,
) -> list[Tensor]:
    """Attention whose projection is a product of integers.

    ONNX Runtime's kernel does not rotate, and no input tells how much of a shared buffer is filled.
    """
    if do_rotary or (past_present_share_buffer and past is not None):
        message = "its attributes do_rotary and past_present_share_buffer are not supported"
        raise CompileError(message, help="leave the node out of the quantisation: Attention supports both")
    require(x.rank == 3 and weights.rank == 2, f"the input {x} must have 3 axes, and the weights {weights} 2")
    projected = matmul_integer_to_float(x, weights, per_tensor(x_scale), weight_scale, x_zero, weight_zero, bias)
    heads = [split_heads(y, num_heads) for y in split_qkv(projected, [weights.shape[1] // 3] * 3)]
    pasts = [None, None] if past is None else _unstacked(past, 0, 2)
    stages, present = _attend_with_past(heads, pasts, None, mask, None, mask_filter_value, scale, unidirectional)
    y = merge_heads(stages.output)
    return [y] if outputs == 1 else [y, stack(present)]


@lowers_contrib("MultiHeadAttention")
def multi_head_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    bias: Tensor | None,
    mask: Tensor | None,
    attention_bias: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    used: Tensor | None,
    cache_indirection: Tensor | None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
) -> list[Tensor]:
    """A key and a value that come as heads are a cache, and hold their bias already."""
    if cache_indirection is not None:
        raise CompileError("its input cache_indirection is not supported", help="reorder the beams' caches by Gather")
    if key is None or value is None:
        packed = _unstacked(query, 3, 3) if key is None else _unstacked(key, 3, 2)
        given = [query] * (key is not None) + [x.reshape(*x.shape[:2], x.shape[2] * x.shape[3]) for x in packed]
    else:
        given = [query, key, value]
    if bias is not None:
        biases = split_qkv(bias, [x.shape[2] if x.rank == 3 else x.shape[1] * x.shape[3] for x in given])
        given = [x + b if x.rank == 3 else x for x, b in zip(given, biases)]
    heads, used = [split_heads(x, num_heads) for x in given], None if past_key is None else used
    stages, present = _attend_with_past(
        heads, (past_key, past_value), used, mask, attention_bias, mask_filter_value, scale, unidirectional
    )
    return [merge_heads(stages.output), *present, elementwise(maximum, stages.masked, _HIDDEN_SCORE)]
