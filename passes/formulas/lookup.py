"""Finds run-time values in tables that are sorted at compile time."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from onnx_strata.dialects.dtypes import I32, INDEX, STRING, DType
from onnx_strata.dialects.expr import Expr
from onnx_strata.dialects.strings import encoded
from onnx_strata.passes.formulas.builder import current
from onnx_strata.passes.formulas.language import Tensor, cast, constant, equal, where
from onnx_strata.passes.formulas.routine import Routine
from onnx_strata.passes.formulas.text.conversion import require_bounded


def find(r: Routine, key: Expr, table: Mapping[Any, int], dtype: DType = I32) -> Expr:
    """The table's number for `key`, or -1, by binary search. Any NaN matches a NaN in the table."""
    key, bound = r.let(key), current().settings.max_string
    possible = sorted(k for k in table if k == k and (key.dtype is not STRING or len(encoded(k)) <= bound))
    keys, numbers = constant(possible, key.dtype), constant([table[k] for k in possible], dtype)
    low, high = r.variable(0), r.variable(len(possible))
    with r.repeat(low.get < high.get):
        middle = r.let((low.get + high.get) // 2)
        below = r.let(keys[middle] < key)
        low.set(where(below, middle + 1, low.get))
        high.set(where(below, high.get, middle))
    found = where((low.get < len(possible)) & equal(keys[low.get], key), numbers[low.get], -1)
    for_nan = [number for k, number in table.items() if k != k]
    return r.let(where(equal(key, key), found, for_nan[-1]) if for_nan else found)


def positions(x: Tensor, keys: list[Any]) -> Tensor:
    """Where each element last stands in `keys`, or -1."""
    require_bounded(x)
    r = Routine()
    y = r.array(I32, x.shape)
    for i in r.ranges(x.shape):
        y[i] = find(r, x.at(*i), {key: n for n, key in enumerate(keys)})
    return r.finish(y)[0]


def index_at(table: Tensor, *place: Expr | int) -> Expr:
    """An element of a table of indices, at a place that is sure to be in range."""
    return cast(table.at(*place), INDEX)
