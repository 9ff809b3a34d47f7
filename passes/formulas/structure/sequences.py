"""The operators on sequences and optionals."""

from __future__ import annotations

from collections.abc import Callable

import onnx

from onnx_strata.dialects import dtypes, index
from onnx_strata.dialects.diagnostics import CompileError, Status
from onnx_strata.dialects.dtypes import BOOL, F32, I64, INDEX
from onnx_strata.dialects.expr import Dim, Expr, to_dim
from onnx_strata.dialects.scalar import all_of
from onnx_strata.dialects.types import SequenceType, TensorType, is_varying
from onnx_strata.passes.formulas.builder import current
from onnx_strata.passes.formulas.containers import Listed, Optional, Packed, Sequence
from onnx_strata.passes.formulas.control import repeat
from onnx_strata.passes.formulas.known_values import SMALL
from onnx_strata.passes.formulas.language import (
    Tensor,
    Value,
    cast,
    ceildiv,
    clamp,
    compute,
    equal,
    flatten,
    full,
    inserted,
    maximum,
    reduce_axes,
    replaced,
    require,
    undefined,
    update,
)
from onnx_strata.passes.formulas.operands import (
    axis_of,
    dims,
    item_of,
    require_all,
    require_all_below,
    require_shape,
    wrapped,
)
from onnx_strata.passes.formulas.registry import lowers
from onnx_strata.passes.formulas.structure.movement import concat, cut, pieces, take
from onnx_strata.passes.formulas.tracer import Subgraph


@lowers("SequenceEmpty")
def sequence_empty(*, dtype: int = F32.onnx) -> Sequence:
    return Listed([], dtypes.from_onnx(dtype))


@lowers("SequenceConstruct", widen=False)
def sequence_construct(*items: Tensor) -> Sequence:
    return Listed(items, items[0].dtype)


@lowers("SequenceLength", containers=True)
def sequence_length(sequence: Sequence) -> Tensor:
    return full((), index.lift(sequence.count), I64)


def _position(position: Tensor | int, count: Dim, extra: int = 0) -> Dim:
    """A position from the front. `extra` is 1 where it may be one past the last tensor."""
    place = wrapped(item_of(position, INDEX), count)
    require((place >= 0) & (place < count + extra), "a position is outside the sequence", Status.INDEX)
    return to_dim(clamp(place, 0, max(index.largest(count) + extra - 1, 0)))


@lowers("SequenceAt", containers=True)
def sequence_at(sequence: Sequence, position: Tensor) -> Tensor:
    return sequence.at(_position(position, sequence.count))


@lowers("SequenceInsert", widen=False, containers=True)
def sequence_insert(sequence: Sequence, x: Tensor, position: Tensor | None = None) -> Sequence:
    if x.dtype is not sequence.type.element.dtype:
        raise CompileError(f"a tensor of {x.dtype} cannot go into a sequence of {sequence.type.element.dtype}")
    place = None if position is None else _position(position, sequence.count, 1)
    if isinstance(sequence, Listed) and not isinstance(place, Expr):
        items = list(sequence.items)
        items.insert(len(items) if place is None else place, x)
        return Listed(items, x.dtype)
    if sequence.type.capacity == 0:
        return Listed([x], x.dtype).packed()
    return sequence.packed().inserted(x, place)


@lowers("SequenceErase", containers=True)
def sequence_erase(sequence: Sequence, position: Tensor | None) -> Sequence:
    place = _position(position or -1, sequence.count)
    if isinstance(sequence, Listed) and isinstance(place, int):
        return Listed(replaced(sequence.items, place), sequence.type.element.dtype)
    return sequence.packed().erased(place)


def _collected(count: Dim, make: Callable[..., list[Tensor]], *state: Tensor) -> list[Sequence]:
    """Sequences of the tensors that `make(position, *state)` gives, after its next state, for each position."""

    def run(step: Expr, *values: Value) -> tuple[list[Value], list[Tensor]]:
        made = make(step, *values[: len(state)])
        return [*made[: len(state)], *map(sequence_insert, values[len(state) :], made[len(state) :])], []

    with current().scratch():
        kinds = [x.dtype for x in make(index.symbol("position", 0, index.largest(count)), *state)[len(state) :]]
    return repeat(count, [*state, *(Listed([], dtype) for dtype in kinds)], run, insertions=1)[0][len(state) :]


@lowers("SequenceMap", widen=False, containers=True)
def sequence_map(*operands: Value, body: Subgraph) -> list[Sequence]:
    sequences, count = [x for x in operands if isinstance(x, Sequence)], operands[0].count
    require(all_of(equal(x.count, count) for x in sequences), "the sequences differ in length")

    def one(position: Dim) -> list[Tensor]:
        return body(*(x.at(position) if isinstance(x, Sequence) else x for x in operands))

    if count != 0 and all(isinstance(x, Listed) for x in sequences):
        return [Listed(items, items[0].dtype) for items in zip(*map(one, range(count)))]
    return _collected(count, one)


def _equal_parts(x: Tensor, d: int, length: Dim, keepdims: int) -> Sequence:
    """The last part may be shorter."""
    require(length > 0, "the length of the parts is not positive", Status.VALUE)
    total = x.shape[d]
    each = current().extent(clamp(length, 1, maximum(total, 1)))
    count = ceildiv(total, each)

    def part(n: Dim) -> list[Tensor]:
        own = 1 if each == 1 else clamp(total - n * each, 0, each)
        return [cut(x, d, n * each, own) if keepdims else take(x, d, n)]

    if isinstance(count, int) and count <= SMALL:
        return Listed([part(n)[0] for n in range(count)], x.dtype)
    return _collected(count, part)[0]


