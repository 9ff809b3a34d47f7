"""The linear models of ai.onnx.ml. They compute in float32."""

from __future__ import annotations

import numpy as np

from onnx_strata.dialects.dtypes import F32
from onnx_strata.passes.formulas.language import Tensor, constant, equal, require
from onnx_strata.passes.formulas.ml.scores import (
    as_rows,
    both_classes,
    class_labels,
    label_above,
    top_label,
    transformed,
)
from onnx_strata.passes.formulas.numeric.products import matmul
from onnx_strata.passes.formulas.registry import lowers_ml


def matrix_of(name: str, values: list[float] | None, rows: int, x: Tensor) -> Tensor:
    """An attribute as rows that are as long as those of `x`."""
    count = len(values or ())
    message = f"its attribute {name} has {count} values, and needs {rows} for each column of {x}"
    require(rows > 0 and count % rows == 0, message)
    require(equal(count // rows, x.shape[1]), message)
    return constant(np.reshape(values or [], (rows, count // rows)), F32)


def affine(x: Tensor, coefficients: list[float], intercepts: list[float] | None, targets: int) -> Tensor:
    x = as_rows(x).astype(F32)
    require(len(intercepts or ()) in (0, 1, targets), f"it has {len(intercepts or ())} intercepts for {targets} scores")
    product = matmul(x, matrix_of("coefficients", coefficients, targets, x).T)
    return product + constant(intercepts, F32) if intercepts else product


@lowers_ml("LinearRegressor")
def linear_regressor(
    x: Tensor, *, coefficients: list[float], intercepts: list[float], targets: int, post_transform: str
) -> Tensor:
    return transformed(affine(x, coefficients, intercepts, targets), post_transform)


@lowers_ml("LinearClassifier")
def linear_classifier(
    x: Tensor,
    *,
    coefficients: list[float],
    intercepts: list[float],
    classlabels_strings: list[str],
    classlabels_ints: list[int],
    multi_class: int,
    post_transform: str,
) -> tuple[Tensor, Tensor]:
    """One row of coefficients for two classes scores the second. `multi_class` only tells how it was trained."""
    labels = class_labels(classlabels_strings, classlabels_ints)
    has_one_row = len(coefficients or ()) == as_rows(x).shape[1]
    targets = len(intercepts) if intercepts else 1 if has_one_row else int(labels.size)
    scores = affine(x, coefficients, intercepts, targets)
    if targets == 1 and labels.size == 2:
        return label_above(scores, 0, labels), both_classes(scores, 1, post_transform)
    return top_label(scores, labels), transformed(scores, post_transform)
