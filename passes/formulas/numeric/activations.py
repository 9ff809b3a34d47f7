"""Activation functions, as operators and by the names that other operators' attributes give them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from onnx_strata.dialects.expr import Expr
from onnx_strata.passes.formulas.language import (
    Tensor,
    clamp,
    elementwise,
    erf,
    exp,
    log1p,
    maximum,
    minimum,
    tanh,
    where,
)
from onnx_strata.passes.formulas.numeric.arithmetic import on_reals, unary
from onnx_strata.passes.formulas.operands import chosen, require_shape
from onnx_strata.passes.formulas.registry import lowers


def sigmoid(x: Expr) -> Expr:
    return 1 / (1 + exp(-x))


def softplus(x: Expr) -> Expr:
    return maximum(x, 0) + log1p(exp(-abs(x)))


relu = unary("Relu", lambda x: maximum(x, 0))
unary("Sigmoid", sigmoid)
unary("Softplus", softplus)
softsign = unary("Softsign", lambda x: x / (1 + abs(x)))
unary("Mish", lambda x: x * tanh(softplus(x)))
hard_swish = unary("HardSwish", lambda x: x * clamp(x * (1 / 6) + 0.5, 0, 1))


@lowers("Gelu")
def gelu(x: Tensor, *, approximate: str) -> Tensor:
    if chosen("approximate", approximate, {"none": False, "tanh": True}):
        return elementwise(lambda v: 0.5 * v * (1 + tanh(math.sqrt(2 / math.pi) * (v + 0.044715 * v * v * v))), x)
    return elementwise(lambda v: 0.5 * v * (1 + erf(v * math.sqrt(0.5))), x)


@lowers("GeGLU")
def geglu(gate: Tensor, value: Tensor, *, approximate: str) -> Tensor:
    require_shape(value, gate.shape, "the second operand")
    return gelu(gate, approximate=approximate) * value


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
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    """ONNX Runtime has it before opset 10 too."""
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


class Activation(NamedTuple):
    formula: Callable[..., Tensor]
    defaults: Mapping[str, float | None] = {}
    """The formula's keywords, in the order that attributes list their values."""

    def apply(self, parameters: Sequence[float | None], x: Tensor) -> Tensor:
        return self.formula(x, **dict(zip(self.defaults, parameters)))


_NO_DEFAULTS = {"alpha": None, "beta": None}
ACTIVATIONS = {
    "Relu": Activation(relu),
    "Tanh": Activation(partial(elementwise, tanh)),
    "Sigmoid": Activation(partial(elementwise, sigmoid)),
    "Softplus": Activation(partial(elementwise, softplus)),
    "Softsign": Activation(softsign),
    "HardSwish": Activation(hard_swish),
    "Elu": Activation(elu, {"alpha": 1.0}),
    "LeakyRelu": Activation(leaky_relu, {"alpha": 0.01}),
    "ThresholdedRelu": Activation(thresholded_relu, {"alpha": 1.0}),
    "HardSigmoid": Activation(hard_sigmoid, {"alpha": 0.2, "beta": 0.5}),
    "Selu": Activation(selu, {"alpha": None, "gamma": None}),
    "Affine": Activation(lambda x, alpha, beta: alpha * x + beta, {"alpha": 1.0, "beta": 0.0}),
    "Clip": Activation(lambda x, alpha, beta: elementwise(clamp, x, alpha, beta), _NO_DEFAULTS),
    "ScaledTanh": Activation(lambda x, alpha, beta: alpha * elementwise(tanh, beta * x), _NO_DEFAULTS),
    "ParametricSoftplus": Activation(lambda x, alpha, beta: alpha * elementwise(softplus, beta * x), _NO_DEFAULTS),
}
