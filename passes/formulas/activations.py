"""Activation functions."""

from __future__ import annotations

import math

from onnx_strata.dialects.expr import Expr
from onnx_strata.passes.formulas.arithmetic import unary
from onnx_strata.passes.formulas.language import (
    Tensor,
    clamp,
    elementwise,
    erf,
    exp,
    maximum,
    primitive,
    tanh,
    where,
)
from onnx_strata.passes.formulas.registry import lowers


def sigmoid(x: Expr) -> Expr:
    return 1 / (1 + exp(-x))


def softplus(x: Expr) -> Expr:
    return maximum(x, 0) + primitive("log1p")(exp(-abs(x)))


def gelu(x: Expr, approximate: str = "none") -> Expr:
    if approximate == "tanh":
        return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))


unary("Relu", lambda x: maximum(x, 0))
unary("Sigmoid", sigmoid)
unary("Softplus", softplus)
unary("Softsign", lambda x: x / (1 + abs(x)))
unary("Mish", lambda x: x * tanh(softplus(x)))
unary("HardSwish", lambda x: x * clamp(x * (1 / 6) + 0.5, 0, 1))


@lowers("Gelu")
def gelu_operator(x: Tensor, *, approximate: str) -> Tensor:
    return elementwise(lambda v: gelu(v, {"none": "none", "tanh": "tanh"}[approximate]), x)


@lowers("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float) -> Tensor:
    return elementwise(lambda v: where(v < 0, alpha * v, v), x)


@lowers("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return elementwise(lambda v: clamp(alpha * v + beta, 0, 1), x)


@lowers("PRelu")
def prelu(x: Tensor, slope: Tensor, *, opset: int) -> Tensor:
    per_channel = opset < 7 and slope.rank == 1 and x.rank > 1
    slope = slope.along(1, x.rank) if per_channel else slope
    slope.require_broadcasts_to(x.shape)
    return elementwise(lambda v, s: where(v < 0, s * v, v), x, slope)