def _common_length(lengths: Tensor) -> int | None:
    """The number that they are filled with, if there is one."""
    shortest, longest = current().interval(lengths.index_at(*current().variables(lengths.shape)))
    return shortest if shortest == longest >= 0 else None


def _given_parts(x: Tensor, d: int, lengths: Tensor) -> Sequence:
    total = x.shape[d]
    are_few = lengths.type.is_static and lengths.type.capacity <= SMALL
    if not are_few and (each := _common_length(lengths)) is not None:
        require_all(lengths, lambda n: equal(n, each), "a part's length is out of range", Status.SHAPE)
        require(equal(lengths.shape[0] * each, total), f"the parts do not add up to {total}")
        return _collected(lengths.shape[0], lambda n: [cut(x, d, n * each, each)])[0]
    require_all_below(lengths, total + 1, "a part's length is out of range", Status.SHAPE)
    require(equal(item_of(reduce_axes("add", lengths, [0]), INDEX), total), f"the parts do not add up to {total}")
    if are_few:
        return Listed(pieces(x, d, [current().extent(clamp(n, 0, total)) for n in dims(lengths)]), x.dtype)

    def following(n: Expr, start: Tensor) -> list[Tensor]:
        first = current().extent(clamp(start.index_at(), 0, total))
        length = clamp(cast(lengths[n], INDEX), 0, total - first)
        return [full((), first + length, I64), cut(x, d, first, length)]

    return _collected(lengths.shape[0], following, full((), 0, I64))[0]


@lowers("SplitToSequence", widen=False)
def split_to_sequence(x: Tensor, split: Tensor | None, *, axis: int, keepdims: int) -> Sequence:
    """`keepdims` applies only without `split`."""
    d = axis_of(axis, x.rank)
    if split is None:
        return _equal_parts(x, d, 1, keepdims)
    return _given_parts(x, d, split) if split.rank else _equal_parts(x, d, dims(split)[0], keepdims=True)


@lowers("ConcatFromSequence", containers=True)
def concat_from_sequence(sequence: Sequence, *, axis: int, new_axis: int) -> Tensor:
    require(index.lift(sequence.count) > 0, "the sequence is empty")
    element = sequence.type.element
    d = axis_of(axis, len(element.shape) + new_axis)

    def with_axis(x: Tensor) -> Tensor:
        return x.reshape(*inserted(x.shape, d, 1)) if new_axis else x

    if isinstance(sequence, Listed):
        return concat(*map(with_axis, sequence.items), axis=d)
    assert isinstance(sequence, Packed)
    count, first = current().extent(sequence.count), with_axis(sequence.at(0))
    if not any(map(is_varying, element.shape)):
        shape = [count, *first.shape]
        stacked = compute(shape, lambda *i: sequence.data.at(flatten(i, shape)))
        moved = stacked.transpose([*range(1, d + 1), 0, *range(d + 1, first.rank + 1)])
        return moved.reshape(*replaced(first.shape, d, count * first.shape[d]))
    room = sequence.type.capacity * index.largest(first.shape[d])

    def append(step: Expr, result: Tensor, filled: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        x, start = with_axis(sequence.at(step)), filled.index_at()
        extents = replaced(first.shape, d, x.shape[d])
        require_shape(x, extents, "a tensor of the sequence")
        result = update(result, extents, lambda *i: (replaced(i, d, i[d] + start), x.at(*i)))
        return [result, full((), start + x.shape[d], I64)], []

    start = [undefined(TensorType.of(element.dtype, replaced(first.shape, d, room))), full((), 0, I64)]
    (result, filled), _ = repeat(count, start, append)
    return compute(replaced(first.shape, d, clamp(filled.index_at(), 0, room)), result.at)


@lowers("Optional", widen=False, containers=True)
def optional(x: Value, *, type: str | None) -> Optional:
    if x is not None:
        return Optional(Listed([x], x.dtype)) if isinstance(x, Tensor) else Optional(x, full((), 1, I64))
    declared = onnx.TypeProto.FromString(bytes.fromhex(type or ""))
    if declared.HasField("sequence_type"):
        dtype = dtypes.from_onnx(declared.sequence_type.elem_type.tensor_type.elem_type)
        return Optional(Listed([], dtype), full((), 0, I64))
    empty = Listed([], dtypes.from_onnx(declared.tensor_type.elem_type))
    shape = [max(dim.dim_value, 0) for dim in declared.tensor_type.shape.dim]
    return Optional(empty.packed(SequenceType.of(TensorType.of(empty.type.element.dtype, shape), 1)))


@lowers("OptionalHasElement", widen=False, containers=True)
def optional_has_element(x: Value) -> Tensor:
    return full((), x.present if isinstance(x, Optional) else x is not None, BOOL)


@lowers("OptionalGetElement", widen=False, containers=True)
def optional_get_element(x: Value) -> Value:
    if not isinstance(x, Optional):
        return x
    require(x.present, "the optional is empty", Status.VALUE)
    return x.content.at(0) if x.flag is None else x.content
