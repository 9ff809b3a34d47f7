"""ONNX Runtime's GroupQueryAttention, whose batch entries each fill their cache to a length of their own."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from onnx_strata.dialects import index, scalar
from onnx_strata.dialects.diagnostics import CompileError, Status
from onnx_strata.dialects.dtypes import INDEX
from onnx_strata.dialects.expr import Dim, Expr, to_dim
from onnx_strata.passes.formulas.attention.rotary import angles_at, rotated
from onnx_strata.passes.formulas.attention.steps import attend, merge_heads, past_length, split_heads, split_qkv, stored
from onnx_strata.passes.formulas.builder import current
from onnx_strata.passes.formulas.language import (
    Tensor,
    cast,
    clamp,
    compute,
    equal,
    full,
    maximum,
    minimum,
    require,
    where,
)
from onnx_strata.passes.formulas.operands import chosen, item_of, require_all, required
from onnx_strata.passes.formulas.registry import lowers_contrib
from onnx_strata.passes.formulas.structure.movement import cut


class _Tokens(NamedTuple):
    """Where a step's `new` tokens stand: last among the `ends[b]` of batch entry b, or first, as a padded prompt."""

    ends: Tensor
    new: Dim
    total: Expr
    """The most tokens that any entry has after the step."""

    def start(self, b: Expr) -> Expr:
        return maximum(self.ends.index_at(b) - self.new, 0)

    def sees(self, b: Expr, i: Expr, j: Expr, *, causal: int, window: int) -> Expr:
        """Whether new token i attends to key j."""
        end = self.ends.index_at(b)
        behind = minimum(self.start(b) + i, end - 1) - j
        near = behind < window if 0 <= window < scalar.INDEX_LIMIT else index.TRUE
        return (j < end) & (behind >= 0 if causal else index.TRUE) & near

    def positions(self, given: Tensor | None) -> Tensor:
        """Those to rotate by. A first prompt counts on from the first of the given ones."""
        shape, is_first = (*self.ends.shape, self.new), equal(self.total, self.new)
        if given is None:
            return compute(shape, lambda b, s: self.start(b) + s)
        given.require_broadcasts_to(shape)
        return compute(shape, lambda b, s: where(is_first, given.flat(0) + s, given.broadcast_at((b, s), shape)))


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
    """Batch entry b holds seqlens_k[b] + 1 tokens after this step. A scale of zero stands for the default."""
    if any(others) or sliding_window_cache or {k_quant_type, v_quant_type} != {"NONE"}:
        message = "quantised or windowed caches, query_seqlens and the query and key norms are not supported"
        raise CompileError(message, help="export the model with a full floating-point cache, and separate norms")
    if key is None or value is None:
        width = query.shape[-1] // (num_heads + 2 * kv_num_heads)
        query, key, value = split_qkv(query, [num_heads * width, kv_num_heads * width, kv_num_heads * width])
    q, k, v = split_heads(query, num_heads), split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    batch, _, new, _ = q.shape
    require(equal(seqlens_k.size, batch), f"seqlens_k is {seqlens_k}, and must have an element for each batch entry")
    require(equal(k.shape[2], new), f"the key {key} must be as long as the query {query}")
    require(causal != 0 or local_window_size == -1, "a local window needs causal attention")
    past, total = past_length(past_key, past_value), item_of(total_sequence_length, INDEX)
    length, used = _cache_lengths(past_key, new, total)
    tokens = _Tokens(compute([batch], lambda b: cast(seqlens_k.flat(b), INDEX) + 1), new, total)
    fits = "seqlens_k is negative, or past total_sequence_length or the cache"
    require_all(tokens.ends, lambda n: (n > 0) & (n <= total) & (n <= past + new) & (total >= new), fits, Status.INDEX)
    if do_rotary:
        cos, sin = (required(cache, "do_rotary needs the cosine and sine caches") for cache in (cos, sin))
        angles = angles_at(cos, sin, tokens.positions(positions))
        q, k = rotated(q, *angles, rotary_interleaved), rotated(k, *angles, rotary_interleaved)
    present = [stored(past_key, k, length, tokens.start), stored(past_value, v, length, tokens.start)]
    k, v = (cut(x, 2, 0, used) for x in present)
    if bias is not None:
        require(bias.rank == 4 and bias.shape[3] >= used, f"the bias {bias} must have 4 axes, and cover all keys")
        bias = cut(bias, 3, 0, used)
    sink = head_sink.along(1, 4) if head_sink else full((), 0, q.dtype) if smooth_softmax == 1 else None
    visible = partial(tokens.sees, causal=causal, window=local_window_size)
    stages = attend(q, k, v, scale=scale or None, visible=visible, biases=[bias], softcap=softcap, sink=sink)
    seen = compute(stages.masked.shape, lambda b, h, i, j: where(visible(b, i, j), stages.masked.at(b, h, i, j), 0))
    scores = chosen("qk_output", qk_output, {0: None, 1: seen, 2: stages.weights})
    return [merge_heads(stages.output), *present, scores]
