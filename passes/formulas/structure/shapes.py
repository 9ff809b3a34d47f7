"""Operators that make constants, read shapes, or give the same elements another shape."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnx_strata.dialects import dtypes, index
from onnx_strata.dialects.diagnostics import Status
from onnx_strata.dialects.dtypes import F32, F64, I64, INDEX, STRING
from onnx_strata.dialects.expr import Dim, Expr, to_dim
from onnx_strata.dialects.scalar import all_of
from onnx_strata.dialects.types import spell_shape
from onnx_strata.passes.formulas.branches import ONE_RANK, Alternatives
from onnx_strata.passes.formulas.builder import current
from onnx_strata.passes.formulas.language import (
    Tensor,
    Value,
    broadcast_shapes,
    cast,
    ceil,
    clamp,
    compute,
    constant,
    equal,
    full,
    maximum,
    minimum,
    require,
    shape_tensor,
    size,
    where,
)
from onnx_strata.passes.formulas.operands import Integers, axes_of, axis_of, dims, ints, stash_dtype
from onnx_strata.passes.formulas.registry import lowers


@lowers("Constant")
def constant_operator(**attributes: Any) -> Tensor:
    require(len(attributes) == 1, f"it must have exactly one attribute, and has {len(attributes)}")
    ((name, value),) = attributes.items()
    return constant(value, {"float": F32, "int": I64, "string": STRING}.get(name.removeprefix("value_").rstrip("s")))


@lowers("ConstantOfShape")
def constant_of_shape(shape: Tensor, *, value: Any) -> Tensor:
    fill = np.float32(0) if value is None else value
    return full(dims(shape), fill.item(), dtypes.from_numpy(fill.dtype))


@lowers("Range", widen=False)
def range_operator(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = F32.onnx) -> Tensor:
    stash = stash_dtype(stash_type)
    wide = stash.widened if start.dtype.is_storage_only else start.dtype
    first, last, step = (x.astype(wide).item() for x in (start, limit, delta))
    require(~equal(step, 0), "delta is zero", Status.VALUE)
    if step.op == "const" and step.dtype.is_integer:
        low, high = (cast(end, I64) for end in ((first, last) if step.integer > 0 else (last, first)))
        # Divided in 64 bits, since the span may be far past what an index holds.
        count = cast((maximum(high - low, 0) + (abs(step.integer) - 1)) / abs(step.integer), INDEX)
    else:
        count = cast(ceil((cast(last, F64) - cast(first, F64)) / cast(step, F64)), INDEX)
    return compute([maximum(count, 0)], lambda i: cast(first + cast(i, wide) * step, start.dtype))


@lowers("Identity", "MemcpyFromHost", "MemcpyToHost", widen=False, containers=True)
def identity(x: Tensor) -> Tensor:
    """ONNX Runtime's copies between devices are this too: there is only one memory."""
    return x


