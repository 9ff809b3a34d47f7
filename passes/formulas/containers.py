"""Sequences, optionals and maps, as values inside formulas."""

from __future__ import annotations

from collections.abc import Sequence as Items
from functools import reduce

from onnx_strata.dialects import index, scalar
from onnx_strata.dialects.diagnostics import CompileError, Status
from onnx_strata.dialects.dtypes import I64, INDEX, DType
from onnx_strata.dialects.expr import Dim, Expr, to_dim
from onnx_strata.dialects.types import ABSENT, MapType, OptionalType, SequenceType, TensorType, is_varying, varying
from onnx_strata.passes.formulas.builder import current
from onnx_strata.passes.formulas.language import (
    Tensor,
    cast,
    clamp,
    compute,
    equal,
    flatten,
    full,
    maximum,
    require,
    size,
    sum_over,
    undefined,
    update,
    where,
)


def join_elements(a: TensorType, b: TensorType) -> TensorType:
    """The element type of a sequence that holds tensors of both."""
    if a.dtype is not b.dtype:
        raise CompileError(f"one sequence cannot hold both {a.dtype} and {b.dtype}")
    rank = max(len(a.shape), len(b.shape))
    pairs = zip(*([*map(index.lift, own.shape), *[index.lift(ABSENT)] * (rank - len(own.shape))] for own in (a, b)))
    return TensorType.of(a.dtype, [m if m is n else varying(min(m.lo, n.lo), max(m.hi, n.hi)) for m, n in pairs])


class Sequence:
    """Tensors of one element type. The two kinds differ in whether their number is known at compile time."""

    type: SequenceType

    @property
    def count(self) -> Dim:
        raise NotImplementedError

    def packed(self, own: SequenceType | None = None) -> Packed:
        """The same tensors in storage of the type `own`, which must have room for each."""
        raise NotImplementedError

    def parts(self) -> list[Tensor]:
        return self.packed().parts()

    def at(self, position: Dim) -> Tensor:
        """The tensor at a position that the caller has checked."""
        raise NotImplementedError


class Listed(Sequence):
    """A Python list of tensors. Building and reading one costs nothing at run time."""

    def __init__(self, items: Items[Tensor], dtype: DType) -> None:
        self.items = list(items)
        element = reduce(join_elements, [x.type for x in items] or [TensorType.of(dtype, ())])
        self.type = SequenceType.of(element, len(items))

    @property
    def count(self) -> Dim:
        return len(self.items)

    def at(self, position: Dim) -> Tensor:
        return self.items[position] if isinstance(position, int) else self.packed().at(position)

    def packed(self, own: SequenceType | None = None) -> Packed:
        own = own or self.type
        data, shapes, _ = (undefined(part) for part in own.parts().values())
        offset: Dim = 0
        for position, x in enumerate(self.items):
            data, shapes, offset = _put(data, offset, x), _put_shape(shapes, position, x), offset + x.size
        return Packed(own, data, shapes, full((), len(self.items), I64))


def _put(data: Tensor, offset: Dim, x: Tensor) -> Tensor:
    return update(data, x.shape, lambda *i: ([offset + flatten(i, x.shape)], x.at(*i)))


def _put_shape(shapes: Tensor, position: Dim, x: Tensor) -> Tensor:
    def extent(d: Expr) -> Expr:
        return reduce(lambda rest, n: where(equal(d, n), x.shape[n], rest), range(x.rank), index.lift(ABSENT))

    return update(shapes, shapes.shape[1:], lambda d: ([position, d], cast(extent(d), I64)))


