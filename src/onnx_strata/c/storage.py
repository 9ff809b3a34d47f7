"""How tensors lie in memory at the C interface and in weights."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnx_strata.dialects.dtypes import STRING, DType
from onnx_strata.dialects.strings import decoded, encoded


def to_memory(array: Any, dtype: DType, max_string: int) -> Any:
    """The bytes of an array. Raises ValueError for a string that no row can hold."""
    if dtype is STRING:
        rows = [text if isinstance(text, bytes) else encoded(text) for text in array.ravel().tolist()]
        if (longest := max(map(len, rows), default=0)) > max_string:
            raise ValueError(f"a string of {longest} bytes is past the bound of {max_string}, which --max-string sets")
        if b"\0" in b"".join(rows):
            raise ValueError("a string holds a NUL, which would end it in C")
        return np.array(rows, f"S{max_string + 1}").view(np.uint8)
    data = np.require(array, requirements=["C", "A"]).reshape(-1).view(np.uint8)
    if dtype.is_packed:
        return np.packbits(np.unpackbits(data[:, None], 1, dtype.bits, "little"), bitorder="little")
    return data


def from_memory(data: Any, dtype: DType, shape: Sequence[int], max_string: int) -> Any:
    """The array that the bytes start with."""
    count = math.prod(shape)
    if dtype is STRING:
        rows = data[: count * (max_string + 1)].view(f"S{max_string + 1}").tolist()
        return np.array([decoded(row.partition(b"\0")[0]) for row in rows], object).reshape(shape)
    if dtype.is_packed:
        bits = np.unpackbits(data, count=count * dtype.bits, bitorder="little").reshape(count, dtype.bits)
        data = np.packbits(bits, 1, "little").reshape(-1)
    return data[: count * dtype.numpy.itemsize].view(dtype.numpy).reshape(shape)
