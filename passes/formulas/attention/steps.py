"""The steps that all attention operators share. Tensors of heads are [batch, head, position, feature]."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from onnx_strata.dialects import index
from onnx_strata.dialects.diagnostics import CompileError
from onnx_strata.dialects.dtypes import DType
from onnx_strata.dialects.expr import Dim, Expr
from onnx_strata.passes.formulas.builder import current
from onnx_strata.passes.formulas.language import (
    Tensor,
    cast,
    clamp,
    compute,
    elementwise,
    equal,
    exp,
    maximum,
    reduce_axes,
    replaced,
    require,
    sqrt,
    sum_over,
    tanh,
    update,
    where,
)
from onnx_strata.passes.formulas.operands import require_shape
from onnx_strata.passes.formulas.structure.movement import concat, pieces

Visibility: TypeAlias = Callable[[Expr, Expr, Expr], Expr]
"""Whether, in batch entry b, query i sees key j."""


def split_qkv(x: Tensor, widths: Sequence[Dim]) -> list[Tensor]:
    """The query, the key and the value that lie side by side along the last axis."""
    require(equal(sum(widths), x.shape[-1]), f"the last axis of {x} does not hold a query, key and value of {widths}")
    return pieces(x, x.rank - 1, widths)


def split_heads(x: Tensor, heads: int | None) -> Tensor:
    """[batch, position, head * feature] as a tensor of heads, unless it is one already."""
    if x.rank == 4:
        require(not heads or equal(x.shape[1], heads), f"{x} must have {heads} heads")
        return x
    require(x.rank == 3, f"{x} must have 3 or 4 axes")
    if heads is None or heads <= 0:
        raise CompileError(f"{x} needs an attribute that gives a positive number of heads")
    batch, length, width = x.shape
    require(equal(width % heads, 0), f"the last axis of {x} does not divide into {heads} heads")
    return x.reshape(batch, length, heads, width // heads).transpose([0, 2, 1, 3])


def merge_heads(x: Tensor) -> Tensor:
    batch, heads, length, width = x.shape
    return x.transpose([0, 2, 1, 3]).reshape(batch, length, heads * width)


def past_length(past_key: Tensor | None, past_value: Tensor | None) -> Dim:
    require((past_key is None) == (past_value is None), "the past key and the past value must be given together")
    return 0 if past_key is None else past_key.shape[2]


def appended(past: Tensor | None, new: Tensor) -> Tensor:
    """A cache that grows."""
    return new if past is None else concat(past, new, axis=2)


def stored(past: Tensor | None, new: Tensor, length: Dim, start: Callable[[Expr], Dim]) -> Tensor:
    """A cache of `length` positions: for batch entry b, `start(b)` of the past, then the new ones, then zeros.

    The rest of a buffer may hold anything, and a weight of zero would not hide a NaN there.
    """
    if past is not None:
        require_shape(past, replaced(new.shape, 2, past.shape[2]), "the past")
        if new.shape[0] == 1:  # as an update of the past, which a state can take in place
            tail = current().extent(length - clamp(start(index.ZERO), 0, length), limited=False)
            shape = replaced(new.shape, 2, length)
            kept = past if past.shape[2] == length else update(shape, past.shape, lambda *i: (i, past.at(*i)))
            extents = replaced(new.shape, 2, tail)
            return update(kept, extents, lambda b, h, j, d: ([b, h, length - tail + j, d], new[b, h, j, d]))

    def element(b: Expr, h: Expr, j: Expr, d: Expr) -> Expr:
        fresh = new[b, h, j - start(b), d]
        return fresh if past is None else where(j < start(b), past[b, h, j, d], fresh)

    return compute(replaced(new.shape, 2, length), element)


def _shared_head(h: Expr, heads: Dim, shared: Tensor) -> Expr:
    """The head of `shared` that query head h reads. Equal groups of adjacent query heads read the same one."""
    count = shared.shape[1]
    if heads == count:
        return h
    group = heads // maximum(count, 1)
    require(equal(group * count, heads), f"{heads} query heads are no multiple of the heads of {shared}")
    return h // maximum(group, 1)


def scores_of(q: Tensor, k: Tensor, scale: float | None) -> Tensor:
    """scale * Q K^T, as [batch, head, query, key]."""
    require(q.rank == k.rank == 4, f"the query {q} and the key {k} must have 4 axes")
    batch, heads, queries, depth = q.shape
    require_shape(k, [batch, *k.shape[1:3], depth], "the key")
    products = compute(
        (batch, heads, queries, k.shape[2]),
        lambda b, h, i, j: sum_over(depth, lambda d: q.at(b, h, i, d) * k.at(b, _shared_head(h, heads, k), j, d)),
    )
    return products * (1 / sqrt(cast(depth, q.dtype)) if scale is None else scale)


def weights_of(scores: Tensor, sink: Tensor | None = None) -> Tensor:
    """The softmax over the keys, and zeros for a query that sees none. `sink` is the score of a key without a value."""
    top = reduce_axes("max", scores, [3])
    top = top if sink is None else elementwise(maximum, top, sink)
    top = elementwise(lambda v: where(equal(v, -math.inf), 0, v), top)
    powers = elementwise(exp, scores - top)
    total = reduce_axes("add", powers, [3])
    total = total if sink is None else total + elementwise(exp, sink - top)
    return powers / elementwise(lambda v: where(equal(v, 0), 1, v), total)


def weighted_values(weights: Tensor, v: Tensor) -> Tensor:
    batch, heads, queries, keys = weights.shape
    require_shape(v, [batch, v.shape[1], keys, v.shape[-1]], "the value")
    return compute(
        (batch, heads, queries, v.shape[3]),
        lambda b, h, i, d: sum_over(keys, lambda j: weights.at(b, h, i, j) * v.at(b, _shared_head(h, heads, v), j, d)),
    )


class Stages(NamedTuple):
    scores: Tensor
    capped: Tensor
    masked: Tensor
    weights: Tensor
    output: Tensor


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None,
    visible: Visibility,
    biases: Sequence[Tensor | None] = (),
    softcap: float = 0.0,
    sink: Tensor | None = None,
    precision: DType | None = None,
) -> Stages:
    """softmax(cap(scale * Q K^T) + biases) V over the visible keys, with the softmax computed in `precision`."""
    scores = scores_of(q, k, scale)
    capped = elementwise(lambda s: softcap * tanh(s / softcap), scores) if softcap > 0 else scores
    biased = sum((bias.astype(q.dtype).expand(scores.shape) for bias in biases if bias is not None), capped)
    masked = compute(scores.shape, lambda b, h, i, j: where(visible(b, i, j), biased.at(b, h, i, j), -math.inf))
    weights = weights_of(masked.astype(precision or q.dtype), sink).astype(q.dtype)
    return Stages(scores, capped, masked, weights, weighted_values(weights, v.astype(q.dtype)))
