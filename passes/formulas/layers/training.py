"""The optimisers and the gradient of `ai.onnx.preview.training`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnx_strata.dialects.dtypes import F64
from onnx_strata.dialects.onnx_gradient import TRAINING_DOMAIN
from onnx_strata.passes.formulas.builder import current
from onnx_strata.passes.formulas.language import Tensor, cast, compute, elementwise, power, require, sqrt, where
from onnx_strata.passes.formulas.layers.derivatives import gradients
from onnx_strata.passes.formulas.operands import chosen, item_of
from onnx_strata.passes.formulas.registry import lowers
from onnx_strata.passes.formulas.tracer import Subgraph


def _each_parameter(tensors: Sequence[Tensor], kinds: int, step: Callable[..., Sequence[Tensor]]) -> list[Tensor]:
    """Operands and results are listed by kind: all parameters, then all gradients, then each kind of state."""
    count, rest = divmod(len(tensors), kinds)
    require(not rest, f"it needs {kinds} tensors for each parameter, and is given {len(tensors)} in all")
    return [result for kind in zip(*(step(*tensors[n::count]) for n in range(count))) for result in kind]


@lowers("Adagrad", domain=TRAINING_DOMAIN)
def adagrad(
    rate: Tensor, time: Tensor, *tensors: Tensor, decay_factor: float, epsilon: float, norm_coefficient: float
) -> list[Tensor]:
    decayed = compute((), lambda: item_of(rate, F64) / (1 + item_of(time, F64) * decay_factor))

    def step(x: Tensor, g: Tensor, h: Tensor) -> Sequence[Tensor]:
        g = norm_coefficient * x + g
        h = h + g * g
        return x - decayed.astype(x.dtype) * g / (elementwise(sqrt, h) + epsilon), h

    return _each_parameter(tensors, 3, step)


@lowers("Momentum", domain=TRAINING_DOMAIN)
def momentum(
    rate: Tensor, time: Tensor, *tensors: Tensor, alpha: float, beta: float, mode: str, norm_coefficient: float
) -> list[Tensor]:
    looks_ahead = chosen("mode", mode, {"standard": False, "nesterov": True})

    def step(x: Tensor, g: Tensor, v: Tensor) -> Sequence[Tensor]:
        g = norm_coefficient * x + g
        v = alpha * v + g * where(time.item() > 0, cast(beta, x.dtype), 1)
        return x - (g + alpha * v if looks_ahead else v) * item_of(rate, x.dtype), v

    return _each_parameter(tensors, 3, step)


@lowers("Adam", domain=TRAINING_DOMAIN)
def adam(
    rate: Tensor,
    time: Tensor,
    *tensors: Tensor,
    alpha: float,
    beta: float,
    epsilon: float,
    norm_coefficient: float,
    norm_coefficient_post: float,
) -> list[Tensor]:
    t = item_of(time, F64)
    correction = where(t > 0, sqrt(1 - power(beta, t)) / (1 - power(alpha, t)), 1)
    corrected = compute((), lambda: item_of(rate, F64) * correction)

    def step(x: Tensor, g: Tensor, v: Tensor, h: Tensor) -> Sequence[Tensor]:
        g = norm_coefficient * x + g
        v, h = alpha * v + (1 - alpha) * g, beta * h + (1 - beta) * g * g
        x = x - corrected.astype(x.dtype) * v / (elementwise(sqrt, h) + epsilon)
        return (1 - norm_coefficient_post) * x, v, h

    return _each_parameter(tensors, 4, step)


@lowers("Gradient", domain=TRAINING_DOMAIN, widen=False)
def gradient(*inputs: Tensor, xs: Sequence[str], zs: Sequence[str] = (), y: Subgraph) -> list[Tensor]:
    """`y` is a function of `xs` and `zs`: see `dialects.onnx_gradient`. One of several elements counts as their sum."""
    require(isinstance(y, Subgraph), "its attribute y must be a region that computes y from xs and zs")
    for name, x in zip(xs, inputs):
        require(x.dtype.is_float, f"'{name}' is {x}, and only floats have a gradient")
    builder = current()
    variables = [compute(x.shape, x.at) for x in inputs[: len(xs)]]
    for variable in variables:
        builder.known.conceal(variable.value)
    before = len(builder.block.ops)
    (result,) = y(*variables, *inputs[len(xs) :])
    require(isinstance(result, Tensor) and result.dtype.is_float, f"y is {result.type}, and must be a tensor of floats")
    return gradients(result, variables, list(builder.block.ops)[before:])
