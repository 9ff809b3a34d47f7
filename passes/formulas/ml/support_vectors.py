"""The support vector machines of ai.onnx.ml. They compute in float32."""

from __future__ import annotations

from itertools import accumulate

import numpy as np

from onnx_strata.dialects.dtypes import F32, F64, I32
from onnx_strata.dialects.expr import Expr
from onnx_strata.passes.formulas.language import (
    Tensor,
    cast,
    clamp,
    compute,
    constant,
    elementwise,
    equal,
    exp,
    full,
    maximum,
    minimum,
    power,
    reduce_axes,
    require,
    sum_over,
    tanh,
    where,
)
from onnx_strata.passes.formulas.ml.linear import affine, matrix_of
from onnx_strata.passes.formulas.ml.scores import as_rows, both_classes, class_labels, top_label, transformed
from onnx_strata.passes.formulas.numeric.activations import sigmoid
from onnx_strata.passes.formulas.numeric.products import matmul
from onnx_strata.passes.formulas.operands import require_choice
from onnx_strata.passes.formulas.registry import lowers_ml
from onnx_strata.passes.formulas.routine import Array, Routine


def _kernels(x: Tensor, vectors: list[float], count: int, kernel_type: str, params: list[float] | None) -> Tensor:
    """The kernel of each row with each support vector."""
    require_choice("kernel_type", kernel_type, ("LINEAR", "POLY", "RBF", "SIGMOID"))
    require(len(params or ()) in (0, 3), "its attribute kernel_params must hold gamma, coef0 and degree")
    x, (gamma, coef0, degree) = as_rows(x).astype(F32), params or (0.0, 0.0, 0.0)
    support = matrix_of("support_vectors", vectors, count, x)
    if kernel_type == "RBF":
        distances = compute(
            [x.shape[0], count], lambda n, v: sum_over(x.shape[1], lambda f: (d := x.at(n, f) - support.at(v, f)) * d)
        )
        return elementwise(exp, distances * -gamma)
    dots = matmul(x, support.T)
    if kernel_type == "POLY":
        return elementwise(power, dots * gamma + coef0, degree)
    return elementwise(tanh, dots * gamma + coef0) if kernel_type == "SIGMOID" else dots


@lowers_ml("SVMRegressor")
def svm_regressor(
    x: Tensor,
    *,
    coefficients: list[float],
    support_vectors: list[float],
    n_supports: int,
    kernel_type: str,
    kernel_params: list[float],
    rho: list[float],
    one_class: int,
    post_transform: str,
) -> Tensor:
    """Without support vectors, the model is linear."""
    features = _kernels(x, support_vectors, n_supports, kernel_type, kernel_params) if n_supports else x
    score = affine(features, coefficients, rho, 1)
    return transformed(elementwise(lambda s: where(s > 0, 1.0, -1.0), score) if one_class else score, post_transform)


def _pair_scores(kernels: Tensor, coefficients: list[float], counts: list[int], rho: list[float]) -> Tensor:
    """The margin of class i over class j, for each i < j. A class's vectors have a coefficient per other class."""
    rows, classes = kernels.shape[0], len(counts)
    pairs, starts = constant(np.triu_indices(classes, 1), I32), constant([0, *accumulate(counts)], I32)
    require(len(rho or ()) == pairs.shape[1], "its attribute rho needs one value per pair of classes")
    weights, offsets = matrix_of("coefficients", coefficients, classes - 1, kernels), constant(rho, F64)
    r = Routine()
    shares = r.array(F64, [rows, classes, classes - 1])
    for n, own, other in r.ranges(shares.shape):
        first, total = r.let(starts.index_at(own)), r.variable(cast(0.0, F64))
        for v in r.range(starts.index_at(own + 1) - first):
            total.set(total.get + cast(weights.at(other, first + v) * kernels.at(n, first + v), F64))
        shares[n, own, other] = total.get
    (share,) = r.finish(shares)

    def margin(n: Expr, pair: Expr) -> Expr:
        i, j = pairs.index_at(0, pair), pairs.index_at(1, pair)
        return cast(share.at(n, i, j - 1) + share.at(n, j, i) + offsets.at(pair), F32)

    return compute([rows, pairs.shape[1]], margin)


