"""The operators on sequences and optionals."""

from __future__ import annotations

from itertools import accumulate
from typing import Any

import onnx

from onnx_strata.dialects import dtypes, index, scalar
from onnx_strata.dialects.diagnostics import CompileError, Status
from onnx_strata.dialects.dtypes import BOOL, I64, INDEX
from onnx_strata.dialects.expr import Dim, Expr, to_dim
from onnx_strata.dialects.types import TensorType, is_varying
from onnx_strata.passes.formulas.builder import SMALL, current
from onnx_strata.passes.formulas.containers import Listed, Optional, Packed, Sequence
from onnx_strata.passes.formulas.control import repeat
from onnx_strata.passes.formulas.language import (
    Tensor,
    axis_of,
    cast,
    ceildiv,
    clamp,
    compute,
    dims,
    equal,
    full,
    maximum,
    minimum,
    reduce_axes,
    replaced,
    require,
    require_all,
    require_shape,
    undefined,
    update,
    wrapped,
)
from onnx_strata.passes.formulas.registry import lowers
from onnx_strata.passes.formulas.structure.movement import concat, cut
from onnx_strata.passes.formulas.structure.subgraphs import take
from onnx_strata.passes.formulas.tracer import Subgraph, Value


@lowers("SequenceEmpty")
def sequence_empty(*, dtype: int = onnx.TensorProto.FLOAT) -> Sequence:
    return Listed([], dtypes.from_onnx(dtype))


@lowers("SequenceConstruct", widen=False)
def sequence_construct(*items: Tensor) -> Sequence:
    return Listed(items, items[0].dtype)


@lowers("SequenceLength", containers=True)
def sequence_length(sequence: Sequence) -> Tensor:
    return full((), index.lift(sequence.count), I64)


def _position(position: Tensor | int, count: Dim, extra: int = 0) -> Dim:
    """A position from the front. `extra` is 1 where it may be one past the last tensor."""
    place = wrapped(position.item() if isinstance(position, Tensor) else position, count)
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


def _collected(count: Dim, make: Any, *state: Tensor) -> list[Sequence]:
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
    require(scalar.all_of(equal(x.count, count) for x in sequences), "the sequences differ in length")

    def one(position: Dim) -> list[Tensor]:
        return body(*(x.at(position) if isinstance(x, Sequence) else x for x in operands))

    if count != 0 and all(isinstance(x, Listed) for x in sequences):
        return [Listed(items, items[0].dtype) for items in zip(*map(one, range(count)))]
    return _collected(count, one)


@lowers("SplitToSequence", widen=False)
def split_to_sequence(x: Tensor, split: Tensor | None, *, axis: int, keepdims: int) -> Sequence:
    d = axis_of(axis, x.rank)
    total = x.shape[d]
    if split is None or split.rank == 0:
        each = 1 if split is None else dims(split)[0]
        require(index.lift(each) > 0, "the length of the parts is not positive", Status.VALUE)
        each = current().extent(clamp(each, 1, maximum(total, 1)))
        count = ceildiv(total, each)

        def part(n: Dim) -> list[Tensor]:
            length = 1 if each == 1 else clamp(total - n * each, 0, each)
            return [take(x, d, n) if split is None and not keepdims else cut(x, d, n * each, length)]

        listed = isinstance(count, int) and count <= SMALL
        return Listed([part(n)[0] for n in range(count)], x.dtype) if listed else _collected(count, part)[0]
    require_all(split, lambda n: (n >= 0) & (cast(n, INDEX) <= total), "a part's length is out of range", Status.SHAPE)
    require(equal(cast(reduce_axes("add", split, [0]).item(), INDEX), total), f"the parts do not add up to {total}")
    if split.type.is_static and split.type.capacity <= SMALL:
        sizes = [current().extent(clamp(n, 0, total)) for n in dims(split)]
        return Listed([cut(x, d, start, n) for start, n in zip(accumulate(sizes, initial=0), sizes)], x.dtype)

    def following(n: Expr, start: Tensor) -> list[Tensor]:
        first = current().extent(clamp(cast(start.at(), INDEX), 0, total))
        length = clamp(cast(split[n], INDEX), 0, total - first)
        return [full((), first + length, I64), cut(x, d, first, length)]

    return _collected(split.shape[0], following, full((), 0, I64))[0]


@lowers("ConcatFromSequence", containers=True)
def concat_from_sequence(sequence: Sequence, *, axis: int, new_axis: int) -> Tensor:
    require(index.lift(sequence.count) > 0, "the sequence is empty")
    element = sequence.type.element
    d = axis_of(axis, len(element.shape) + new_axis)

    def widened(x: Tensor) -> Tensor:
        return x.reshape(*x.shape[:d], 1, *x.shape[d:]) if new_axis else x

    if isinstance(sequence, Listed):
        return concat(*map(widened, sequence.items), axis=d)
    assert isinstance(sequence, Packed)
    count, first = current().extent(sequence.count), widened(sequence.at(0))
    if not any(map(is_varying, element.shape)):
        shape = [count, *first.shape]
        stacked = compute(shape, lambda *i: sequence.data.at(index.flatten(i, shape)))
        moved = stacked.transpose([*range(1, d + 1), 0, *range(d + 1, first.rank + 1)])
        return moved.reshape(*replaced(first.shape, d, count * first.shape[d]))
    room = sequence.type.capacity * index.largest(first.shape[d])

    def append(step: Expr, result: Tensor, filled: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        x, start = widened(sequence.at(step)), cast(filled.at(), INDEX)
        require_shape(x, replaced(first.shape, d, x.shape[d]), "a tensor of the sequence")
        extents = replaced(first.shape, d, x.shape[d])
        result = update(result, extents, lambda *i: (replaced(i, d, i[d] + start), x.at(*i)))
        return [result, full((), start + x.shape[d], I64)], []

    start = [undefined(TensorType.of(element.dtype, replaced(first.shape, d, room))), full((), 0, I64)]
    (result, filled), _ = repeat(count, start, append)
    return compute(replaced(first.shape, d, minimum(maximum(cast(filled.at(), INDEX), 0), room)), result.at)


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
    return Optional(empty.packed(empty.type.of(TensorType.of(empty.type.element.dtype, shape), 1)))


@lowers("OptionalHasElement", widen=False, containers=True)
def optional_has_element(x: Value) -> Tensor:
    return full((), x.present if isinstance(x, Optional) else x is not None, BOOL)


@lowers("OptionalGetElement", widen=False, containers=True)
def optional_get_element(x: Value) -> Value:
    if not isinstance(x, Optional):
        return x
    require(x.present, "the optional is empty", Status.VALUE)
    return x.content.at(0) if x.flag is None else x.content
