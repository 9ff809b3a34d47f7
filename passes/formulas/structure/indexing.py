"""Operators that read or write at positions that a tensor gives."""

from __future__ import annotations

from collections.abc import Sequence

from onnx_strata.dialects import index
from onnx_strata.dialects.dtypes import BOOL, F64, I64, INDEX, U64
from onnx_strata.dialects.expr import Dim, Expr, Op
from onnx_strata.dialects.scalar import all_of, subscripts
from onnx_strata.dialects.tensor import formula_of
from onnx_strata.passes.formulas.builder import current
from onnx_strata.passes.formulas.language import (
    Formula,
    Tensor,
    cast,
    clamp,
    compute,
    elementwise,
    equal,
    full,
    inserted,
    maximum,
    primitive,
    replaced,
    require,
    update,
    where,
)
from onnx_strata.passes.formulas.numeric.arithmetic import floor_mod
from onnx_strata.passes.formulas.operands import (
    axis_of,
    item_of,
    require_all_below,
    require_choice,
    require_indices,
    require_shape,
    wrapped,
)
from onnx_strata.passes.formulas.registry import lowers
from onnx_strata.passes.formulas.routine import Routine
from onnx_strata.passes.formulas.structure.movement import cut


def _checked_axis(x: Tensor, indices: Tensor, axis: int) -> int:
    """The axis along which `indices` addresses the elements of `x`, after checking that its shape allows it."""
    d = axis_of(axis, x.rank)
    fits = all_of(m <= n for m, n in zip(replaced(indices.shape, d), replaced(x.shape, d)))
    require(fits & (indices.rank == x.rank), f"the indices, {indices}, do not fit the other axes of {x}")
    return d


def _checked_depth(indices: Tensor, shape: Sequence[Dim]) -> int:
    """The length of the index tuples along the last axis, after checking them against the start of `shape`."""
    require(indices.rank > 0, "the indices must have at least one axis")
    depth = int(indices.shape[-1])
    require(depth <= len(shape), f"tuples of {depth} indices are given for {len(shape)} axes")
    for k in range(depth):
        require_indices(cut(indices, indices.rank - 1, k, 1), shape[k])
    return depth


@lowers("GatherElements", widen=False)
def gather_elements(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    d = _checked_axis(x, indices, axis)
    require_indices(indices, x.shape[d])
    return compute(indices.shape, lambda *i: x[replaced(i, d, wrapped(indices.at(*i), x.shape[d]))])


@lowers("GatherND", widen=False)
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    b, outer = batch_dims, indices.rank - 1
    require(0 <= b < min(x.rank, indices.rank), f"batch_dims is {b}, and must be below the ranks of {x} and {indices}")
    require_shape(indices, [*x.shape[:b], *indices.shape[b:]], "the indices operand")
    depth = _checked_depth(indices, x.shape[b:])

    def element(*i: Expr) -> Expr:
        return x[[*i[:b], *(wrapped(indices.at(*i[:outer], k), x.shape[b + k]) for k in range(depth)), *i[outer:]]]

    return compute([*indices.shape[:-1], *x.shape[b + depth :]], element)


_REDUCTIONS: dict[str, Op] = {"add": "add", "mul": "mul", "max": "max", "min": "min"}


def _combined(op: Op, old: Expr, new: Expr) -> Expr:
    if old.dtype.kind == "complex" and op in ("add", "mul"):
        a, b, c, d = (part(z) for z in (old, new) for part in (primitive("real"), primitive("imag")))
        return primitive("complex")(*((a + c, b + d) if op == "add" else (a * c - b * d, a * d + b * c)))
    if old.dtype is BOOL and op in ("add", "mul"):
        return old | new if op == "add" else old & new
    return primitive(op)(old, new)


def scatter(x: Tensor, updates: Tensor, place: Formula, reduction: str = "none", runs: int = 0) -> Tensor:
    """x with updates[i] combined into x[place(i)]. They apply in row-major order, so of several the last stays.

    The last `runs` indices are their own places, and have no bearing on the others.
    """
    require_choice("reduction", reduction, ("none", *_REDUCTIONS, "mean"))
    if reduction == "mean":
        return _scatter_mean(x, updates, place)
    r = Routine()
    y = r.copy(x)
    outer = updates.rank - runs
    for i in r.ranges(updates.shape[:outer]):
        for j in r.ranges(updates.shape[outer:], parallel=True):
            target, update = place(*i, *j), updates.at(*i, *j)
            y[target] = update if reduction == "none" else _combined(_REDUCTIONS[reduction], y[target], update)
    return r.finish(y)[0]


def _scatter_mean(x: Tensor, updates: Tensor, place: Formula) -> Tensor:
    """Integers round down. Their quotients and remainders are summed apart, so that no sum overflows."""
    require(x.dtype.is_float or x.dtype.is_integer, f"reduction 'mean' needs numbers, and the data is {x}")
    wide = {"float": F64, "int": I64, "uint": U64}[x.dtype.kind]
    old, new = x.astype(wide), updates.astype(wide)
    counts = scatter(full(x.shape, 1, wide), full(updates.shape, 1, wide), place, "add")
    if wide is F64:
        return (scatter(old, new, place, "add") / counts).astype(x.dtype)
    shares = compute(updates.shape, lambda *i: counts[place(*i)])
    whole, rest = (
        scatter(elementwise(part, old, counts), elementwise(part, new, shares), place, "add")
        for part in (primitive("div"), primitive("rem"))
    )
    return (whole + (rest - elementwise(floor_mod, rest, counts)) / counts).astype(x.dtype)


def _position(checked: Expr, extent: Dim) -> Expr:
    """An index that was checked already. Clamping it proves its range, which spares each write a guard."""
    return clamp(wrapped(checked, extent), 0, extent - 1)


@lowers("Scatter", "ScatterElements", widen=False)
def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: str = "none") -> Tensor:
    d = _checked_axis(x, indices, axis)
    require_shape(updates, indices.shape, "the updates operand")
    kept = max(_varying_axes(indices), d + 1)
    places = compute(indices.shape[:kept], lambda *i: indices.at(*i, *[0] * (x.rank - kept)))
    require_indices(places, x.shape[d])

    def place(*i: Expr) -> list[Expr]:
        return replaced(i, d, _position(places.at(*i[:kept]), x.shape[d]))

    return scatter(x, updates, place, reduction, runs=x.rank - kept)


