"""The operators of ai.onnx.ml that prepare features."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from onnx_strata.dialects import dtypes
from onnx_strata.dialects.diagnostics import CompileError, Status
from onnx_strata.dialects.dtypes import F32, F64, I64, STRING
from onnx_strata.dialects.expr import Dim
from onnx_strata.passes.formulas.language import (
    Tensor,
    cast,
    compute,
    constant,
    elementwise,
    equal,
    is_nan,
    reduce_axes,
    require,
    size,
    where,
)
from onnx_strata.passes.formulas.ml.scores import as_rows
from onnx_strata.passes.formulas.numeric.reductions import Reducer, l1_norm, l2_norm
from onnx_strata.passes.formulas.operands import chosen, require_all, require_all_below
from onnx_strata.passes.formulas.registry import lowers_ml
from onnx_strata.passes.formulas.structure.lookup import positions
from onnx_strata.passes.formulas.structure.movement import concat

_NORMS: dict[str, Reducer] = {"MAX": partial(reduce_axes, "max"), "L1": l1_norm, "L2": l2_norm}


def _per_feature(x: Tensor, name: str, values: list[Any] | None) -> Tensor:
    """An attribute with one value for all features, or one for each along the last axis."""
    count = len(values or ())
    fits = equal(count, 1) | equal(count, x.shape[-1] if x.rank else 1)
    require(fits, f"its attribute {name} has {count} values, and needs one, or one per feature of {x}")
    return constant(np.squeeze(values or []), x.dtype)


@lowers_ml("Scaler")
def scaler(x: Tensor, *, offset: list[float], scale: list[float]) -> Tensor:
    x = x.astype(F64 if x.dtype is F64 else F32)
    return ((x - _per_feature(x, "offset", offset or [0])) * _per_feature(x, "scale", scale or [1])).astype(F32)


@lowers_ml("Normalizer")
def normalizer(x: Tensor, *, norm: str) -> Tensor:
    rows = as_rows(x).astype(F32)
    norms = chosen("norm", norm, _NORMS)(rows, [1], True)
    return (rows / elementwise(lambda n: where(equal(n, 0), 1, n), norms)).reshape(*x.shape)


@lowers_ml("Binarizer")
def binarizer(x: Tensor, *, threshold: float) -> Tensor:
    return elementwise(lambda v: cast((v if v.dtype.is_float else cast(v, F64)) > threshold, x.dtype), x)


@lowers_ml("Imputer")
def imputer(
    x: Tensor,
    *,
    imputed_value_floats: list[float],
    imputed_value_int64s: list[int],
    replaced_value_float: float,
    replaced_value_int64: int,
) -> Tensor:
    if x.dtype.is_float:
        old, new = replaced_value_float, _per_feature(x, "imputed_value_floats", imputed_value_floats)
    else:
        old, new = replaced_value_int64, _per_feature(x, "imputed_value_int64s", imputed_value_int64s)
    return elementwise(lambda v, fill: where(is_nan(v) if math.isnan(old) else equal(v, old), fill, v), x, new)


def _mapped(x: Tensor, keys: Any, values: Any, default: Any) -> Tensor:
    """The value of the last key that equals each element, or the default. `keys` and `values` are arrays."""
    require(keys.size == values.size, f"it has {keys.size} keys and {values.size} values")
    if x.dtype is not dtypes.from_numpy(keys.dtype):
        raise CompileError(f"its keys are {dtypes.from_numpy(keys.dtype)}, and its input is {x}")
    table = constant([default, *values.ravel().tolist()], dtypes.from_numpy(values.dtype))
    return elementwise(lambda position: table.at(position + 1), positions(x, keys.ravel().tolist()))


@lowers_ml("CategoryMapper")
def category_mapper(
    x: Tensor, *, cats_strings: list[str], cats_int64s: list[int], default_int64: int, default_string: str
) -> Tensor:
    strings, integers = np.array(cats_strings or [], STRING.numpy), np.array(cats_int64s or [], I64.numpy)
    if x.dtype is STRING:
        return _mapped(x, strings, integers, default_int64)
    return _mapped(x, integers, strings, default_string)


@lowers_ml("LabelEncoder")
def label_encoder_1(x: Tensor, *, classes_strings: list[str], **defaults: Any) -> Tensor:
    numbers = list(range(len(classes_strings or ())))
    return category_mapper(x, cats_strings=classes_strings, cats_int64s=numbers, **defaults)


def _only_array(attributes: dict[str, Any], prefix: str) -> Any:
    types = {"strings": STRING.numpy, "int64s": I64.numpy, "floats": F32.numpy, "tensor": None}
    given = [np.asarray(attributes[prefix + kind], own) for kind, own in types.items() if prefix + kind in attributes]
    if len(given) != 1:
        raise CompileError(f"it must have exactly one attribute {prefix}*, and has {len(given)}")
    return given[0]


@lowers_ml("LabelEncoder", since=2)
def label_encoder(x: Tensor, *, default_tensor: Any, **attributes: Any) -> Tensor:
    keys, values = _only_array(attributes, "keys_"), _only_array(attributes, "values_")
    default = attributes[{"f": "default_float", "i": "default_int64"}.get(values.dtype.kind, "default_string")]
    if default_tensor is not None:
        fits = default_tensor.size == 1 and default_tensor.dtype == values.dtype
        require(fits, "its attribute default_tensor must be one element of the values' type")
        default = default_tensor.item()
    return _mapped(x, keys, values, default)


@lowers_ml("OneHotEncoder")
def one_hot_encoder(x: Tensor, *, cats_strings: list[str], cats_int64s: list[int], zeros: int) -> Tensor:
    """With `zeros` = 0, an unknown category is `Status.VALUE`."""
    categories: list[Any] = cats_strings if x.dtype is STRING else cats_int64s
    require(bool(categories), f"its input is {x}, and it has no categories of that kind")
    found = positions(x if x.dtype is STRING else x.astype(I64), categories)
    if not zeros:
        require_all(found, lambda position: position >= 0, "a category is unknown", Status.VALUE)
    return compute([*x.shape, len(categories)], lambda *i: cast(equal(found.at(*i[:-1]), i[-1]), F32))


@lowers_ml("ArrayFeatureExtractor")
def array_feature_extractor(x: Tensor, indices: Tensor) -> Tensor:
    """A vector gives one row, as in ONNX Runtime."""
    require(x.rank > 0, f"{x} has no axis to select from")
    x = x if x.rank > 1 else as_rows(x)
    require_all_below(indices, x.shape[-1], f"an index is outside [0, {x.shape[-1]})")
    return compute([*x.shape[:-1], indices.size], lambda *i: x[(*i[:-1], indices.flat(i[-1]))])


@lowers_ml("FeatureVectorizer")
def feature_vectorizer(*inputs: Tensor, inputdimensions: list[Dim] | None) -> Tensor:
    """Each input's rows are cut, or padded with zeros, to its entry in `inputdimensions`."""
    parts = [x.reshape(x.shape[0], size(x.shape[1:])) if x.rank > 1 else as_rows(x) for x in inputs]
    widths = inputdimensions or [part.shape[1] for part in parts]
    require(len(widths) == len(parts), f"it has {len(parts)} inputs and {len(widths)} inputdimensions")
    fitted = (compute([part.shape[0], n], lambda *i: cast(part[i], F32)) for part, n in zip(parts, widths))
    return concat(*fitted, axis=1)
