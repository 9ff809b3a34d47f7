"""ONNX Runtime's attention operators. A scale of zero stands for the default."""

from __future__ import annotations

from collections.abc import Sequence

from onnx_strata.passes.formulas.attention.rotary import angles_at, rotated
from onnx_strata.passes.formulas.attention.steps import (
    Stages,
    appended,
    attend,
    merge_heads,
    past_length,
    split_heads,
    stored,
)
from onnx_strata.passes.formulas.numeric.products import matmul
from onnx_strata.passes.formulas.prelude import *
from onnx_strata.passes.formulas.structure.movement import cut, pieces, stack, take

_HIDDEN_SCORE = -3.4028234663852886e38
"""The lowest float32, which MultiHeadAttention reports for a key in the future."""


def _qkv(x: Tensor, widths: Sequence[Dim]) -> list[Tensor]:
    """The query, the key and the value that lie side by side along the last axis."""
    require(equal(sum(widths), x.shape[-1]), f"the last axis of {x} does not hold a query, key and value of {widths}")
    return pieces(x, x.rank - 1, widths)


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
        return (j <= past + i) | equal(q.shape[2], 1) if unidirectional else index.TRUE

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
    projected = [matmul(x, w) for w in _qkv(weights, widths)]
    if bias is not None:
        projected = [y + b for y, b in zip(projected, _qkv(bias, widths))]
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
        biases = _qkv(bias, [x.shape[2] if x.rank == 3 else x.shape[1] * x.shape[3] for x in given])
        given = [x + b if x.rank == 3 else x for x, b in zip(given, biases)]
    heads, used = [split_heads(x, num_heads) for x in given], None if past_key is None else used
    stages, present = _attend_with_past(
        heads, (past_key, past_value), used, mask, attention_bias, mask_filter_value, scale, unidirectional
    )
    return [merge_heads(stages.output), *present, elementwise(maximum, stages.masked, _HIDDEN_SCORE)]


def _cache_lengths(past_key: Tensor | None, new: Dim, total: Expr) -> tuple[Dim, Dim]:
    """The length of the present cache, which is the past's or else `total`, and how much of it is in use.

    A model that declares the present with the past's length has a buffer that never grows.
    """
    builder, past = current(), 0 if past_key is None else past_key.shape[2]
    declared = [shape[2] for name in builder.outputs[1:3] if len(shape := builder.declared.get(name, ())) == 4]
    fixed = past_key is not None and past in declared
    most = past if fixed else past + new
    require((total > 0) & (total <= most), "total_sequence_length is not within the cache", Status.BOUND)
    used = builder.extent(clamp(total, 0, most) if total.reads else total)
    return past if fixed else to_dim(maximum(past, used)), used


@lowers_contrib("GroupQueryAttention")
def group_query_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    seqlens_k: Tensor,
    total_sequence_length: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    positions: Tensor | None,
    bias: Tensor | None,
    head_sink: Tensor | None,
    *others: Tensor | None,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    scale: float = 0.0,
    softcap: float = 0.0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = -1,
    qk_output: int = 0,
    sliding_window_cache: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    qk_norm_epsilon: float = 1e-6,
) -> list[Tensor | None]:
    """Batch entry b holds seqlens_k[b] + 1 tokens after this step. The new ones are the last, or a padded prompt."""
    if any(others) or sliding_window_cache or {k_quant_type, v_quant_type} != {"NONE"}:
        message = "quantised or windowed caches, query_seqlens and the query and key norms are not supported"
        raise CompileError(message, help="export the model with a full floating-point cache, and separate norms")
    if key is None or value is None:
        width = query.shape[-1] // (num_heads + 2 * kv_num_heads)
        query, key, value = _qkv(query, [num_heads * width, kv_num_heads * width, kv_num_heads * width])
    q, k, v = split_heads(query, num_heads), split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    batch, _, new, _ = q.shape
    past, total = past_length(past_key, past_value), item_of(total_sequence_length, INDEX)
    require(equal(seqlens_k.size, batch), f"seqlens_k is {seqlens_k}, and must have an element for each batch entry")
    require(equal(k.shape[2], new), f"the key {key} must be as long as the query {query}")
    require(causal != 0 or local_window_size == -1, "a local window needs causal attention")
    length, used = _cache_lengths(past_key, new, total)
    ends = compute([batch], lambda b: cast(seqlens_k.flat(b), INDEX) + 1)
    fits = "seqlens_k is negative, or past total_sequence_length or the cache"
    require_all(ends, lambda n: (n > 0) & (n <= total) & (n <= past + new) & (total >= new), fits, Status.INDEX)

    def start(b: Expr) -> Expr:
        return maximum(ends.index_at(b) - new, 0)

    def visible(b: Expr, i: Expr, j: Expr) -> Expr:
        end = ends.index_at(b)
        behind = minimum(start(b) + i, end - 1) - j
        near = behind < local_window_size if 0 <= local_window_size < scalar.INDEX_LIMIT else index.TRUE
        return (j < end) & (behind >= 0 if causal else index.TRUE) & near

    def position(b: Expr, s: Expr) -> Expr:
        """A first prompt counts on from the first of the given positions."""
        if positions is None:
            return start(b) + s
        return where(equal(total, new), positions.flat(0) + s, positions.broadcast_at((b, s), (batch, new)))

    if do_rotary:
        cos, sin = (required(cache, "do_rotary needs the cosine and sine caches") for cache in (cos, sin))
        if positions is not None:
            positions.require_broadcasts_to((batch, new))
        angles = angles_at(cos, sin, compute((batch, new), position))
        q, k = rotated(q, *angles, rotary_interleaved), rotated(k, *angles, rotary_interleaved)
    present = [stored(past_key, k, length, start), stored(past_value, v, length, start)]
    k, v = (cut(x, 2, 0, used) for x in present)
    if bias is not None:
        require(bias.rank == 4 and bias.shape[3] >= used, f"the bias {bias} must have 4 axes, and cover all keys")
        bias = cut(bias, 3, 0, used)
    sink = head_sink.along(1, 4) if head_sink else full((), 0, q.dtype) if smooth_softmax == 1 else None
    stages = attend(q, k, v, scale=scale or None, visible=visible, biases=[bias], softcap=softcap, sink=sink)
    seen = compute(stages.masked.shape, lambda b, h, i, j: where(visible(b, i, j), stages.masked.at(b, h, i, j), 0))
    scores = chosen("qk_output", qk_output, {0: None, 1: seen, 2: stages.weights})
    return [merge_heads(stages.output), *present, scores]
