"""Where GroupQueryAttention's tokens stand, and the caches that hold their keys and values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from onnx_strata.dialects import index, scalar
from onnx_strata.dialects.diagnostics import Status
from onnx_strata.dialects.dtypes import INDEX
from onnx_strata.dialects.expr import Dim, Expr, to_dim
from onnx_strata.passes.formulas.attention.steps import past_length, stored
from onnx_strata.passes.formulas.builder import current
from onnx_strata.passes.formulas.language import (
    Tensor,
    cast,
    ceildiv,
    clamp,
    compute,
    elementwise,
    equal,
    maximum,
    minimum,
    replaced,
    require,
    where,
)
from onnx_strata.passes.formulas.operands import require_all, require_all_below, require_shape
from onnx_strata.passes.formulas.structure.movement import cut


class Tokens(NamedTuple):
    """Where a step's `new` tokens stand: last among the `ends[b]` of batch entry b, or first, as a padded prompt."""

    ends: Tensor
    new: Dim
    total: Expr
    """The most tokens that any entry has after the step."""
    counts: Tensor | None
    """How many of each entry's new tokens come before its padding, where the node says so."""

    def end(self, b: Expr) -> Expr:
        return self.ends.index_at(b)

    def start(self, b: Expr, new: Dim | None = None) -> Expr:
        """The position of the first new query; or of the first new key, given their number."""
        if self.counts is not None:
            new = self.counts.index_at(b)
        return maximum(self.end(b) - (self.new if new is None else new), 0)

    def is_token(self, b: Expr, i: Expr) -> Expr:
        return index.TRUE if self.counts is None else i < self.counts.index_at(b)

    def sees(self, b: Expr, i: Expr, j: Expr, *, causal: int, window: int) -> Expr:
        """Whether new token i attends to the key at position j."""
        end = self.end(b)
        behind = minimum(self.start(b) + i, end - 1) - j
        near = behind < window if 0 <= window < scalar.INDEX_LIMIT else index.TRUE
        return (j < end) & (behind >= 0 if causal else index.TRUE) & near & self.is_token(b, i)

    def positions(self, given: Tensor | None) -> Tensor:
        """Those to rotate by. A first prompt counts on from the first of the given ones."""
        shape = (*self.ends.shape, self.new)
        if given is None:
            return compute(shape, lambda b, s: where(self.is_token(b, s), self.start(b) + s, 0))
        given.require_broadcasts_to(shape)
        if self.counts is not None:
            return compute(shape, lambda b, s: where(self.is_token(b, s), given.broadcast_at((b, s), shape), 0))
        is_first = equal(self.total, self.new)
        return compute(shape, lambda b, s: where(is_first, given.flat(0) + s, given.broadcast_at((b, s), shape)))

    def without_padding(self, x: Tensor) -> Tensor:
        if self.counts is None:
            return x
        return compute(x.shape, lambda b, h, s, d: where(self.is_token(b, s), x.at(b, h, s, d), 0))


def tokens_of(q: Tensor, seqlens_k: Tensor, total: Expr, counts: Tensor | None) -> Tokens:
    batch, _, new, _ = q.shape
    require(equal(seqlens_k.size, batch), f"seqlens_k is {seqlens_k}, and must have an element for each batch entry")
    ends = compute([batch], lambda b: cast(seqlens_k.flat(b), INDEX) + 1)
    if counts is not None:
        require_shape(counts, [batch], "query_seqlens")
        fitting = elementwise(lambda n, end: (n >= 0) & (n <= new) & (n <= end), counts.astype(ends.dtype), ends)
        require_all(fitting, lambda fits: fits, "query_seqlens is negative, or more than the tokens", Status.INDEX)
    return Tokens(ends, new, total, counts)


class Caches(NamedTuple):
    """The keys and the values after a step."""

    present: list[Tensor]
    attended: list[Tensor]
    origin: Callable[[Expr], Dim]
    """The position that row 0 of `attended` holds for a batch entry."""


def full_caches(pasts: Sequence[Tensor | None], news: Sequence[Tensor], tokens: Tokens) -> Caches:
    """Caches of all positions. Their length is the past's, or else the total.

    A model that declares the present with the past's length has a buffer that never grows.
    """
    builder, past, new, total = current(), past_length(*pasts), news[0].shape[2], tokens.total
    declared = [shape[2] for name in builder.outputs[1:3] if len(shape := builder.declared.get(name, ())) == 4]
    fixed = pasts[0] is not None and past in declared
    most = past if fixed else past + new
    require((total > 0) & (total <= most), "total_sequence_length is not within the cache", Status.BOUND)
    used = builder.extent(clamp(total, 0, most) if total.reads else total)
    length = past if fixed else to_dim(maximum(past, used))
    start = partial(tokens.start, new=new)
    fits = "seqlens_k is negative, or past total_sequence_length or the cache"
    require_all(
        tokens.ends, lambda n: (n > 0) & (n <= total) & (n <= past + new) & (total >= tokens.new), fits, Status.INDEX
    )
    if tokens.counts is not None:
        require_all_below(compute(tokens.ends.shape, start), past + 1, "the past lacks tokens before query_seqlens")
    present = [stored(old, x, length, start) for old, x in zip(pasts, news)]
    return Caches(present, [cut(x, 2, 0, used) for x in present], lambda _: 0)


def windowed_caches(pasts: Sequence[Tensor | None], news: Sequence[Tensor], tokens: Tokens, window: int) -> Caches:
    """Caches of the latest positions, from row 0. One that would overflow drops all that the window has left behind.

    The step may read rows that it drops, so it attends to a longer copy.
    """
    require(pasts[0] is not None and window > 0, "sliding_window_cache needs a past, and a positive local_window_size")
    require(equal(news[0].shape[2], tokens.new), "sliding_window_cache needs a new key for each query")
    capacity = past_length(*pasts)
    require(capacity >= window, f"the cache of {capacity} positions does not hold the window of {window}")
    fits = "seqlens_k is negative, or past total_sequence_length"
    require_all(tokens.ends, lambda n: (n > 0) & (n <= tokens.total), fits, Status.INDEX)
    stride = maximum(capacity - window + 1, 1)

    def dropped(count: Callable[[Expr], Expr]) -> Tensor:
        return compute(tokens.ends.shape, lambda b: ceildiv(maximum(count(b) - capacity, 0), stride) * stride)

    before, after = dropped(tokens.start), dropped(tokens.end)
    staged = [
        stored(old, x, capacity + tokens.new, lambda b: tokens.start(b) - before.index_at(b))
        for old, x in zip(pasts, news)
    ]

    def kept(x: Tensor) -> Tensor:
        shape = replaced(x.shape, 2, capacity)
        return compute(shape, lambda b, h, j, d: x[b, h, j + after.index_at(b) - before.index_at(b), d])

    return Caches([kept(x) for x in staged], staged, before.index_at)
