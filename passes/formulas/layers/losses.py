"""Classification losses."""

from __future__ import annotations

from onnx_strata.dialects import index
from onnx_strata.dialects.diagnostics import Status
from onnx_strata.dialects.dtypes import I64, INDEX
from onnx_strata.dialects.expr import Expr
from onnx_strata.passes.formulas.language import (
    Tensor,
    cast,
    compute,
    elementwise,
    equal,
    full,
    replaced,
    where,
    within,
)
from onnx_strata.passes.formulas.layers.normalization import channels_of, log_softmax
from onnx_strata.passes.formulas.numeric.reductions import total
from onnx_strata.passes.formulas.operands import chosen, require_all, require_shape
from onnx_strata.passes.formulas.registry import lowers


@lowers("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    x: Tensor, labels: Tensor, weights: Tensor | None, *, ignore_index: int | None, reduction: str
) -> Tensor:
    classes, axes = channels_of(x), range(labels.rank)
    weight = full([classes], 1, x.dtype) if weights is None else weights
    require_shape(labels, replaced(x.shape, 1), "the target")
    require_shape(weight, [classes], "the weight")

    def ignored(label: Expr) -> Expr:
        return index.FALSE if ignore_index is None else equal(cast(label, I64), ignore_index)

    def loss(*i: Expr) -> Expr:
        label = labels.at(*i)
        return where(ignored(label), 0, -x[(i[0], label, *i[1:])] * weight[label])

    message = f"a label is outside [0, {classes})"
    require_all(labels, lambda label: ignored(label) | within([cast(label, INDEX)], [classes]), message, Status.INDEX)
    losses = compute(labels.shape, loss)
    shares = elementwise(lambda label: where(ignored(label), 0, weight[label]), labels)
    summed = total(losses, axes, False)
    return chosen("reduction", reduction, {"none": losses, "sum": summed, "mean": summed / total(shares, axes, False)})


@lowers("SoftmaxCrossEntropyLoss")
def softmax_cross_entropy(
    scores: Tensor, labels: Tensor, weights: Tensor | None, *, ignore_index: int | None, reduction: str
) -> list[Tensor]:
    log_probabilities = log_softmax(scores, [1])
    loss = negative_log_likelihood(log_probabilities, labels, weights, ignore_index=ignore_index, reduction=reduction)
    return [loss, log_probabilities]
