"""The tree ensembles of ai.onnx.ml. Their hit rates only advise on speed, and are not read.

As specified, base values and the transform always apply. ONNX Runtime skips the transform of a single target, and
some base values of targets that no leaf has voted for.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from onnx_strata.dialects.dtypes import F32, F64, DType
from onnx_strata.dialects.expr import Op
from onnx_strata.passes.formulas.language import Tensor, compute, constant, elementwise, require, where
from onnx_strata.passes.formulas.ml.forest import Forest, read_by_ids, read_by_positions, values_of
from onnx_strata.passes.formulas.ml.scores import (
    TRANSFORMS,
    as_rows,
    both_classes,
    class_labels,
    label_above,
    top_label,
    transformed,
)
from onnx_strata.passes.formulas.ml.walk import is_unscored, walk
from onnx_strata.passes.formulas.operands import chosen
from onnx_strata.passes.formulas.registry import lowers_ml

_AGGREGATES: dict[str, Op] = {"AVERAGE": "add", "SUM": "add", "MIN": "min", "MAX": "max"}
"""In the order that TreeEnsemble numbers them."""


def _precision(x: Tensor, tables: Mapping[str, Any]) -> DType:
    doubles = any(isinstance(table, np.ndarray) and table.dtype == F64.numpy for table in tables.values())
    return F64 if doubles or x.dtype is F64 else F32


def _filled(scores: Tensor, op: Op, unscored: float) -> Tensor:
    return elementwise(lambda score: where(is_unscored(score, op), unscored, score), scores)


def _aggregated(forest: Forest, x: Tensor, targets: int | None, function: str, dtype: DType) -> Tensor:
    op = chosen("aggregate_function", function, _AGGREGATES)
    require((targets or 0) > 0, "its attribute n_targets must be given, and positive")
    scores = _filled(walk(forest, as_rows(x), targets or 0, op, dtype), op, 0)
    return scores / len(forest.roots) if function == "AVERAGE" else scores


def _with_base(scores: Tensor, base: list[float]) -> Tensor:
    require(len(base) in (0, scores.shape[1]), f"it has {len(base)} base values for {scores.shape[1]} scores")
    return scores + constant(base, scores.dtype) if base else scores


@lowers_ml("TreeEnsemble", since=5)
def tree_ensemble(x: Tensor, *, n_targets: int, aggregate_function: int, post_transform: int, **tables: Any) -> Tensor:
    function = chosen("aggregate_function", aggregate_function, dict(enumerate(_AGGREGATES)))
    transform = chosen("post_transform", post_transform, dict(enumerate(TRANSFORMS.values())))
    return transform(_aggregated(read_by_positions(tables), x, n_targets, function, x.dtype))


@lowers_ml("TreeEnsembleRegressor")
def tree_regressor(x: Tensor, *, n_targets: int, aggregate_function: str, post_transform: str, **tables: Any) -> Tensor:
    scores = _aggregated(read_by_ids(tables, "target_"), x, n_targets, aggregate_function, _precision(x, tables))
    return transformed(_with_base(scores, values_of(tables, "base_values").tolist()), post_transform).astype(F32)


@lowers_ml("TreeEnsembleClassifier")
def tree_classifier(
    x: Tensor, *, classlabels_strings: list[str], classlabels_int64s: list[int], post_transform: str, **tables: Any
) -> tuple[Tensor, Tensor]:
    """With two classes and weights for only one, these speak for the second class, as in ONNX Runtime: as its
    probability if none is negative, and else as its margin. Otherwise the best class that has a score wins."""
    labels, base = class_labels(classlabels_strings, classlabels_int64s), values_of(tables, "base_values").tolist()
    forest, classes = read_by_ids(tables, "class_"), int(labels.size)
    totals = walk(forest, as_rows(x), classes, "add", _precision(x, tables))
    scores = _with_base(_filled(totals, "add", 0), [*base, 0] if classes == 2 and len(base) == 1 else base)
    if classes == 2 and len(voted := np.unique(forest.votes.target).tolist()) == 1:
        score = compute([scores.shape[0], 1], lambda n, _: scores.at(n, voted[0]))
        total = int(forest.votes.weight.min() >= 0)
        label = label_above(score, total / 2, labels)
        if voted == [0] and len(base) < 2:
            return label, both_classes(score, total, post_transform).astype(F32)
    else:
        label = top_label(scores if base else _filled(totals, "add", -math.inf), labels)
    return label, transformed(scores, post_transform).astype(F32)
