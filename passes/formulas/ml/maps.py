"""The operators of ai.onnx.ml that take or give maps. A map's keys are fixed at compile time, and only values move."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnx_strata.dialects.diagnostics import CompileError
from onnx_strata.dialects.dtypes import F32, I32, I64, STRING
from onnx_strata.passes.formulas.containers import Map
from onnx_strata.passes.formulas.language import Tensor, compute, constant, elementwise, equal, require, where
from onnx_strata.passes.formulas.ml.scores import as_rows, either_kind
from onnx_strata.passes.formulas.operands import chosen
from onnx_strata.passes.formulas.registry import lowers_ml
from onnx_strata.passes.formulas.text.conversion import from_text, to_text


@lowers_ml("ZipMap")
def zip_map(x: Tensor, *, classlabels_strings: list[str], classlabels_int64s: list[int]) -> Map:
    keys, rows = either_kind(classlabels_strings, classlabels_int64s, "class labels"), as_rows(x)
    require(equal(rows.shape[1], len(keys)), f"it has {len(keys)} labels for the columns of {x}")
    return Map(compute([rows.shape[0], len(keys)], rows.at), keys)


def _row(x: Any, keys: Sequence[int | str] | None) -> Tensor:
    """The values at these keys, and zero for a key that the map lacks. Without keys, all values."""
    if not isinstance(x, Map) or x.values.rank != 1:
        raise CompileError(f"it takes one map, and is given {x.type}")
    if keys is None or tuple(keys) == x.keys:
        return as_rows(x.values)
    require(bool(x.keys), "the keys of its map are not known at compile time")
    place = {key: n for n, key in enumerate(x.keys)}
    places = constant([place.get(key, -1) for key in keys], I32)
    return compute([1, len(keys)], lambda _, n: x.values[places.at(n)])


@lowers_ml("DictVectorizer", containers=True)
def dict_vectorizer(x: Map, *, string_vocabulary: list[str], int64_vocabulary: list[int]) -> Tensor:
    return _row(x, either_kind(string_vocabulary, int64_vocabulary, "vocabulary"))


@lowers_ml("CastMap", containers=True)
def cast_map(x: Map, *, cast_to: str, map_form: str, max_map: int) -> Tensor:
    """Values convert as in Cast. In the sparse form, an empty string stands for a key that is absent."""
    dtype = chosen("cast_to", cast_to, {"TO_FLOAT": F32, "TO_INT64": I64, "TO_STRING": STRING})
    sparse = chosen("map_form", map_form, {"DENSE": False, "SPARSE": True})
    require(max_map > 0 or not sparse, f"its attribute max_map is {max_map}, and must be positive")
    row = _row(x, range(max_map) if sparse else None)
    if dtype is STRING:
        return to_text(row)
    if row.dtype is not STRING:
        return row.astype(dtype)
    return from_text(elementwise(lambda text: where(equal(text, ""), "0", text), row) if sparse else row, dtype)
