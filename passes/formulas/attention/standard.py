"""ONNX's attention operators. LinearAttention is its schema's function body."""

from __future__ import annotations

import math

from onnx_strata.dialects import index, scalar
from onnx_strata.dialects.dtypes import BF16, BOOL, F16, F32, F64, DType
from onnx_strata.dialects.expr import Dim, Expr
from onnx_strata.passes.formulas.attention.steps import (
    appended,
    attend,
    merge_heads,
    past_length,
    scores_of,
    split_heads,
    weighted_values,
    weights_of,
)
from onnx_strata.passes.formulas.language import Tensor, cast, compute, elementwise, require, where
from onnx_strata.passes.formulas.operands import chosen, require_all_below, require_shape
from onnx_strata.passes.formulas.registry import lowers
from onnx_strata.passes.formulas.tracer import Subgraph


def _precision(code: int | None, default: DType) -> DType:
    return default if code is None else chosen("softmax_precision", code, {t.onnx: t for t in (F32, F16, F64, BF16)})


def _mask_bias(mask: Tensor, keys: Dim, dtype: DType, opset: int) -> Tensor:
    """What a mask adds to the scores. From opset 24, a short last axis hides the keys past it."""
    bias = mask.astype(dtype)
    if mask.dtype is BOOL:
        bias = elementwise(lambda keep: where(keep, cast(0, dtype), -math.inf), mask)
    if opset < 24 or mask.rank == 0 or mask.shape[-1] == keys:
        return bias
    require(mask.shape[-1] <= keys, f"the mask {mask} is longer than the {keys} keys")
    return compute((*mask.shape[:-1], keys), lambda *i: where(i[-1] < mask.shape[-1], bias[i], -math.inf))


@lowers("Attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    lengths: Tensor | None,
    *,
    is_causal: int,
    q_num_heads: int | None,
    kv_num_heads: int | None,
    scale: float | None,
    softcap: float,
    softmax_precision: int | None,
    qk_matmul_output_mode: int,
    left_window_size: int = -1,
    right_window_size: int = -1,
    opset: int,
) -> list[Tensor]:
    past, q = past_length(past_key, past_value), split_heads(query, q_num_heads)
    k, v = appended(past_key, split_heads(key, kv_num_heads)), appended(past_value, split_heads(value, kv_num_heads))
    require(min(left_window_size, right_window_size) >= -1, "a window size must be -1 or more")
    if lengths is not None:
        require(past_key is None, "nonpad_kv_seqlen cannot be combined with a past")
        require_shape(lengths, q.shape[:1], "nonpad_kv_seqlen")
        require_all_below(lengths, k.shape[2] + 1, "nonpad_kv_seqlen is negative, or more than the number of keys")

    def visible(b: Expr, i: Expr, j: Expr) -> Expr:
        ahead, seen = j - i - past, index.TRUE
        if lengths is not None:
            length = lengths.index_at(b)
            ahead, seen = j - i - (length - q.shape[2]), j < length
        for distance, limit in ((-ahead, left_window_size), (ahead, 0 if is_causal else right_window_size)):
            seen &= distance <= limit if 0 <= limit < scalar.INDEX_LIMIT else index.TRUE
        return seen

    bias = None if mask is None else _mask_bias(mask, k.shape[2], q.dtype, opset)
    precision = _precision(softmax_precision, q.dtype).widened
    *stages, y = attend(q, k, v, scale=scale, visible=visible, biases=[bias], softcap=softcap, precision=precision)
    stage = chosen("qk_matmul_output_mode", qk_matmul_output_mode, dict(enumerate(stages)))
    return [merge_heads(y) if query.rank == 3 else y, k, v, stage]


def _modified(x: Tensor, modifier: Subgraph | None, dtype: DType) -> Tensor:
    if modifier is None:
        return x
    (y,) = modifier(x.astype(dtype))
    require(y.dtype is dtype, f"a modifier gives {y}, and must keep the type {dtype}")
    require_shape(y, x.shape, "a modifier's result")
    return y.astype(x.dtype)


@lowers("FlexAttention", domain="ai.onnx.preview")
def flex_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None,
    softmax_precision: int | None,
    score_mod: Subgraph | None,
    prob_mod: Subgraph | None,
) -> Tensor:
    precision = _precision(softmax_precision, q.dtype)
    scores = _modified(scores_of(q, k, scale).astype(precision.widened), score_mod, precision)
    return weighted_values(_modified(weights_of(scores), prob_mod, precision).astype(v.dtype), v)
