"""Makes loops. Each function is given the loop's body as a function of its counter."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from onnx_strata.dialects import index, loop, scalar
from onnx_strata.dialects.expr import Dim, Expr, to_dim
from onnx_strata.dialects.loop import ForOp, IfOp, Statement
from onnx_strata.passes.register_tiles import smaller_heights

Body = Callable[[Expr], Sequence[Statement]]
TileLoops = tuple[tuple[Expr, loop.Kind], ...]
"""The loops within a tile: each counter, and its kind."""


def counted(name: str, extent: Dim, body: Body, kind: loop.Kind = "serial") -> list[Statement]:
    """A loop around `body(counter)`. One of a single trip stays, as the scope of its locals, with 0 for its counter."""
    if index.largest(extent) <= 0:
        return []
    counter = index.var(name, extent)
    return [ForOp.of(counter, body(index.ZERO if extent == 1 else counter), kind)]


def unrolled(name: str, count: int, body: Body) -> list[Statement]:
    """A loop for the C compiler to unroll, or just the body if there is one step."""
    counter = index.var(name, count)
    return list(body(index.ZERO)) if count == 1 else [ForOp.of(counter, body(counter), unroll=True)]


def partly_unrolled(name: str, count: int, per_turn: int, body: Body) -> list[Statement]:
    """`count` steps, about `per_turn` to each turn of a loop. Up to twice as many make a single turn."""
    if per_turn > 1 and count <= 2 * per_turn:
        size = count
    else:
        size = next((n for n in (per_turn, per_turn - 1, per_turn + 1) if n and count % n == 0), per_turn)

    def turn(start: Dim, steps: int) -> list[Statement]:
        return unrolled(f"{name}u", steps, lambda step: body(start + step)) if steps else []

    turns, rest = divmod(count, size)
    return counted(name, turns, lambda n: turn(n * size, size)) + turn(turns * size, rest)


def one_vector(number: Expr, count: Dim, lanes: int, body: Body) -> list[Statement]:
    """The `vector` loop over one of the vectors that cover `count` elements. The last may be short."""
    lane = index.var("l", scalar.minimum(count - number * lanes, lanes))
    return [ForOp.of(lane, body(number * lanes + lane), "vector")]


class Share(NamedTuple):
    """One of several blocks into which the tiles along an axis are dealt."""

    block: Expr
    """The counter of the blocks."""
    tiles: Dim
    """In each block."""


def tiles(
    axis: Expr,
    size: int,
    lanes: int,
    name: str,
    body: Callable[[Expr, TileLoops], list[Statement]],
    share: Share | None = None,
) -> list[Statement]:
    """Parallel loops over an axis in whole tiles of `size`, and over what is left.

    `body` is given the axis's value, and the loops over the counters in that value, which it must put around its
    statements with `within_tile`: a `jam` loop called `name`, and a `vector` loop if there are `lanes`.
    With `share` they cover only one block, and what is left goes with the last.
    """
    total = index.extent(axis)
    whole, rest = to_dim(total // size), to_dim(total % size)

    def tile(start: Dim, count: Dim) -> list[Statement]:
        steps = index.ceildiv(count, lanes) if isinstance(count, int) else 1
        step = index.var(name, steps) if steps != 1 else index.ZERO
        inner: TileLoops = ((step, "jam"),) if steps != 1 else ()
        if lanes == 1:
            return body(start + step, inner)
        lane = index.var("l", scalar.minimum(count - step * lanes, lanes))
        return body(start + step * lanes + lane, (*inner, (lane, "vector")))

    def run(start: Dim, count: Dim, step: int) -> list[Statement]:
        return counted(axis.attr, count, lambda n: tile(start + n * step, step), "parallel")

    def last_vector(n: Expr) -> list[Statement]:
        return tile(whole * size + n * lanes, scalar.minimum(rest - n * lanes, lanes))

    if isinstance(rest, int):
        last = run(whole * size, min(rest, 1), rest)
    elif lanes > 1:
        last = counted(axis.attr, index.ceildiv(rest, lanes), last_vector, "parallel")
    else:
        last, start, left = [], whole * size, to_dim(rest)
        for step in smaller_heights(size, total):
            last += run(start, to_dim(left // step), step)
            start, left = start + left // step * step, to_dim(left % step)
    if share is None:
        return run(0, whole, size) + last
    before = share.block * share.tiles
    own = run(before * size, to_dim(scalar.minimum(whole - before, share.tiles)), size)
    return [*own, IfOp.of(share.block >= index.extent(share.block) - 1, last)] if last else own


def within_tile(loops: TileLoops, body: Sequence[Statement]) -> list[Statement]:
    """Nests them with the rows `u` outermost, then the vectors `v`, and then the lanes `l`."""
    statements = list(body)
    for counter, kind in sorted(loops, key=lambda pair: "lvu".index(pair[0].attr)):
        statements = [ForOp.of(counter, statements, kind)]
    return statements
