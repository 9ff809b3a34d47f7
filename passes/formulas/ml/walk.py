"""Walks a forest with one loop, whose step has no branch.

Features become integer keys in the same order, so that every kind of test is `key > split`. A feature has one column
of keys where NaN is lowest and one where it is highest, as far as the trees need them. A node is two integers, a link
and a split, and its two children stand side by side. The link holds the distance to them, above the column to test:

    node += (link >> column_bits) + (keys[link & column_mask] > split)

A leaf's link is 0, and the key in column 0 is below every split, so a walk stays there. Its split is its row of votes.
Several trees step together until all are at a leaf, which hides the latency of each one's loads.
"""

from __future__ import annotations

import math
import operator
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from onnx_strata.dialects.diagnostics import CompileError
from onnx_strata.dialects.dtypes import F32, I32, I64, INDEX, DType
from onnx_strata.dialects.expr import Expr, Op
from onnx_strata.dialects.scalar import bitcast
from onnx_strata.passes.formulas.language import Tensor, cast, compute, constant, equal, full, is_nan, require, where
from onnx_strata.passes.formulas.ml.forest import EQ, GT, LEQ, LT, NEQ, Forest
from onnx_strata.passes.formulas.routine import Routine

_LANES = 8
"""Trees that step together."""

_COMBINE = {
    "add": operator.add,
    "min": lambda score, weight: where(is_nan(score) | (weight < score), weight, score),
    "max": lambda score, weight: where(is_nan(score) | (weight > score), weight, score),
}
_NO_VOTE = {"add": -0.0, "min": math.nan, "max": math.nan}
"""What leaves a score as it is, and what no vote can make it."""


def _key_type(dtype: DType) -> DType:
    return I32 if dtype is F32 else I64


