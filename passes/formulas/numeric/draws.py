"""Operators that draw random numbers.

A number is a hash of the caller's seed, the count of calls, the node, the steps of the loops around it and the
element's position. So it has no order of evaluation, and passes may fuse it as any other formula.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Sequence

from onnx_strata.dialects import dtypes, index, scalar
from onnx_strata.dialects.diagnostics import Status
from onnx_strata.dialects.dtypes import BOOL, F32, F64, I32, I64, DType
from onnx_strata.dialects.expr import Dim, Expr
from onnx_strata.dialects.scalar import const
from onnx_strata.passes.formulas.builder import current
from onnx_strata.passes.formulas.language import (
    Tensor,
    cast,
    compute,
    cos,
    elementwise,
    exp,
    flatten,
    full,
    log,
    minimum,
    reduce_axes,
    require,
    sqrt,
    where,
)
from onnx_strata.passes.formulas.operands import item_of
from onnx_strata.passes.formulas.registry import lowers
from onnx_strata.passes.formulas.routine import Routine

RANDOM_OPERATORS = (
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
    "Bernoulli",
    "Multinomial",
)


def _mix(key: Expr, counter: Expr | int) -> Expr:
    """SplitMix64's output number `counter`, from the state `key`."""
    z = key + (scalar.unify(key, counter)[1] + 1) * 0x9E3779B97F4A7C15
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return z ^ (z >> 31)


def _draw(shape: Sequence[Dim], seed: float | None, element: Callable[[Expr], Expr]) -> Tensor:
    """`element(bits)` for 64 random bits at each position."""
    builder = current()
    state = Tensor(builder.random_state())
    place = [node.index for node in builder.nodes] or list(builder.outputs)  # inlining keeps indices, but not names
    stream = zlib.crc32(repr((place, seed)).encode())
    key = _mix(_mix(_mix(state.at(0), 0), state.at(1)), stream)
    for step in builder.steps:
        key = _mix(key, step)
    keys = compute((), lambda: key)
    return compute(shape, lambda *i: element(_mix(keys.at(), flatten(i, shape))))


def advanced_random_state() -> Tensor:
    """The state for the next call."""
    state = Tensor(current().random_state())
    return compute([2], lambda i: state.at(i) + i)


def _unit(bits: Expr, dtype: DType) -> Expr:
    """A float in [0, 1) from the highest bits."""
    digits = 53 if dtype is F64 else 24
    return cast(cast(bits >> (64 - digits), I64), F64 if dtype is F64 else F32) * 2.0**-digits


@lowers("RandomUniform")
def random_uniform(*, shape: Sequence[Dim], dtype: int, low: float, high: float, seed: float | None) -> Tensor:
    own = dtypes.from_onnx(dtype)
    return _draw(shape, seed, lambda bits: cast(low + (high - low) * _unit(bits, own), own))


@lowers("RandomNormal")
def random_normal(*, shape: Sequence[Dim], dtype: int, mean: float, scale: float, seed: float | None) -> Tensor:
    """Box and Muller's transform."""
    own = dtypes.from_onnx(dtype)

    def element(bits: Expr) -> Expr:
        radius, angle = sqrt(-2 * log(1 - _unit(bits, own))), 2 * math.pi * _unit(_mix(bits, 0), own)
        return cast(mean + scale * radius * cos(angle), own)

    return _draw(shape, seed, element)


@lowers("RandomUniformLike", widen=False)
def random_uniform_like(x: Tensor, *, dtype: int | None, low: float, high: float, seed: float | None) -> Tensor:
    return random_uniform(shape=x.shape, dtype=dtype or x.dtype.onnx, low=low, high=high, seed=seed)


@lowers("RandomNormalLike", widen=False)
def random_normal_like(x: Tensor, *, dtype: int | None, mean: float, scale: float, seed: float | None) -> Tensor:
    return random_normal(shape=x.shape, dtype=dtype or x.dtype.onnx, mean=mean, scale=scale, seed=seed)


@lowers("Bernoulli", widen=False)
def bernoulli(p: Tensor, *, dtype: int | None, seed: float | None) -> Tensor:
    """1 with probability p, as the specification's text says. Its function body gives the opposite."""
    chances, own = p.astype(p.dtype.widened), dtypes.from_onnx(dtype or p.dtype.onnx)
    draws = _draw(p.shape, seed, lambda bits: _unit(bits, p.dtype))
    return elementwise(lambda u, chance: cast(u < chance, own), draws, chances)


@lowers("Multinomial")
def multinomial(logits: Tensor, *, sample_size: int, dtype: int = I32.onnx, seed: float | None) -> Tensor:
    """A binary search of each draw in the running sum of its row's weights."""
    (batch, classes), own = logits.shape, dtypes.from_onnx(dtype)
    require(classes > 0, "there are no classes")
    weights = elementwise(lambda x: cast(exp(x), F64), logits - reduce_axes("max", logits, [1]))
    draws, r = _draw([batch, sample_size], seed, lambda bits: _unit(bits, F64)), Routine()
    y, sums = r.array(own, draws.shape), r.array(F64, [classes])
    for b in r.range(batch):
        for c in r.range(classes):
            sums[c] = sums[c - 1] + weights.at(b, c)
        for s in r.range(sample_size):
            goal = r.let(draws.at(b, s) * sums[classes - 1])
            y[b, s] = cast(minimum(r.bisect(classes, lambda c: sums[c] <= goal), classes - 1), own)
    return r.finish(y)[0]


@lowers("Dropout")
def dropout(
    x: Tensor,
    ratio: Tensor | float = 0.5,
    training: Tensor | None = None,
    *,
    seed: int | None,
    is_test: int = 1,
    opset: int,
) -> list[Tensor]:
    """Training is chosen by `is_test` before opset 7, and by an operand from opset 12."""
    active = const(not is_test, BOOL) if training is None else training.item()
    mask_type = BOOL if opset >= 10 else x.dtype
    if active is index.FALSE:
        return [x, full(x.shape, 1, mask_type)]
    share = where(active, item_of(ratio, x.dtype), 0)
    require((share >= 0) & (share < 1), "the ratio is outside [0, 1)", Status.VALUE)
    kept = _draw(x.shape, seed, lambda bits: _unit(bits, x.dtype) >= share)
    return [elementwise(lambda v, keep: v * cast(keep, x.dtype) * (1 / (1 - share)), x, kept), kept.astype(mask_type)]
