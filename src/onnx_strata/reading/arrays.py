"""Arrays that a user gives: reading NumPy's files, and converting to a model's element type."""

from __future__ import annotations

import tokenize
from pathlib import Path
from typing import Any

import numpy as np

from onnx_strata.dialects import dtypes
from onnx_strata.dialects.constants import ARCHIVE_ERRORS


def load_numpy(file: Path) -> Any:
    """The array of a .npy file, or a dictionary of those in a .npz. Any fault is a `ValueError` with its cause."""
    try:
        with file.open("rb") as stream:
            loaded = np.load(stream, allow_pickle=False)
            return loaded if isinstance(loaded, np.ndarray) else {name: np.asarray(x) for name, x in loaded.items()}
    except (*ARCHIVE_ERRORS, MemoryError, SyntaxError, TypeError, tokenize.TokenError) as error:
        reason = "it holds Python objects, or is no NumPy file" if "pickle" in str(error) else error
        raise ValueError(getattr(error, "strerror", None) or reason) from error


def converted(array: Any, dtype: dtypes.DType) -> Any:
    """Floats are rounded. Any other change of a value is a `ValueError`."""
    if array.dtype.type is np.void and array.dtype.itemsize == dtype.numpy.itemsize and dtype.is_storage_only:
        return array.view(dtype.numpy)  # how NumPy saves bfloat16 and the like
    if array.dtype.type is np.void or array.dtype.kind in "mM":
        raise ValueError(f"it takes {dtype}")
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
