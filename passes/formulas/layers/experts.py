"""ONNX Runtime's mixture of experts. Each token reads the weights of its `k` experts alone."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from onnx_strata.dialects.diagnostics import CompileError
from onnx_strata.dialects.expr import Dim, Expr
from onnx_strata.dialects.scalar import all_of
from onnx_strata.passes.formulas.language import (
    Tensor,
    clamp,
    compute,
    elementwise,
    equal,
    maximum,
    minimum,
    reduce_axes,
    require,
    size,
    sum_over,
)
from onnx_strata.passes.formulas.layers.normalization import softmax
from onnx_strata.passes.formulas.numeric.activations import gelu, relu, swish
from onnx_strata.passes.formulas.operands import chosen, require_choice, require_shape
from onnx_strata.passes.formulas.registry import lowers_contrib
from onnx_strata.passes.formulas.structure.movement import pieces, take
from onnx_strata.passes.formulas.structure.ordering import top_k

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": relu,
    "gelu": partial(gelu, approximate="tanh"),
    "silu": partial(swish, alpha=1.0),
    "identity": lambda x: x,
}


class Routes(NamedTuple):
    """Each token's experts and their shares of its result, both as [token, k]."""

    experts: Tensor
    shares: Tensor


def choose_experts(logits: Tensor, k: int, last_wins: bool = True) -> Tensor:
    """Those with the highest logits. `last_wins` decides between equal ones."""
    require(logits.rank == 2, f"router_probs is {logits}, and must be a matrix")
    count = logits.shape[1]
    require((k > 0) & (count >= k), f"k is {k}, and must be from 1 to the {count} experts")
    if not last_wins:
        return top_k(logits, k, axis=1)[1]
    backwards = compute(logits.shape, lambda t, e: logits.at(t, count - 1 - e))
    places = top_k(backwards, k, axis=1)[1]
    return compute(places.shape, lambda t, s: count - 1 - places.index_at(t, s))


def of_experts(values: Tensor, experts: Tensor) -> Tensor:
    """[token, expert] as [token, k]."""
    return compute(experts.shape, lambda t, s: values[t, experts.at(t, s)])


def softmax_shares(logits: Tensor, experts: Tensor, normalize: int) -> Tensor:
    """The softmax over all experts; or with `normalize`, over the chosen ones."""
    return softmax(of_experts(logits, experts), [1]) if normalize else of_experts(softmax(logits, [1]), experts)


