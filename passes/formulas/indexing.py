"""Operators that read or write at positions that a tensor gives."""

from __future__ import annotations

from collections.abc import Sequence

from onnx_strata.dialects import scalar
from onnx_strata.dialects.diagnostics import Status
from onnx_strata.dialects.dtypes import BOOL, INDEX
from onnx_strata.dialects.expr import Dim, Expr
from onnx_strata.passes.formulas.builder import current
from onnx_strata.passes.formulas.language import (
    Tensor,
    axis_of,
    cast,
    clamp,
    compute,
    equal,
    maximum,
    primitive,
    replaced,
    require,
    require_all,
    require_indices,
    require_shape,
    update,
    where,
    within,
    wrapped,
)
from onnx_strata.passes.formulas.movement import cut
from onnx_strata.passes.formulas.registry import lowers
from onnx_strata.passes.formulas.routine import Array, Routine


def _checked_axis(x: Tensor, indices: Tensor, axis: int) -> int:
    """The axis along which `indices` addresses the elements of `x`, after checking that it can."""
    d = axis_of(axis, x.rank)
    fits = scalar.all_of(m <= n for m, n in zip(replaced(indices.shape, d), replaced(x.shape, d)))
    require(fits & (indices.rank == x.rank), f"the indices, {indices}, do not fit the other axes of {x}")
    require_indices(indices, x.shape[d])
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


def _combined(reduction: str, old: Expr, new: Expr) -> Expr:
    if old.dtype.kind == "complex" and reduction in ("add", "mul"):
        a, b, c, d = (primitive(part)(z) for z in (old, new) for part in ("real", "imag"))
        return primitive("complex")(*((a + c, b + d) if reduction == "add" else (a * c - b * d, a * d + b * c)))
    if old.dtype is BOOL:
        return old | new if reduction in ("add", "max") else old & new
    return primitive(reduction)(old, new)


def _deposit(y: Array, place: Sequence[Dim], value: Expr, reduction: str) -> None:
    known = reduction in ("none", "add", "mul", "max", "min")
    require(known, f"reduction '{reduction}' is not none, add, mul, max or min")
    y[place] = value if reduction == "none" else _combined(reduction, y[place], value)


def _position(checked: Expr, extent: Dim) -> Expr:
    """An index that was checked already. Clamping it proves its range, which spares each write a guard."""
    return clamp(wrapped(checked, extent), 0, extent - 1)


@lowers("Scatter", "ScatterElements", widen=False)
def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: str = "none") -> Tensor:
    """Updates apply in row-major order, so the last of several at one position stays."""
    d = _checked_axis(x, indices, axis)
    require_shape(updates, indices.shape, "the updates operand")
    r = Routine()
    y = r.copy(x)
    for i in r.ranges(indices.shape):
        _deposit(y, replaced(i, d, _position(indices.at(*i), x.shape[d])), updates.at(*i), reduction)
    return r.finish(y)[0]


@lowers("ScatterND", widen=False)
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    """Updates apply in row-major order, so the last of several at one position stays."""
    depth = _checked_depth(indices, x.shape)
    require_shape(updates, [*indices.shape[:-1], *x.shape[depth:]], "the updates operand")
    r = Routine()
    y = r.copy(x)
    for i in r.ranges(indices.shape[:-1]):
        place = [_position(indices.at(*i, k), x.shape[k]) for k in range(depth)]
        for j in r.ranges(x.shape[depth:]):
            _deposit(y, [*place, *j], updates.at(*i, *j), reduction)
    return r.finish(y)[0]


@lowers("TensorScatter", widen=False)
def tensor_scatter(cache: Tensor, new: Tensor, starts: Tensor | None, *, axis: int, mode: str) -> Tensor:
    d = axis_of(axis, cache.rank)
    require(d > 0, "the axis cannot be the batch axis")
    require(mode in ("linear", "circular"), f"mode '{mode}' is not linear or circular")
    require_shape(new, replaced(cache.shape, d, new.shape[d]), "the update")
    room = cache.shape[d] - new.shape[d]
    require(room >= 0, f"the update, {new}, is longer than the cache, {cache}")
    if starts is not None:
        require_shape(starts, cache.shape[:1], "write_indices")
        if mode == "linear":
            message = "an update does not lie inside the cache"
            require_all(starts, lambda start: within([cast(start, INDEX)], [room + 1]), message, Status.INDEX)

    def element(*i: Expr) -> tuple[list[Dim], Expr]:
        start = 0 if starts is None else cast(starts.at(i[0]), INDEX)
        position = clamp(start, 0, room) + i[d] if mode == "linear" else (start + i[d]) % maximum(cache.shape[d], 1)
        return replaced(i, d, position), new.at(*i)

    return update(cache, new.shape, element)


@lowers("OneHot", widen=False)
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int, opset: int = 11) -> Tensor:
    """A negative index counts from the end since opset 11, and selects nothing before."""
    d = axis_of(axis, indices.rank + 1)
    require_shape(values, [2], "the values operand")
    classes = current().extent(cast(depth.item(), INDEX))

    def element(*i: Expr) -> Expr:
        chosen = cast(indices.at(*replaced(i, d)), INDEX)
        return where(equal(wrapped(chosen, classes) if opset >= 11 else chosen, i[d]), values.at(1), values.at(0))

    return compute([*indices.shape[:d], classes, *indices.shape[d:]], element)


@lowers("ReverseSequence", widen=False)
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int, time_axis: int) -> Tensor:
    require({batch_axis, time_axis} == {0, 1}, "of batch_axis and time_axis, one must be 0 and the other 1")
    require(x.rank >= 2, f"{x} must have at least two axes")
    require_shape(lengths, [x.shape[batch_axis]], "sequence_lens")
    steps = x.shape[time_axis]
    require_all(lengths, lambda n: within([cast(n, INDEX)], [steps + 1]), "a length is out of range", Status.INDEX)

    def element(*i: Expr) -> Expr:
        time, length = i[time_axis], cast(lengths.at(i[batch_axis]), INDEX)
        return x[replaced(i, time_axis, where(time < length, length - 1 - time, time))]

    return compute(x.shape, element)
