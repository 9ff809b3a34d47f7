"""The value that `--input-value` gives an input: reading it, fitting it to the input's type, and spelling it."""

from __future__ import annotations

import hashlib
import json
import math
import re
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from onnx_strata.dialects import dtypes
from onnx_strata.dialects.diagnostics import CompileError
from onnx_strata.dialects.tensor_protos import array_of
from onnx_strata.reading.arrays import converted, load_numpy
from onnx_strata.reading.declared_types import declared_dims

_MOST_SPELT = 16
_SPELLINGS = {"true": "true", "false": "false", "inf": "Infinity", "nan": "NaN"}


def fitted(given: Any, declared: onnx.ValueInfoProto) -> Any:
    """`given` as an array of the input's type. It is an array, nested lists, a path, or the text of the flag."""
    try:
        if not declared.type.HasField("tensor_type"):
            raise ValueError("it is no tensor")
        dtype = dtypes.from_onnx(declared.type.tensor_type.elem_type)
        array = converted(_as_array(_read(given, dtype), dtype), dtype)
        return _shaped(array, declared_dims(declared.type)) if declared.type.tensor_type.HasField("shape") else array
    except (ValueError, OverflowError) as error:
        raise CompileError(f"input '{declared.name}' cannot be fixed to that value: {error}") from error


def spelt(value: Any) -> str:
    """The elements, or for many of them a checksum."""
    array = np.asarray(value)
    if array.size > _MOST_SPELT:
        data = repr(array.tolist()).encode() if array.dtype.kind in "OU" else array.tobytes()
        return f"sha256:{hashlib.sha256(data).hexdigest()[:16]}"
    return ",".join(str(x).lower() if array.dtype == bool else str(x) for x in array.flat)


def file_named(given: Any) -> Path | None:
    """The file that holds the value, if it is given as one."""
    if isinstance(given, str) and given.startswith("@"):
        return Path(given[1:])
    return given if isinstance(given, Path) else None


def _read(given: Any, dtype: dtypes.DType) -> Any:
    if file := file_named(given):
        return _load(file)
    if not isinstance(given, str) or (dtype is dtypes.STRING and not given.startswith(("[", '"'))):
        return given
    if dtype is not dtypes.STRING:
        given = re.sub(r"[A-Za-z]+", lambda word: _SPELLINGS.get(word[0].lower(), word[0]), given)
        given = re.sub(r"(?<![0-9])\.(?=[0-9])", "0.", given)  # JSON wants a digit on each side of a point
        given = re.sub(r"(?<=[0-9])\.(?![0-9])", ".0", given)
    try:
        items = json.loads(f"[{given}]")
    except json.JSONDecodeError:
        raise ValueError("write a number, true or false, a list such as 1,2 or [[1],[2]], or @FILE.npy") from None
    return items[0] if len(items) == 1 else items


def _load(path: Path) -> Any:
    try:
        loaded = array_of(onnx.TensorProto.FromString(path.read_bytes())) if path.suffix == ".pb" else load_numpy(path)
        if isinstance(loaded, dict):
            raise ValueError("it is an archive of arrays")
    except (OSError, DecodeError, ValueError, CompileError) as error:
        raise ValueError(f"{path} is no readable .npy or .pb file ({error})") from error
    return loaded


def _as_array(value: Any, dtype: dtypes.DType) -> Any:
    """NumPy makes floats of a list of mixed numbers, which would round a large integer."""
    array = np.asarray(value)
    if isinstance(value, list) and dtype.is_integer and dtype.bits == 64 and array.dtype.kind == "f":
        return np.array(value, object).astype(dtype.numpy) if np.all(array == np.floor(array)) else array
    return array


def _shaped(array: Any, dims: list[int | str]) -> Any:
    """One element fills the shape, and a flat list is laid out in it. Open dimensions take what is given."""
    if array.ndim == len(dims) and all(isinstance(n, str) or n == actual for n, actual in zip(dims, array.shape)):
        return array
    least = [1 if isinstance(n, str) else n for n in dims]
    if array.ndim == 0:
        return np.full(least, array, array.dtype)
    if array.ndim == 1 and (opened := [d for d, n in enumerate(dims) if isinstance(n, str)]):
        least[opened[-1]] = array.size // max(math.prod(least), 1)
    if array.ndim > 1 or array.size != math.prod(least):
        shape = ",".join(str(n) or "?" for n in dims)
        raise ValueError(f"its shape is [{shape}], and that of the value is {list(array.shape)}")
    return array.reshape(least)
