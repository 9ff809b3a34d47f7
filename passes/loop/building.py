"""Makes loops. Each function is given the loop's body as a function of its counter."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnx_strata.dialects import index, loop, scalar
from onnx_strata.dialects.expr import Dim, Expr
from onnx_strata.dialects.loop import ForOp, Statement

Body = Callable[[Expr], Sequence[Statement]]


def counted(name: str, extent: Dim, body: Body, kind: loop.Kind = "serial") -> list[Statement]:
    """A loop around `body(counter)`. One of a single trip stays, as the scope of its locals, with 0 for its counter."""
    if index.largest(extent) <= 0:
        return []
    counter = index.var(name, extent)
    return [ForOp.of(counter, body(index.ZERO if extent == 1 else counter), kind)]


def unrolled(name: str, count: int, body: Body, kind: loop.Kind = "serial") -> list[Statement]:
    """A loop for the C compiler to unroll, or just the body if there is one step."""
    counter = index.var(name, count)
    return list(body(index.ZERO)) if count == 1 else [ForOp.of(counter, body(counter), kind, unroll=True)]


def partly_unrolled(name: str, count: int, per_turn: int, body: Body, kind: loop.Kind = "serial") -> list[Statement]:
    """`count` steps, `per_turn` to each turn of a loop, and then those that are left."""

    def turn(start: Dim, steps: int) -> list[Statement]:
        return unrolled(f"{name}u", steps, lambda step: body(start + step), kind) if steps else []

    turns, rest = divmod(count, per_turn)
    return counted(name, turns, lambda n: turn(n * per_turn, per_turn), kind) + turn(turns * per_turn, rest)


def even_turn(count: int, about: int) -> int:
    """Steps per turn that leave none over, if some near `about` do. Up to twice as many make a single turn."""
    if about > 1 and 0 < count <= 2 * about:
        return count
    return next((n for n in (about, about - 1, about + 1) if n and count % n == 0), about)


def one_vector(number: Expr, count: Dim, lanes: int, body: Body) -> list[Statement]:
    """The `vector` loop over one of the vectors that cover `count` elements. The last may be short."""
    lane = index.var("l", scalar.minimum(count - number * lanes, lanes))
    return [ForOp.of(lane, body(number * lanes + lane), "vector")]