def expert_matrices(w: Tensor, count: Dim, depth: Dim, bits: int = 8) -> Tensor:
    """A weight as [expert, column, depth], where `bits` eighths of an element hold one number.

    Older models give the same elements the shape [expert, depth, column].
    """
    require(w.rank == 3 and equal(w.shape[0], count), f"the weight {w} must have a matrix for each of {count} experts")
    row = depth * bits // 8
    columns = size(w.shape[1:]) // maximum(row, 1)
    shapes = ((columns, row), (depth, columns * bits // 8))
    fits, fits_older = (all_of(map(equal, w.shape[1:], shape)) for shape in shapes)
    is_whole = equal(row * 8, depth * bits) & equal(columns * row, size(w.shape[1:]))
    require((fits | fits_older) & is_whole, f"the weight {w} does not have rows for {depth} features")
    return w.reshape(count, columns, row)


class Layer(NamedTuple):
    """One fully connected layer of all experts."""

    product: Callable[[Tensor, Tensor], Tensor]
    """From inputs [token, k, depth] and their experts [token, k] to [token, k, column]."""
    bias: Tensor | None

    def apply(self, x: Tensor, experts: Tensor, count: Dim) -> Tensor:
        y, bias = self.product(x, experts), self.bias
        if bias is None:
            return y
        require_shape(bias, (count, y.shape[2]), "a bias")
        return y + compute(y.shape, lambda t, s, n: bias.at(expert_at(experts, t, s, count), n))


def expert_at(experts: Tensor, t: Expr, s: Expr, count: Dim) -> Expr:
    """The clamp changes nothing, but shows that reads of the expert's weights need no mask."""
    return clamp(experts.index_at(t, s), 0, count - 1)


def mixture(
    x: Tensor,
    routes: Routes,
    count: Dim,
    first: Layer,
    second: Layer,
    third: Layer | None,
    *,
    activation_type: str = "relu",
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    swiglu_limit: float = math.inf,
    swiglu_fusion: int = 0,
    swiglu_limit_after_activation: int = 0,
    use_sparse_mixer: int = 0,
    **unknown: Any,
) -> Tensor:
    """The sum over a token's experts of share * second(activation(first(x)) * third(x)).

    For SwiGLU, `first` may hold `third` too: in its odd columns, or in its second half.
    """
    for name, value in unknown.items():
        raise CompileError(f"its attribute {name} = {value!r} is not supported")
    if use_sparse_mixer:
        remedy = "set it to 0 to route by a plain softmax, as ONNX Runtime's CPU kernel does whatever its value"
        raise CompileError("its attribute use_sparse_mixer is not supported", help=remedy)
    if swiglu_limit_after_activation:
        remedy = "export the experts as MatMul, Swish and Clip nodes"
        raise CompileError("its attribute swiglu_limit_after_activation is not supported", help=remedy)
    require_choice("activation_type", activation_type, [*_ACTIVATIONS, "swiglu"])
    require(x.rank in (2, 3), f"the input {x} must have 2 or 3 axes")
    (tokens, k), width = routes.experts.shape, x.shape[-1]
    require(equal(size(x.shape[:-1]), tokens), f"router_probs must have a row for each token of {x}")
    inputs = x.reshape(tokens, 1, width).expand((tokens, k, width))
    gate = first.apply(inputs, routes.experts, count)
    linear = None if third is None else third.apply(inputs, routes.experts, count)
    if activation_type == "swiglu":
        gate, linear = _gate_and_linear(gate, linear, swiglu_fusion)
        gate = swish(elementwise(minimum, gate, swiglu_limit), alpha=activation_alpha)
        linear = elementwise(clamp, linear, -swiglu_limit, swiglu_limit) + activation_beta
    else:
        gate = _ACTIVATIONS[activation_type](gate)
    if linear is not None:
        require_shape(linear, gate.shape, "the result of fc3")
    y = second.apply(gate if linear is None else gate * linear, routes.experts, count)
    require_shape(y, inputs.shape, "the result of fc2")
    return reduce_axes("add", y * routes.shares.along(0, 3), [1]).reshape(*x.shape)


def _gate_and_linear(first: Tensor, third: Tensor | None, fusion: int) -> tuple[Tensor, Tensor]:
    if third is not None:
        require(fusion == 0, f"swiglu_fusion is {fusion}, and must be 0 beside the weights of fc3")
        return first, third
    *outer, columns = first.shape
    require(equal(columns % 2, 0), f"fc1 has {columns} columns, and needs as many for the gate as for the linear part")
    if chosen("swiglu_fusion", fusion, {1: True, 2: False}):
        pairs = first.reshape(*outer, columns // 2, 2)
        return take(pairs, 3, 0), take(pairs, 3, 1)
    gate, linear = pieces(first, 2, [columns // 2] * 2)
    return gate, linear


@lowers_contrib("MoE")
def mixture_of_experts(
    x: Tensor,
    logits: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    w3: Tensor | None,
    b3: Tensor | None,
    *,
    k: int = 1,
    normalize_routing_weights: int = 0,
    **activation: Any,
) -> Tensor:
    experts, count = choose_experts(logits, k), logits.shape[1]

    def product(w: Tensor, x: Tensor, experts: Tensor) -> Tensor:
        depth = x.shape[2]
        w = expert_matrices(w, count, depth)
        return compute(
            (*experts.shape, w.shape[1]),
            lambda t, s, n: sum_over(depth, lambda d: x.at(t, s, d) * w.at(expert_at(experts, t, s, count), n, d)),
        )

    require(w3 is not None or b3 is None, "the bias of fc3 needs its weights")
    first, second = Layer(partial(product, w1), b1), Layer(partial(product, w2), b2)
    third = None if w3 is None else Layer(partial(product, w3), b3)
    routes = Routes(experts, softmax_shares(logits, experts, normalize_routing_weights))
    return mixture(x, routes, count, first, second, third, **activation)