class Packed(Sequence):
    """Tensors end to end in `data`, with a row of `shapes` each. What lies past the last of them is undefined."""

    def __init__(self, own: SequenceType, data: Tensor, shapes: Tensor, length: Tensor) -> None:
        self.type, self.data, self.shapes, self.length = own, data, shapes, length
        self.element = own.element

    def parts(self) -> list[Tensor]:
        return [self.data, self.shapes, self.length]

    @property
    def count(self) -> Dim:
        return to_dim(clamp(cast(self.length.item(), INDEX), 0, self.type.capacity))

    def extents(self, position: Dim) -> list[Dim]:
        """The shape of a tensor, with `ABSENT` for the axes past its rank."""
        return [
            clamp(cast(self.shapes[position, d], INDEX), n.lo, min(n.hi, scalar.INDEX_LIMIT)) if is_varying(n) else n
            for d, n in enumerate(map(index.lift, self.element.shape))
        ]

    def size_at(self, position: Dim) -> Dim:
        return size(abs(index.lift(n)) for n in self.extents(position))

    def offset(self, position: Dim) -> Dim:
        """Where a tensor starts in `data`."""
        if not any(map(is_varying, self.element.shape)):
            return _bound_once(position) * self.element.size
        total = compute(
            (), lambda: sum_over(self.type.capacity, lambda k: where(k < position, cast(self.size_at(k), I64), 0))
        )
        return _bound_once(clamp(cast(total.item(), INDEX), 0, self.data.size))

    def at(self, position: Dim) -> Tensor:
        extents, start = self.extents(position), self.offset(position)
        require(scalar.all_of(index.lift(n) >= 0 for n in extents), "the sequence's tensors differ in rank")
        shape = [_bound_once(maximum(n, 0)) for n in extents]
        return compute(shape, lambda *i: self.data[start + flatten(i, shape)])

    def packed(self, own: SequenceType | None = None) -> Packed:
        if own is None or own == self.type:
            return self
        require(self.count <= own.capacity, _too_long(own.capacity), Status.BOUND)
        data, shapes, _ = own.parts().values()
        rank, used = len(self.element.shape), self.offset(self.count)
        return Packed(
            own,
            update(data.shape, [clamp(used, 0, data.size)], lambda i: ([i], self.data[i])),
            compute(shapes.shape, lambda k, d: where(d < rank, self.shapes[k, d], ABSENT)),
            self.length,
        )

    def inserted(self, x: Tensor, position: Dim | None) -> Packed:
        """With `x` before a position that the caller has checked, or at the end, which takes no copy of the rest."""
        capacity = max(self.type.capacity, current().settings.max_sequence)
        element = join_elements(self.element, x.type) if self.count != 0 else x.type
        old = self.packed(SequenceType.of(element, capacity))
        require(old.count < capacity, _too_long(capacity), Status.BOUND)
        place = _bound_once(clamp(old.count if position is None else position, 0, capacity - 1))
        start = old.offset(place)
        data, shapes = (old.data, old.shapes) if position is None else old._shifted(place, start, 1, x.size)
        length = compute((), lambda: old.length.at() + 1)
        return Packed(old.type, _put(data, start, x), _put_shape(shapes, place, x), length)

    def erased(self, position: Dim) -> Packed:
        place = _bound_once(position)
        gap = _bound_once(self.size_at(place))
        data, shapes = self._shifted(place, self.offset(place), -1, -gap)
        return Packed(self.type, data, shapes, compute((), lambda: self.length.at() - 1))

    def _shifted(self, position: Dim, start: Dim, rows: int, elements: Dim) -> tuple[Tensor, Tensor]:
        """The data and the shapes, with all from a position on moved."""
        return (
            compute(self.data.shape, lambda i: self.data[where(i < start, i, i - elements)]),
            compute(self.shapes.shape, lambda k, d: self.shapes[where(k < position, k, k - rows), d]),
        )


def _bound_once(value: Dim) -> Dim:
    return current().extent(value, limited=False)


def _too_long(capacity: int) -> str:
    return f"a sequence is past its bound of {capacity} tensors, which --max-sequence raises"


class Optional:
    """An optional tensor is a sequence of at most one. An optional sequence has `flag` beside it."""

    def __init__(self, content: Sequence, flag: Tensor | None = None) -> None:
        self.content, self.flag = content, flag
        self.type = OptionalType(content.type.element if flag is None else content.type)

    @property
    def present(self) -> Expr:
        return index.lift(self.content.count) > 0 if self.flag is None else ~equal(self.flag.item(), 0)

    def parts(self) -> list[Tensor]:
        if self.flag is None:
            return self.content.packed(SequenceType.of(self.content.type.element, 1)).parts()
        return [*self.content.parts(), self.flag]


class Map:
    """`values` has the keys along its last axis: it is one map at rank 1, and a sequence of maps at rank 2."""

    def __init__(self, values: Tensor, keys: Items[int | str]) -> None:
        self.values, self.keys = values, tuple(keys)
        self.type = MapType.of(values.type, keys)

    def parts(self) -> list[Tensor]:
        return [self.values]
