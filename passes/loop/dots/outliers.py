"""Keeps a matrix instruction exact on weights that it cannot take whole, by leaving their excess to extra steps.

A weight is an outlier if it is beyond the instruction's type, or if some activations could make a 16-bit sum of its
products saturate. The weights are constants, so every outlier is found at compile time.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from onnx_strata.dialects.dtypes import I16, U8
from onnx_strata.dialects.targets import Matrix

_SHORT_SUM = I16.limits[1] // U8.limits[1]
"""The most that the weights of one sign may add up to in a 16-bit sum."""


class ExtraSteps(NamedTuple):
    """Those of the n-th panel are from `starts[n]` up to `starts[n + 1]`."""

    starts: Any
    numbers: Any
    """The step of the depth whose activations each one reads."""
    weights: Any
    """Extra steps by a panel's columns by what a step reads."""


def in_steps(weights: Any, matrix: Matrix) -> Any:
    """Cuts the last axis into steps of the instruction's depth. The last is filled up with zeros."""
    padding = [(0, 0)] * (weights.ndim - 1) + [(0, -weights.shape[-1] % matrix.depth)]
    return np.pad(weights, padding).reshape(*weights.shape[:-1], -1, matrix.depth)


def _short_sums(matrix: Matrix) -> list[list[int]]:
    """The places in a step whose products meet in each 16-bit sum."""
    return [[k for k in range(matrix.depth) if k // 2 % 2 == half] for half in (0, 1)] if matrix.short_sums else []


def _fitting_part(steps: Any, matrix: Matrix) -> Any:
    part = steps.clip(*matrix.weights.limits)
    for places in _short_sums(matrix):
        rises, falls = (np.maximum(sign * part[..., places], 0).cumsum(-1).clip(0, _SHORT_SUM) for sign in (1, -1))
        part[..., places] = np.diff(rises - falls, prepend=0)
    return part


def _have_outliers(steps: Any, matrix: Matrix) -> Any:
    (lowest, highest), found = matrix.weights.limits, np.zeros(steps.shape[:-1], bool)
    if steps.min(initial=0) < lowest or steps.max(initial=0) > highest:
        found |= ((steps < lowest) | (steps > highest)).any(-1)
    for places in _short_sums(matrix):
        found |= sum(np.maximum(steps[..., k], 0) for k in places) > _SHORT_SUM
        found |= sum(np.minimum(steps[..., k], 0) for k in places) < -_SHORT_SUM
    return found


def split_outliers(steps: Any, matrix: Matrix, width: int) -> tuple[Any, ExtraSteps | None]:
    """`steps` is batch by columns by steps by what a step reads, in int16 or wider. Panels have `width` columns."""
    batch, column, number = where = np.nonzero(_have_outliers(steps, matrix))
    if not len(number):
        return steps, None
    panels, count = -(-steps.shape[1] // width), steps.shape[2]
    places, slot = np.unique((batch * panels + column // width) * count + number, return_inverse=True)
    usual, excess = steps.copy(), np.zeros((len(places), width, matrix.depth), steps.dtype)
    usual[where] = _fitting_part(steps[where], matrix)
    excess[slot, column % width] = steps[where] - usual[where]
    rounds = []
    while len(places):
        rounds.append((places, part := _fitting_part(excess, matrix)))
        is_left = (excess != part).any((1, 2))
        places, excess = places[is_left], (excess - part)[is_left]
    places, weights = map(np.concatenate, zip(*rounds))
    order = places.argsort(kind="stable")
    starts = np.searchsorted(places[order], np.arange(len(steps) * panels + 1) * count)
    return usual, ExtraSteps(starts.astype(np.int32), (places[order] % count).astype(np.int32), weights[order])
