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
from onnx_strata.reading.declared_types import declared_dims

_MOST_SPELT = 16
_SPELLINGS = {"true": "true", "false": "false", "inf": "Infinity", "nan": "NaN"}


def fitted(given: Any, declared: onnx.ValueInfoProto) -> Any:
    """`given` as an array of the input's type. It is an array, nested lists, a path, or the text of the flag."""
    try:
        if not declared.type.HasField("tensor_type"):
            raise ValueError("it is no tensor")
        dtype = dtypes.from_onnx(declared.type.tensor_type.elem_type)
        array = converted(np.asarray(_read(given, dtype)), dtype)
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


def _read(given: Any, dtype: dtypes.DType) -> Any:
    if isinstance(given, Path) or (isinstance(given, str) and given.startswith("@")):
        return _load(given if isinstance(given, Path) else Path(given[1:]))
    if not isinstance(given, str) or (dtype is dtypes.STRING and not given.startswith(("[", '"'))):
        return given
    if dtype is not dtypes.STRING:
        given = re.sub(r"[A-Za-z]+", lambda word: _SPELLINGS.get(word[0].lower(), word[0]), given)
        given = re.sub(
            r"(?<![0-9])\.|\.(?![0-9])", lambda dot: "0." if dot.string[dot.end() :][:1].isdigit() else ".0", given
        )
    try:
        items = json.loads(f"[{given}]")
    except json.JSONDecodeError:
        raise ValueError("write a number, true or false, a list such as 1,2 or [[1],[2]], or @FILE.npy") from None
    return items[0] if len(items) == 1 else items


def _load(path: Path) -> Any:
    try:
        return array_of(onnx.TensorProto.FromString(path.read_bytes())) if path.suffix == ".pb" else np.load(path)
    except (OSError, EOFError, DecodeError, ValueError) as error:
        raise ValueError(f"{path} is no readable .npy or .pb file ({error})") from error


def converted(array: Any, dtype: dtypes.DType) -> Any:
    """Floats are rounded. Any other change of a value is refused."""
    is_text = all(isinstance(x, str) for x in array.flat) if array.dtype.kind == "O" else array.dtype.kind == "U"
    if array.size and (is_text != (dtype is dtypes.STRING) or (array.dtype.kind in "OS" and not is_text)):
        raise ValueError(f"it takes {dtype}")
    if array.dtype.kind == "c" and dtype.kind != "complex":
        raise ValueError(f"it takes {dtype}, and is given complex numbers")
    with np.errstate(all="ignore"):
        result = array.astype(dtype.numpy)
    if dtype is not dtypes.STRING:
        lost = np.isfinite(array) != np.isfinite(result) if dtype.kind in ("float", "complex") else array != result
        if np.any(lost):
            raise ValueError(f"{array[lost].flat[0]} is no {dtype}")
    return result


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
