"""Python's values to and from the arrays that hold them: a list for a sequence, None for an empty optional."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from onnx_strata.dialects import dtypes, index, scalar
from onnx_strata.dialects.diagnostics import RunError, Status
from onnx_strata.dialects.dtypes import DType
from onnx_strata.dialects.types import ABSENT, MapType, OptionalType, SequenceType, TensorType


def blank(shape: Any, dtype: DType) -> Any:
    return np.full(shape, scalar.zero(dtype).value, dtype.numpy)


def _array(name: str, dtype: DType, value: Any) -> Any:
    if dtypes.from_numpy(getattr(value, "dtype", dtype.numpy)) is not dtype:
        raise ValueError(f"input '{name}' must be {dtype.numpy}, and is {value.dtype}")
    return np.asarray(value, dtype.numpy)


def to_parts(name: str, own: Any, value: Any) -> list[Any]:
    """The arrays of an input, in the order of `own.parts()`."""
    if isinstance(own, OptionalType):
        if isinstance(own.element, TensorType):
            return to_parts(name, SequenceType.of(own.element, 1), [] if value is None else [value])
        return [*to_parts(name, own.element, value or []), np.array(value is not None, np.int64)]
    if isinstance(own, MapType):
        if not isinstance(value, Mapping):
            raise ValueError(f"input '{name}' must be a dictionary")
        missing = scalar.zero(own.element.dtype).value
        return [np.array([value.get(key, missing) for key in own.keys or sorted(value)], own.element.dtype.numpy)]
    if isinstance(own, SequenceType):
        if not isinstance(value, list | tuple):
            raise ValueError(f"input '{name}' must be a list of arrays")
        return _packed(name, own, [_array(name, own.element.dtype, item) for item in value])
    return [_array(name, own.dtype, value)]


def _packed(name: str, own: SequenceType, items: list[Any]) -> list[Any]:
    bounds = [index.lift(n) for n in own.element.shape]
    if len(items) > own.capacity:
        message = (
            f"input '{name}' has {len(items)} tensors, past its bound of {own.capacity}, which --max-sequence sets"
        )
        raise RunError(Status.INPUT_SHAPE, message)
    shapes = np.zeros((own.capacity, len(bounds)), np.int64)
    for position, item in enumerate(items):
        shape = [*item.shape, *[ABSENT] * (len(bounds) - item.ndim)]
        if len(shape) != len(bounds) or not all(n.lo <= actual <= n.hi for n, actual in zip(bounds, shape)):
            raise RunError(Status.INPUT_SHAPE, f"input '{name}' is {own} and is given {list(item.shape)}")
        shapes[position] = shape
    room = own.parts()[""].size
    spare = room - sum(item.size for item in items) if isinstance(room, int) else 0
    data = np.concatenate([*(item.reshape(-1) for item in items), blank(spare, own.element.dtype)])
    return [data, shapes, np.array(len(items), np.int64)]


def from_parts(own: Any, parts: Iterator[Any]) -> Any:
    """The value that the next arrays hold."""
    if isinstance(own, OptionalType):
        if isinstance(own.element, TensorType):
            return next(iter(from_parts(SequenceType.of(own.element, 1), parts)), None)
        items = from_parts(own.element, parts)
        return items if next(parts) else None
    if isinstance(own, MapType):
        return to_dictionaries(own.keys, next(parts))
    if not isinstance(own, SequenceType):
        return next(parts)
    data, rows, count = next(parts), next(parts), int(next(parts))
    shapes = [[n for n in row if n != ABSENT] for row in rows[:count].tolist()]
    ends = np.cumsum([math.prod(shape) for shape in shapes], dtype=np.int64)
    return [piece.reshape(shape) for piece, shape in zip(np.split(data, ends), shapes)]


def to_dictionaries(keys: Sequence[int | str], values: Any) -> Any:
    """One for each row of a matrix, or a single one for a vector."""
    keys = keys or range(values.size)
    if values.ndim < 2:
        return dict(zip(keys, values.ravel().tolist()))
    return [dict(zip(keys, row)) for row in values.tolist()]
