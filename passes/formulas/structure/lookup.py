"""Finds run-time values in tables that are sorted at compile time."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

import numpy as np

from onnx_strata.dialects.dtypes import I32, STRING, DType
from onnx_strata.dialects.expr import Expr
from onnx_strata.dialects.strings import encoded
from onnx_strata.passes.formulas.language import Tensor, constant, equal, is_nan, where
from onnx_strata.passes.formulas.routine import Routine
from onnx_strata.passes.formulas.text.conversion import byte, require_bounded


def look_up(r: Routine, key: Expr, table: Mapping[Any, int], dtype: DType = I32) -> Expr:
    """The table's number for `key`, or -1, by binary search. Any NaN matches a NaN in the table."""
    if key.dtype is STRING:
        return _look_up_text(r, key, {encoded(text): number for text, number in table.items()}, dtype)
    key, ordered = r.let(key), sorted(k for k in table if k == k)
    keys, numbers = constant(ordered, key.dtype), constant([table[k] for k in ordered], dtype)
    place = r.bisect(len(ordered), lambda n: keys[n] < key)
    found = where((place < len(ordered)) & equal(keys[place], key), numbers[place], -1)
    for_nan = [number for k, number in table.items() if k != k]
    return r.let(where(is_nan(key), for_nan[-1], found) if for_nan else found)


def _look_up_text(r: Routine, text: Expr, table: Mapping[bytes, int], dtype: DType) -> Expr:
    """The keys lie end to end, each with its NUL. As strings, each would take a whole row of --max-string bytes."""
    ordered = sorted(key for key in table if 0 not in key)
    pool = constant(np.frombuffer(b"".join(key + b"\0" for key in ordered), np.uint8))
    starts = constant(np.cumsum([0, *(len(key) + 1 for key in ordered)]), I32)
    numbers = constant([*(table[key] for key in ordered), -1], dtype)

    def difference(n: Expr) -> tuple[Expr, Expr]:
        """The first bytes of key n and of the text that differ, or else their two NULs."""
        start, k = r.let(starts.index_at(n)), r.variable(0)
        ours, theirs = pool[start + k.get], byte(text, k.get)
        with r.repeat(equal(ours, theirs) & (theirs > 0)):
            k.set(k.get + 1)
        return ours, theirs

    place = r.bisect(len(ordered), lambda n: operator.lt(*difference(n)))
    return r.let(where(equal(*difference(place)), numbers.at(place), -1))


def positions(x: Tensor, keys: list[Any]) -> Tensor:
    """Where each element last stands in `keys`, or -1."""
    require_bounded(x)
    r = Routine()
    y = r.array(I32, x.shape)
    for i in r.ranges(x.shape):
        y[i] = look_up(r, x.at(*i), {key: n for n, key in enumerate(keys)})
    return r.finish(y)[0]
