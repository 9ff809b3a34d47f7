"""Turns ONNX's tensors into arrays. Sizes are checked before anything is allocated."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import SparseTensorProto, TensorProto, helper, numpy_helper

from onnx_strata.dialects import dtypes
from onnx_strata.dialects.diagnostics import CompileError
from onnx_strata.dialects.limits import require_rank, require_within


def label(tensor: TensorProto) -> str:
    return f"tensor '{tensor.name}'" if tensor.name else "a tensor"


def _count(dims: Sequence[int], what: str) -> int:
    require_rank(len(dims), what=f"the rank of {what}")
    if any(n < 0 for n in dims):
        raise CompileError(f"the shape of {what}, {list(dims)}, has a negative extent")
    return math.prod(dims)


def _dtype(tensor: TensorProto) -> dtypes.DType:
    try:
        return dtypes.from_onnx(tensor.data_type)
    except CompileError as error:
        raise CompileError(f"{label(tensor)}: {error.message}") from error


def raw_size(tensor: TensorProto) -> int:
    """The bytes of `raw_data` that its type and shape call for."""
    dtype = _dtype(tensor)
    bits = dtype.bits if dtype.is_packed else 8 * dtype.numpy.itemsize
    return -(-_count(tensor.dims, label(tensor)) * bits // 8)


def dense_size(tensor: SparseTensorProto) -> int:
    return _count(tensor.dims, label(tensor.values)) * _dtype(tensor.values).numpy.itemsize


def array_of(tensor: TensorProto | SparseTensorProto) -> Any:
    if isinstance(tensor, SparseTensorProto):
        return _densified(tensor)
    if tensor.data_location == TensorProto.EXTERNAL:
        raise CompileError(f"the data of {label(tensor)} is in another file", help="give the model by its path")
    dtype, count = _dtype(tensor), _count(tensor.dims, label(tensor))
    misfit = f"the data of {label(tensor)} does not match its shape, {dtype}{list(tensor.dims)}"
    if tensor.HasField("raw_data") and dtype is not dtypes.STRING:
        found, wanted, unit = len(tensor.raw_data), raw_size(tensor), "bytes"
    else:
        found, unit = len(getattr(tensor, helper.tensor_dtype_to_field(tensor.data_type))), "values"
        wanted = raw_size(tensor) if dtype.bits in (2, 4) else count * (1 + (dtype.kind == "complex"))
    if found != wanted:
        raise CompileError(f"{misfit}: it has {found} {unit}, and needs {wanted}")
    try:
        array = numpy_helper.to_array(tensor)
    except (ValueError, TypeError) as error:
        raise CompileError(f"cannot read the data of {label(tensor)}: {error}") from error
    return array.view(np.uint8).astype(bool) if dtype is dtypes.BOOL else array  # any byte but 0 is true


def _densified(tensor: SparseTensorProto) -> Any:
    what, shape = f"sparse {label(tensor.values).removeprefix('a ')}", tuple(tensor.dims)
    require_within("bytes", dense_size(tensor), f"the dense form of {what}")
    values = array_of(tensor.values)
    places = array_of(tensor.indices) if tensor.HasField("indices") else np.zeros(0, np.int64)
    if values.ndim != 1 or places.dtype.kind != "i" or places.shape not in (values.shape, (values.size, len(shape))):
        raise CompileError(f"{what} does not have one integer index for each of its values")
    try:
        dense = np.full(shape, "" if values.dtype == object else 0, values.dtype)
        grid = (tuple(places.T), shape) if places.ndim == 2 else ((places,), (dense.size,))
        if values.size:
            dense.reshape(-1)[np.ravel_multi_index(*grid)] = values
    except ValueError as error:
        raise CompileError(f"{what} has an index outside its shape, {list(shape)}") from error
    return dense