def _against(wins: Tensor, classes: int) -> Tensor:
    """From each pair's chance that its first class wins, the chance [n, i, j] that i beats j, which is 0 for i = j."""

    def chance(n: Expr, i: Expr, j: Expr) -> Expr:
        low, high = minimum(i, j), maximum(i, j)
        first_wins = wins[n, low * (2 * classes - low - 1) // 2 + high - low - 1]
        return where(equal(i, j), 0, where(i < j, first_wins, 1 - first_wins))

    return compute([wins.shape[0], classes, classes], chance)


def _dot(r: Routine, p: Array, n: Expr, other: Array | Tensor, *row: Expr) -> Expr:
    total = r.variable(0.0)
    for j in r.range(p.shape[1]):
        total.set(total.get + p[n, j] * other[(*row, j)])
    return total.get


def _coupled(beats: Tensor) -> Tensor:
    """Class probabilities from pairwise ones, by the second method of Wu, Lin and Weng: the p that minimises p Q p.

    Like libsvm, it stops after 100 sweeps, or when Q p is level to within 0.005 / classes.
    """
    rows, classes = beats.shape[0], int(beats.shape[1])
    diagonal = compute([rows, classes], lambda n, i: sum_over(classes, lambda j: beats.at(n, j, i) * beats.at(n, j, i)))
    q = compute(beats.shape, lambda n, i, j: where(equal(i, j), diagonal[n, i], -beats[n, i, j] * beats[n, j, i]))
    r = Routine()
    p, slope = r.copy(full([rows, classes], 1 / classes, F32)), r.array(F32, [classes])
    for n in r.range(rows):
        sweeps = r.variable(100)
        with r.repeat(sweeps.get > 0):
            for i in r.range(classes):
                slope[i] = _dot(r, p, n, q, n, i)
            level, error = _dot(r, p, n, slope), r.variable(0.0)
            for i in r.range(classes):
                error.set(maximum(error.get, abs(slope[i] - level)))
            unsettled = error.get >= 0.005 / classes
            sweeps.set(where(unsettled, sweeps.get - 1, 0))
            for i in r.range(where(unsettled, classes, 0)):
                step = r.let((_dot(r, p, n, slope) - slope[i]) / q[n, i, i])
                p[n, i] += step
                for j in r.range(classes):
                    slope[j] = (slope[j] + step * q[n, i, j]) / (1 + step)
                    p[n, j] /= 1 + step
    return r.finish(p)[0]


@lowers_ml("SVMClassifier")
def svm_classifier(
    x: Tensor,
    *,
    coefficients: list[float],
    support_vectors: list[float],
    vectors_per_class: list[int] | None,
    kernel_type: str,
    kernel_params: list[float],
    rho: list[float],
    prob_a: list[float] | None,
    prob_b: list[float] | None,
    classlabels_strings: list[str],
    classlabels_ints: list[int],
    post_transform: str,
) -> tuple[Tensor, Tensor]:
    """Pairs of classes vote for the label. The scores are the pairs' margins, or with `prob_a` the classes'
    probabilities. Without support vectors, the model is linear, with the first `rho` as every intercept."""
    labels, counts = class_labels(classlabels_strings, classlabels_ints), vectors_per_class or []
    classes = int(labels.size)
    if not any(counts):
        scores = affine(x, coefficients, rho and rho[:1], classes)
        return top_label(scores, labels), transformed(scores, post_transform)
    require(len(counts) == classes and min(counts) >= 0, f"its attribute vectors_per_class needs {classes} counts")
    kernels = _kernels(x, support_vectors, sum(counts), kernel_type, kernel_params)
    scores = _pair_scores(kernels, coefficients, counts, rho)
    won = _against(elementwise(lambda margin: cast(margin > 0, F32), scores), classes)
    label = top_label(reduce_axes("add", won, [2], keepdims=False), labels)
    if prob_a or prob_b:
        require(len(prob_a or ()) == len(prob_b or ()) == len(rho), "prob_a and prob_b must be as long as rho")
        logits = scores * constant(prob_a, F32) + constant(prob_b, F32)
        scores = _coupled(_against(elementwise(lambda z: clamp(sigmoid(-z), 1e-7, 1 - 1e-7), logits), classes))
    elif classes == 2:
        return label, both_classes(scores, int(post_transform != "NONE"), post_transform)
    return label, transformed(scores, post_transform)