def _varying_axes(x: Tensor) -> int:
    """How many leading axes its elements depend on. Exporters expand a row's index to all its columns."""
    write = formula_of(x.value)
    if write is None or any(index.lift(extent).lo < 1 for extent in x.shape[1:]):
        return x.rank
    return max((d + 1 for d, i in enumerate(subscripts(write)) if i in write.args[0].vars), default=0)


@lowers("ScatterND", widen=False)
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    depth, outer = _checked_depth(indices, x.shape), indices.rank - 1
    require_shape(updates, [*indices.shape[:-1], *x.shape[depth:]], "the updates operand")

    def place(*i: Expr) -> list[Expr]:
        return [*(_position(indices.at(*i[:outer], k), x.shape[k]) for k in range(depth)), *i[outer:]]

    return scatter(x, updates, place, reduction, runs=x.rank - depth)


@lowers("TensorScatter", widen=False)
def tensor_scatter(cache: Tensor, new: Tensor, starts: Tensor | None, *, axis: int, mode: str) -> Tensor:
    d = axis_of(axis, cache.rank)
    require(d > 0, "the axis cannot be the batch axis")
    require_choice("mode", mode, ("linear", "circular"))
    require_shape(new, replaced(cache.shape, d, new.shape[d]), "the update")
    room = cache.shape[d] - new.shape[d]
    require(room >= 0, f"the update, {new}, is longer than the cache, {cache}")
    if starts is not None:
        require_shape(starts, cache.shape[:1], "write_indices")
        if mode == "linear":
            require_all_below(starts, room + 1, "an update does not lie inside the cache")
        else:  # wrapped in 64 bits, since an index saturates
            starts = elementwise(floor_mod, starts, cast(maximum(cache.shape[d], 1), I64))

    def element(*i: Expr) -> tuple[list[Dim], Expr]:
        start = 0 if starts is None else starts.index_at(i[0])
        position = clamp(start, 0, room) + i[d] if mode == "linear" else (start + i[d]) % maximum(cache.shape[d], 1)
        return replaced(i, d, position), new.at(*i)

    return update(cache, new.shape, element)


@lowers("OneHot", widen=False)
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int, opset: int) -> Tensor:
    """A negative index counts from the end since opset 11, and selects nothing before."""
    d = axis_of(axis, indices.rank + 1)
    require_shape(values, [2], "the values operand")
    classes = current().extent(item_of(depth, INDEX))

    def element(*i: Expr) -> Expr:
        hot = indices.index_at(*replaced(i, d))
        return where(equal(wrapped(hot, classes) if opset >= 11 else hot, i[d]), values.at(1), values.at(0))

    return compute(inserted(indices.shape, d, classes), element)


@lowers("ReverseSequence", widen=False)
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int, time_axis: int) -> Tensor:
    require({batch_axis, time_axis} == {0, 1}, "of batch_axis and time_axis, one must be 0 and the other 1")
    require(x.rank >= 2, f"{x} must have at least two axes")
    require_shape(lengths, [x.shape[batch_axis]], "sequence_lens")
    require_all_below(lengths, x.shape[time_axis] + 1, "a length is out of range")

    def element(*i: Expr) -> Expr:
        time, length = i[time_axis], lengths.index_at(i[batch_axis])
        return x[replaced(i, time_axis, where(time < length, length - 1 - time, time))]

    return compute(x.shape, element)
