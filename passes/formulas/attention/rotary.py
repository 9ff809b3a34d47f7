"""Rotary position embeddings."""

from __future__ import annotations

from collections.abc import Sequence

from onnx_strata.dialects.dtypes import I32
from onnx_strata.dialects.expr import Dim, Expr
from onnx_strata.passes.formulas.attention.steps import merge_heads, split_heads
from onnx_strata.passes.formulas.language import Tensor, compute, constant, equal, require, where
from onnx_strata.passes.formulas.operands import chosen, require_all_below, require_shape
from onnx_strata.passes.formulas.registry import lowers, lowers_contrib


def rows_at(table: Tensor, ids: Tensor, role: str) -> Tensor:
    """The rows of a matrix at ids that do not count from the end."""
    require(table.rank == 2, f"{role} is {table}, and must be a matrix")
    require_all_below(ids, table.shape[0], f"an index is outside the rows of {role}")
    return compute((*ids.shape, table.shape[1]), lambda *i: table[ids.at(*i[:-1]), i[-1]])


def angles_at(cos: Tensor, sin: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    return rows_at(cos, positions, "the cosine cache"), rows_at(sin, positions, "the sine cache")


def rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """Turns the leading pairs of features of each head by the angles [batch, position, pair].

    A pair is two neighbours if `interleaved`, and otherwise one feature from each half.
    """
    batch, _, length, width = x.shape
    pairs = cos.shape[-1]
    require((pairs > 0) & (2 * pairs <= width), f"heads of {width} features do not hold {pairs} pairs to rotate")
    cos, sin = cos.expand((batch, length, pairs)), sin.expand((batch, length, pairs))

    def element(b: Expr, h: Expr, s: Expr, d: Expr) -> Expr:
        pair, side, step = (d // 2, d % 2, 1) if interleaved else (d % pairs, d // pairs, pairs)
        partner = x[b, h, s, d + step - 2 * step * side]
        turned = x.at(b, h, s, d) * cos[b, s, pair] + where(equal(side, 0), -partner, partner) * sin[b, s, pair]
        return where(d < 2 * pairs, turned, x.at(b, h, s, d))

    return compute(x.shape, element)


@lowers("RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None,
    *,
    interleaved: int,
    num_heads: int | None,
    rotary_embedding_dim: int,
) -> Tensor:
    heads = split_heads(x, num_heads if x.rank == 3 else None)
    width: Dim = rotary_embedding_dim or heads.shape[3]
    require(equal(2 * cos.shape[-1], width), f"the last axis of the cosine cache {cos} must be half of {width}")
    require_shape(sin, cos.shape, "the sine cache")
    y = rotated(heads, *((cos, sin) if positions is None else angles_at(cos, sin, positions)), interleaved)
    return merge_heads(y) if x.rank == 3 else y


def _narrowed_cache(cache: Tensor, pairs: int, width: Dim) -> Tensor:
    """A cache may have a column for every pair of a head. ONNX Runtime still steps through it by rows of `pairs`."""
    fits = cache.rank == 2 and equal(cache.shape[1], pairs) | equal(cache.shape[1], width // 2)
    require(fits, f"the cache {cache} must be a matrix of {pairs} or {width // 2} columns")
    if cache.shape[1] == pairs:
        return cache
    return compute((cache.shape[0], pairs), lambda position, pair: cache.flat(position * pairs + pair))


@lowers_contrib("RotaryEmbedding")
def contrib_rotary_embedding(
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Tensor:
    """A lone position is that of the first token. `is_packed_batching` only lifts a limit that does not apply here."""
    require(scale == 1, f"its attribute scale is {scale}; only 1 is supported, so scale the caches instead")
    if positions.rank < 2:
        first = positions.item()
        positions = compute((1, x.shape[-2]), lambda _, s: first + s)
    if x.rank == 3 and not num_heads and not rotary_embedding_dim:
        num_heads = int(x.shape[2]) // (2 * int(cos.shape[-1]))
    if rotary_embedding_dim:
        width = split_heads(x, num_heads if x.rank == 3 else None).shape[3]
        cos, sin = (_narrowed_cache(cache, rotary_embedding_dim // 2, width) for cache in (cos, sin))
    return rotary_embedding(
        x, cos, sin, positions, interleaved=interleaved, num_heads=num_heads, rotary_embedding_dim=rotary_embedding_dim
    )


@lowers_contrib("MRotaryEmbedding")
def multimodal_rotary_embedding(
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    mrope_section: Sequence[int],
    mrope_layout: int = 0,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Tensor:
    """A token has a position in time, height and width. `mrope_section` counts the pairs that turn by each."""
    is_counts = len(mrope_section) == 3 and min(mrope_section) >= 0 and sum(mrope_section) > 0
    require(is_counts, f"its mrope_section is {mrope_section}, and must be three counts")
    pairs = sum(mrope_section)
    heads = split_heads(x, num_heads if x.rank == 3 else None)
    batch, _, length, width = heads.shape
    require(equal(rotary_embedding_dim or width, 2 * pairs), "its mrope_section must add up to the pairs that turn")
    require_shape(positions, (3, batch, length), "the positions")
    in_runs = [stream for stream, count in enumerate(mrope_section) for _ in range(count)]
    in_turns = [pair % 3 if pair // 3 < mrope_section[pair % 3] else 0 for pair in range(pairs)]
    streams = constant(chosen("mrope_layout", mrope_layout, {0: in_runs, 1: in_turns}), I32)

    def of_streams(angles: Tensor) -> Tensor:
        return compute(angles.shape[1:], lambda b, s, pair: angles[streams.at(pair), b, s, pair] * scale)

    require_shape(cos, (cos.shape[0], pairs), "the cosine cache")
    require_shape(sin, cos.shape, "the sine cache")
    cos, sin = angles_at(cos, sin, positions)
    y = rotated(heads, of_streams(cos), of_streams(sin), interleaved)
    return merge_heads(y) if x.rank == 3 else y