@lowers("Shape", widen=False)
def shape_operator(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return shape_tensor(x.shape[start:end])


@lowers("Size", widen=False)
def size_operator(x: Tensor) -> Tensor:
    return shape_tensor([x.size], ())


@lowers("Reshape", widen=False)
def reshape(x: Tensor, shape: Integers, *, allowzero: int = 0) -> Tensor:
    """0 copies the input's extent at that place, and -1 takes what is left."""
    asked = [index.lift(n) for n in dims(shape)]
    message = f"{x} cannot be reshaped to {spell_shape(asked) if not any(n.reads for n in asked) else 'that shape'}"
    wanted = [
        n if allowzero or d >= x.rank or _is_at_least(1, n, x) else where(equal(n, 0), x.shape[d], n)
        for d, n in enumerate(asked)
    ]
    is_open = [index.FALSE if _is_at_least(0, n, x) else n < 0 for n in asked]
    open_places = sum(where(left, 1, 0) for left in is_open)
    valid = (n >= -1 for left, n in zip(is_open, asked) if left is not index.FALSE)
    require(all_of(valid) & (open_places <= 1), message)
    known = size(where(left, 1, n) for left, n in zip(is_open, wanted))
    rest = index.divide_exactly(x.size, known)
    rest = x.size // index.lift(known) if rest is None else rest
    resolved = [where(left, rest, n) for left, n in zip(is_open, wanted)]
    new = _sharing(x.size, resolved)
    require(equal(size(new), x.size) & all_of(map(equal, new, resolved)), message)
    return x.reshape(*new)


def _is_at_least(least: int, n: Expr, x: Tensor) -> bool:
    """Whether the checks so far show that n is at least 0, or 1. It is often a product of extents of x."""

    def holds(factor: Dim) -> bool:
        return current().assures(index.lift(factor) >= least)

    for extent in x.shape:
        if holds(n):
            return True
        if isinstance(extent, Expr) and (rest := index.divide_exactly(n, extent)) is not None and holds(extent):
            n = index.lift(rest)
    return holds(n)


def _sharing(total: Dim, extents: Sequence[Expr]) -> list[Dim]:
    """Bounds each extent that is data by what those before it leave of the elements, which bounds their product."""
    if index.lift(total).lo == 0:
        return [current().extent(n) for n in extents]
    room = total // size(n for n in extents if not n.reads)
    taken: list[Dim] = []
    for n in extents:
        if n.reads:
            own = current().extent(clamp(n, 1, max(index.largest(room), 1)))
            taken.append(to_dim(minimum(own, room // size(taken))) if taken else own)
    return [taken.pop(0) if n.reads else to_dim(n) for n in extents]


@lowers("Flatten", widen=False)
def flatten_operator(x: Tensor, *, axis: int) -> Tensor:
    cut = axis if axis == x.rank else axis_of(axis, x.rank)
    return x.reshape(size(x.shape[:cut]), size(x.shape[cut:]))


@lowers("Squeeze", widen=False)
def squeeze(x: Tensor, axes: Integers | None) -> Value:
    """Without axes, each extent that may be 1 doubles the shapes that the result may have."""
    if gone := axes_of(axes or (), x.rank):
        require(all_of(equal(x.shape[d], 1) for d in gone), f"axes {gone} of {x} do not all have one element")
        return _without(x, gone)
    tests = [equal(n, 1) for n in x.shape]
    undecided = [test for test in dict.fromkeys(tests) if test.op != "const"]

    def cases(true: Sequence[Expr], rest: Sequence[Expr]) -> Value:
        if not rest:
            return _without(x, [d for d, test in enumerate(tests) if test in true])
        message = f"without axes, the rank of the result depends on the extents of {x}"
        refusal = current().needs(undecided, message, f"give it axes, or {ONE_RANK}")
        return Alternatives(rest[0], cases([*true, rest[0]], rest[1:]), cases(true, rest[1:]), refusal)

    return cases([index.TRUE], undecided)


def _without(x: Tensor, gone: Sequence[int]) -> Tensor:
    """The first slice along some axes, or zeros if there is none."""
    kept = [d for d in range(x.rank) if d not in gone]
    return compute(
        [x.shape[d] for d in kept], lambda *i: x[[0 if d in gone else i[kept.index(d)] for d in range(x.rank)]]
    )


@lowers("Unsqueeze", widen=False)
def unsqueeze(x: Tensor, axes: Integers) -> Tensor:
    rank = x.rank + len(ints(axes))
    added, old = axes_of(axes, rank), iter(x.shape)
    require(x.rank + len(added) == rank, f"axes {ints(axes)} name one axis twice")
    return x.reshape(*(1 if d in added else next(old) for d in range(rank)))


@lowers("Expand", widen=False)
def expand(x: Tensor, shape: Tensor) -> Tensor:
    result = broadcast_shapes(x.shape, [current().extent(n) for n in dims(shape)])
    return compute(result, lambda *i: x.broadcast_at(i, result))


@lowers("Transpose", widen=False)
def transpose(x: Tensor, *, perm: Sequence[int] | None) -> Tensor:
    return x.transpose(perm)