def _keys(x: Tensor, columns: Any, dtype: DType) -> Tensor:
    """Column 0, and then one for each of `columns`: twice the feature, plus 1 where NaN is highest."""
    own = _key_type(dtype)
    top = own.limits[1]
    features, for_nan = constant([0, *columns // 2], I32), constant([-top, *np.where(columns % 2, top, -top)], own)

    def key(n: Expr, c: Expr) -> Expr:
        value = cast(x[n, features.at(c)], dtype)
        bits = bitcast(value, own)
        return where(is_nan(value) | equal(c, 0), for_nan.at(c), where(bits < 0, -(bits & top), bits))

    return compute([x.shape[0], len(columns) + 1], key)


def _as_greater(branches: Any, dtype: DType) -> tuple[Any, Any, Any]:
    """Each test's column, split and children (not greater, greater). Equality takes a second test, at the end."""
    mode, own = branches.mode, _key_type(dtype)
    top, is_upper_bound, is_equality = own.limits[1], np.isin(mode, (LEQ, LT)), np.isin(mode, (EQ, NEQ))
    bits = branches.split.astype(dtype.numpy).view(own.numpy).astype(np.int64)
    key = np.where(bits < 0, -(bits & top), bits)
    key = np.where(np.isnan(branches.split), np.where(is_upper_bound, 1 - top, top - 1), key)
    swapped = is_upper_bound | (mode == NEQ)
    low, high = np.where(swapped, [branches.yes, branches.no], [branches.no, branches.yes])
    nan_is_high = (branches.missing_is_true | (mode == NEQ)) != swapped
    first = np.stack([low, np.where(is_equality, len(mode) + np.cumsum(is_equality) - 1, high)], 1)
    return (
        np.concatenate([2 * branches.feature + nan_is_high, 2 * branches.feature[is_equality]]),
        np.concatenate([key - ~np.isin(mode, (LEQ, GT)), key[is_equality]]),
        np.concatenate([first, np.stack([high, low], 1)[is_equality]]),
    )


def _vote_rows(forest: Forest, nothing: float, dtype: DType) -> tuple[Any, Any, Any]:
    """The distinct rows of targets and of weights, and each leaf's row. One more leaf, the last, has no votes."""
    votes = forest.votes[np.argsort(forest.votes.leaf, kind="stable")]
    place = np.arange(len(votes)) - np.searchsorted(votes.leaf, votes.leaf)
    rows = np.empty((forest.leaves + 1, place.max(initial=0) + 1), [("target", np.int32), ("weight", dtype.numpy)])
    rows["target"], rows["weight"] = np.minimum(np.arange(rows.shape[1]), votes.target.max(initial=0)), nothing
    rows["target"][votes.leaf, place], rows["weight"][votes.leaf, place] = votes.target, votes.weight + 0.0
    _, first, row_of = np.unique(rows.view(f"V{rows[0].nbytes}").ravel(), return_index=True, return_inverse=True)
    return rows["target"][first], rows["weight"][first], row_of


class _Tables(NamedTuple):
    nodes: Tensor
    roots: Tensor
    columns: Any
    column_bits: int


def _lay_out(forest: Forest, row_of: Any, dtype: DType) -> _Tables:
    """A node is stored once for each parent. The roots are in groups of equal size, filled up with the empty leaf."""
    column, split, children = _as_greater(forest.branches, dtype)
    columns, column = np.unique(column, return_inverse=True)
    bits, groups = len(columns).bit_length(), math.ceil(len(forest.roots) / _LANES)
    roots = np.append(forest.roots, np.full(-len(forest.roots) % groups, ~forest.leaves))
    # A root stands near its children, so that distances are short.
    order = np.argsort(np.concatenate([np.arange(children.size) // 2, roots]), kind="stable")
    position, held = np.argsort(order), np.concatenate([children.ravel(), roots])[order]
    nodes, inner, branch = np.zeros((len(held), 2), np.int64), np.flatnonzero(held >= 0), held[held >= 0]
    nodes[inner, 0] = (position[2 * branch] - inner) << bits | column[branch] + 1
    nodes[inner, 1], nodes[held < 0, 1] = split[branch], row_of[~held[held < 0]]
    own = _key_type(dtype) if np.abs(nodes[:, 0]).max() < 1 << 31 else I64
    return _Tables(constant(nodes, own), constant(position[children.size :].reshape(groups, -1), I32), columns, bits)


def _descend(r: Routine, tables: _Tables, keys: Tensor, n: Expr, group: Expr) -> list[Expr]:
    """The row of votes that each tree of a group gives to row n."""
    nodes, bits = tables.nodes, tables.column_bits
    lanes = [r.variable(tables.roots.index_at(group, lane)) for lane in range(int(tables.roots.shape[1]))]
    with r.repeat(~equal(reduce(operator.or_, (nodes.at(node.get, 0) for node in lanes)), 0)):
        for node in lanes:
            link, split = nodes.at(node.get, 0), nodes.at(node.get, 1)
            greater = cast(keys.at(n, link & (1 << bits) - 1), nodes.dtype) > split
            node.set(node.get + cast(link >> bits, INDEX) + cast(greater, INDEX))
    return [r.let(nodes.index_at(node.get, 1)) for node in lanes]


def walk(forest: Forest, x: Tensor, targets: int, op: Op, dtype: DType) -> Tensor:
    """For each row and target, the weights combined by `op`. Where there are none, `is_unscored` holds."""
    if ((forest.votes.target < 0) | (forest.votes.target >= targets)).any():
        raise CompileError(f"a leaf's target or class is outside [0, {targets})")
    lowest, highest = int(forest.branches.feature.min(initial=0)), int(forest.branches.feature.max(initial=-1))
    require((x.shape[1] > highest) & (lowest >= 0), f"the trees read features {lowest} to {highest} of {x}")
    ids, weights, row_of = _vote_rows(forest, _NO_VOTE[op], dtype)
    tables, width = _lay_out(forest, row_of, dtype), ids.shape[1]
    ids, weights = None if (ids == np.arange(width)).all() else constant(ids, I32), constant(weights, dtype)
    keys, r = _keys(x, tables.columns, dtype), Routine()
    scores = r.copy(full([x.shape[0], targets], _NO_VOTE[op], dtype))
    for group, n in r.ranges([tables.roots.shape[0], x.shape[0]]):  # a group stays in the cache for all rows
        rows = _descend(r, tables, keys, n, group)
        for k in r.range(width):
            for row in rows:
                target = k if ids is None else r.let(ids.index_at(row, k))
                scores[n, target] = _COMBINE[op](scores[n, target], weights.at(row, k))
    return r.finish(scores)[0]


def is_unscored(score: Expr, op: Op) -> Expr:
    own = _key_type(score.dtype)
    return equal(bitcast(score, own), own.limits[0]) if op == "add" else is_nan(score)
