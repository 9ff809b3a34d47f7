"""What the models of ai.onnx.ml share: rows of features in, and transformed scores and labels out."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from onnx_strata.dialects.diagnostics import CompileError
from onnx_strata.dialects.dtypes import I64, STRING
from onnx_strata.dialects.expr import Expr
from onnx_strata.passes.formulas.language import (
    Tensor,
    cast,
    compute,
    constant,
    elementwise,
    equal,
    exp,
    log,
    min_over,
    minimum,
    reduce_axes,
    require,
    sqrt,
    where,
)
from onnx_strata.passes.formulas.layers.normalization import softmax
from onnx_strata.passes.formulas.numeric.activations import sigmoid
from onnx_strata.passes.formulas.operands import chosen


def as_rows(x: Tensor) -> Tensor:
    require(x.rank in (1, 2), f"the features are {x}, and must have one or two axes")
    return x.reshape(1, *x.shape) if x.rank == 1 else x


def either_kind(strings: list[str] | None, integers: list[int] | None, what: str) -> list[Any]:
    if bool(strings) == bool(integers):
        raise CompileError(f"it must have its {what} either as strings or as integers")
    return strings or integers or []


def class_labels(strings: list[str] | None, integers: list[int] | None) -> Tensor:
    return constant(either_kind(strings, integers, "class labels"), STRING if strings else I64)


def top_label(scores: Tensor, labels: Tensor) -> Tensor:
    """For each row, the label of its first highest score."""
    (rows, classes), best = scores.shape, reduce_axes("max", scores, [1])
    require(equal(classes, labels.size), f"it has {labels.size} labels for {classes} classes")
    first = compute([rows], lambda n: min_over(classes, lambda c: where(scores[n, c] < best[n, 0], classes, c)))
    return elementwise(lambda c: labels[minimum(c, classes - 1)], first)


def label_above(score: Tensor, threshold: float, labels: Tensor) -> Tensor:
    """The second label where the first column is above the threshold, and else the first."""
    return compute(score.shape[:1], lambda n: where(score[n, 0] > threshold, labels[1], labels[0]))


def _probit(p: Expr) -> Expr:
    """By Winitzki's approximation of the inverse error function, as in ONNX's reference and in ONNX Runtime."""
    x, a = 2 * p - 1, 0.147
    logarithm = log((1 - x) * (1 + x))
    middle = 2 / (math.pi * a) + logarithm / 2
    magnitude = math.sqrt(2) * sqrt(sqrt(middle * middle - logarithm / a) - middle)
    return where(x < 0, -magnitude, magnitude)


def _softmax_of_nonzero(scores: Tensor) -> Tensor:
    best = reduce_axes("max", scores, [1])
    powers = elementwise(lambda x, top: cast(abs(x) > 1e-7, x.dtype) * exp(x - top), scores, best)
    return powers / reduce_axes("add", powers, [1])


TRANSFORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "NONE": lambda scores: scores,
    "SOFTMAX": lambda scores: softmax(scores, [1]),
    "LOGISTIC": partial(elementwise, sigmoid),
    "SOFTMAX_ZERO": _softmax_of_nonzero,
    "PROBIT": partial(elementwise, _probit),
}
"""In the order that TreeEnsemble numbers them."""


def transformed(scores: Tensor, post_transform: str) -> Tensor:
    return chosen("post_transform", post_transform, TRANSFORMS)(scores)


def both_classes(score: Tensor, total: int, post_transform: str) -> Tensor:
    """The scores of two classes from that of the second, as ONNX Runtime has them.

    They add up to `total`. LOGISTIC takes the score as a margin, and the softmaxes leave it as it is.
    """
    total = {"LOGISTIC": 0, "PROBIT": 1}.get(post_transform, total)
    both = compute([score.shape[0], 2], lambda n, c: where(equal(c, 0), total - score[n, 0], score[n, 0]))
    return both if post_transform in ("SOFTMAX", "SOFTMAX_ZERO") else transformed(both, post_transform)
