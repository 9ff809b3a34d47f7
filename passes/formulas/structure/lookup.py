"""Finds run-time values in tables that are sorted at compile time."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from onnx_strata.dialects.strings import encoded
from onnx_strata.passes.formulas.prelude import *
from onnx_strata.passes.formulas.text.conversion import require_bounded


def look_up(r: Routine, key: Expr, table: Mapping[Any, int], dtype: DType = I32) -> Expr:
    """The table's number for `key`, or -1, by binary search. Any NaN matches a NaN in the table."""
    key, bound = r.let(key), current().settings.max_string
    possible = sorted(k for k in table if k == k and (key.dtype is not STRING or len(encoded(k)) <= bound))
    keys, numbers = constant(possible, key.dtype), constant([table[k] for k in possible], dtype)
    place = r.bisect(len(possible), lambda n: keys[n] < key)
    found = where((place < len(possible)) & equal(keys[place], key), numbers[place], -1)
    for_nan = [number for k, number in table.items() if k != k]
    return r.let(where(equal(key, key), found, for_nan[-1]) if for_nan else found)


def positions(x: Tensor, keys: list[Any]) -> Tensor:
    """Where each element last stands in `keys`, or -1."""
    require_bounded(x)
    r = Routine()
    y = r.array(I32, x.shape)
    for i in r.ranges(x.shape):
        y[i] = look_up(r, x.at(*i), {key: n for n, key in enumerate(keys)})
    return r.finish(y)[0]
