"""Activation functions."""

from __future__ import annotations

import math

from onnx_strata.dialects.expr import Expr
from onnx_strata.passes.formulas.language import (
    Tensor,
    clamp,
    elementwise,
    erf,
    exp,
    maximum,
    minimum,
    primitive,
    require_shape,
    tanh,
    where,
)
from onnx_strata.passes.formulas.numeric.arithmetic import chosen, on_reals, unary
from onnx_strata.passes.formulas.registry import lowers


def sigmoid(x: Expr) -> Expr:
    return 1 / (1 + exp(-x))


def softplus(x: Expr) -> Expr:
    return maximum(x, 0) + primitive("log1p")(exp(-abs(x)))


def gelu(x: Expr, approximate: str = "none") -> Expr:
    if chosen("approximate", approximate, {"none": False, "tanh": True}):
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
    return elementwise(lambda v: gelu(v, approximate), x)


@lowers("GeGLU")
def geglu(gate: Tensor, value: Tensor, *, approximate: str) -> Tensor:
    require_shape(value, gate.shape, "the second operand")
    return gelu_operator(gate, approximate=approximate) * value


@lowers("Swish")
def swish(x: Tensor, *, alpha: float) -> Tensor:
    return elementwise(lambda v: v * sigmoid(alpha * v), x)


@lowers("SwiGLU")
def swiglu(gate: Tensor, value: Tensor, *, alpha: float) -> Tensor:
    require_shape(value, gate.shape, "the second operand")
    return swish(gate, alpha=alpha) * value


@lowers("Elu")
def elu(x: Tensor, *, alpha: float) -> Tensor:
    return elementwise(lambda v: where(v < 0, alpha * (exp(v) - 1), v), x)


@lowers("Selu")
def selu(x: Tensor, *, alpha: float, gamma: float) -> Tensor:
    return gamma * elu(x, alpha=alpha)


@lowers("Celu")
def celu(x: Tensor, *, alpha: float) -> Tensor:
    return elementwise(lambda v: maximum(v, 0) + minimum(alpha * (exp(v / alpha) - 1), 0), x)


@lowers("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float) -> Tensor:
    return elementwise(lambda v: where(v > alpha, v, 0), x)


@lowers("Shrink")
def shrink(x: Tensor, *, bias: float, lambd: float) -> Tensor:
    return elementwise(on_reals(lambda v: where(v < -lambd, v + bias, where(v > lambd, v - bias, 0))), x)


@lowers("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float) -> Tensor:
    return elementwise(lambda v: where(v < 0, alpha * v, v), x)


@lowers("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return elementwise(lambda v: clamp(alpha * v + beta, 0, 1), x)


@lowers("PRelu")
def prelu(x: Tensor, slope: Tensor, *, opset: int) -> Tensor:
    """Before opset 7, a vector of slopes runs along the channels."""
    per_channel = opset < 7 and slope.rank == 1 and x.rank > 1
    slope = slope.along(1, x.rank) if per_channel else slope
    slope.require_broadcasts_to(x.shape)
    return elementwise(lambda v, s: where(v < 0, s * v, v), x, slope)
