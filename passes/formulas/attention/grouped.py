"""ONNX Runtime's GroupQueryAttention, whose batch entries each fill their cache to a length of their own."""

from __future__ import annotations

from onnx_strata.dialects.dtypes import INDEX
from onnx_strata.dialects.expr import Expr
from onnx_strata.passes.formulas.attention.caches import Caches, full_caches, tokens_of, windowed_caches
from onnx_strata.passes.formulas.attention.quantized_cache import cache_format
from onnx_strata.passes.formulas.attention.rotary import angles_at, rotated
from onnx_strata.passes.formulas.attention.steps import attend, merge_heads, split_heads, split_qkv
from onnx_strata.passes.formulas.language import Tensor, compute, equal, full, replaced, require, where
from onnx_strata.passes.formulas.layers.normalization import rms_normalize
from onnx_strata.passes.formulas.operands import chosen, item_of, require_shape, required
from onnx_strata.passes.formulas.registry import lowers_contrib
from onnx_strata.passes.formulas.structure.movement import cut


def _normalized(x: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
    if weight is None:
        return x
    require_shape(weight, x.shape[3:], "the weight of a norm")
    return rms_normalize(x, [3], epsilon)[0] * weight


def _bias_of_keys(bias: Tensor, q: Tensor, caches: Caches, total: Expr) -> Tensor:
    """The bias has a column for each position. These are the columns of the attended keys."""
    require(bias.rank == 4 and bias.shape[3] >= total, f"the bias {bias} must have 4 axes, and cover all keys")
    bias = bias.expand(replaced(q.shape, 3, bias.shape[3]))
    shape = replaced(q.shape, 3, caches.attended[0].shape[2])
    return compute(shape, lambda b, h, i, j: bias[b, h, i, j + caches.origin(b)])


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
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    q_norm_weight: Tensor | None,
    k_norm_weight: Tensor | None,
    query_seqlens: Tensor | None,
    *,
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
    kv_cache_bit_width: int = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float | None = None,
    k_norm_epsilon: float | None = None,
) -> list[Tensor | None]:
    """Batch entry b holds seqlens_k[b] + 1 tokens after this step. A scale of zero stands for the default.

    A layer that shares another's cache has a key and a value of no positions.
    """
    require(causal != 0 or local_window_size == -1, "a local window needs causal attention")
    require(not (sliding_window_cache and qk_output), "qk_output needs a full cache: set sliding_window_cache to 0")
    if key is None or value is None:
        width = query.shape[-1] // (num_heads + 2 * kv_num_heads)
        query, key, value = split_qkv(query, [num_heads * width, kv_num_heads * width, kv_num_heads * width])
    q, k, v = split_heads(query, num_heads), split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    may_share = past_key is not None and query_seqlens is None
    fits = equal(k.shape[2], q.shape[2]) | (equal(k.shape[2], 0) & may_share)
    require(fits, f"the key {key} must be as long as the query {query}, or empty beside a past")
    require_shape(v, replaced(k.shape, 3, v.shape[3]), "the value, as heads,")
    tokens = tokens_of(q, seqlens_k, item_of(total_sequence_length, INDEX), query_seqlens)

    q = _normalized(q, q_norm_weight, q_norm_epsilon or qk_norm_epsilon)
    k = _normalized(k, k_norm_weight, k_norm_epsilon or qk_norm_epsilon)
    if do_rotary:
        cos, sin = (required(cache, "do_rotary needs the cosine and sine caches") for cache in (cos, sin))
        angles = angles_at(cos, sin, tokens.positions(positions))
        key_cos, key_sin = angles if k.shape[2] == tokens.new else [cut(x, 1, 0, k.shape[2]) for x in angles]
        q, k = rotated(q, *angles, rotary_interleaved), rotated(k, key_cos, key_sin, rotary_interleaved)

    formats = (
        cache_format("k", k_quant_type, kv_cache_bit_width, k_scale, k, past_key),
        cache_format("v", v_quant_type, kv_cache_bit_width, v_scale, v, past_value),
    )
    pasts, news = (past_key, past_value), [tokens.without_padding(own.encode(x)) for own, x in zip(formats, (k, v))]
    if sliding_window_cache:
        caches = windowed_caches(pasts, news, tokens, local_window_size)
    else:
        caches = full_caches(pasts, news, tokens)
    k, v = (own.decode(x) for own, x in zip(formats, caches.attended))

    def visible(b: Expr, i: Expr, j: Expr) -> Expr:
        return tokens.sees(b, i, j + caches.origin(b), causal=causal, window=local_window_size)

    biases = [] if bias is None else [_bias_of_keys(bias, q, caches, tokens.total)]
    sink = head_sink.along(1, 4) if head_sink else full((), 0, q.dtype) if smooth_softmax == 1 else None
    stages = attend(q, k, v, scale=scale or None, visible=visible, biases=biases, softcap=softcap, sink=sink)
    seen = compute(stages.masked.shape, lambda b, h, i, j: where(visible(b, i, j), stages.masked.at(b, h, i, j), 0))
    scores = chosen("qk_output", qk_output, {0: None, 1: seen, 2: stages.weights})
    return [merge_heads(stages.output), *caches.present, scores]
