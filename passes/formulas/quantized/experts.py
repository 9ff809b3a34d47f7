"""QMoE: a mixture of experts whose weights are codes that share bytes. Each is decoded inside its sum."""

from __future__ import annotations

import math
from functools import reduce
from operator import add
from typing import Any, NamedTuple

from onnx_strata.dialects.diagnostics import CompileError
from onnx_strata.dialects.dtypes import F32, I32, U8
from onnx_strata.dialects.expr import Dim, Expr
from onnx_strata.passes.formulas.language import (
    Tensor,
    cast,
    ceildiv,
    compute,
    constant,
    elementwise,
    equal,
    maximum,
    reduce_axes,
    require,
    sum_over,
    where,
)
from onnx_strata.passes.formulas.layers.experts import (
    Layer,
    Routes,
    choose_experts,
    expert_at,
    expert_matrices,
    mixture,
    of_experts,
    softmax_shares,
)
from onnx_strata.passes.formulas.operands import chosen, require_choice, require_shape, required
from onnx_strata.passes.formulas.quantized.linear import dequantize_element
from onnx_strata.passes.formulas.quantized.packing import code_at, require_block_size
from onnx_strata.passes.formulas.registry import lowers_contrib

_E2M1 = [sign * magnitude for sign in (1, -1) for magnitude in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
"""What the codes of a 4-bit float stand for."""


class _Weights(NamedTuple):
    """Those of one layer. The scales are one for each column, or for each block of a column's depth."""

    codes: Tensor
    scales: Tensor
    zero_points: Tensor | None
    global_scales: Tensor | None
    """One for each expert. Codes that have them are 4-bit floats."""
    bits: int
    block_size: int
    experts: Dim

    def product(self, x: Tensor, experts: Tensor) -> Tensor:
        count, depth, scales, zero_points = self.experts, x.shape[2], self.scales, self.zero_points
        require(self.codes.dtype is U8, f"the weight is {self.codes}, and must be uint8")
        codes = expert_matrices(self.codes, count, depth, self.bits)
        columns, is_blocked = codes.shape[1], scales.rank == 3
        block_size = self.block_size if is_blocked and self.block_size else depth
        blocks = depth // block_size
        require(equal(blocks * block_size, depth), f"{depth} features make no whole blocks of {block_size}")
        *outer, last = shape = (count, columns, blocks) if is_blocked else (count, columns)
        require_shape(scales, shape, "a scale")
        if zero_points is not None:
            require_shape(zero_points, (*outer, ceildiv(last * self.bits, 8)), "a zero point")
        run = 8 // math.gcd(self.bits, 8)  # the codes that fill whole bytes, so that each has a fixed shift
        levels = None if self.global_scales is None else constant(_E2M1, F32)

        def weight(e: Expr, n: Expr, block: Expr, d: Expr) -> Expr:
            place, code = (e, n, block) if is_blocked else (e, n), code_at(codes, (e, n, d), self.bits)
            if levels is not None:
                return levels.at(code) * cast(scales.at(*place), F32)
            zero_point = (
                cast(1 << self.bits - 1, I32) if zero_points is None else code_at(zero_points, place, self.bits)
            )
            return dequantize_element(code, scales.at(*place), zero_point)

        def element(t: Expr, s: Expr, n: Expr) -> Expr:
            def term(block: Expr, group: Expr) -> Expr:
                e, first = expert_at(experts, t, s, count), block * block_size + group * run
                return reduce(add, (x.at(t, s, first + d) * weight(e, n, block, first + d) for d in range(run)))

            return sum_over((blocks, block_size // run), term)

        y, global_scales = compute((*experts.shape, columns), element), self.global_scales
        if global_scales is None:
            return y
        require_shape(global_scales, [count], "a global scale")
        return compute(y.shape, lambda t, s, n: y.at(t, s, n) * global_scales[experts.at(t, s)])


def _routes(logits: Tensor, weights: Tensor | None, k: int, normalize: int) -> Routes:
    """As ONNX Runtime routes with codes of 3 bits, or 4-bit floats. It takes `weights` as they are."""
    experts = choose_experts(logits, k, last_wins=False)
    return Routes(
        experts, softmax_shares(logits, experts, normalize) if weights is None else of_experts(weights, experts)
    )


def _routes_of_integers(logits: Tensor, weights: Tensor | None, k: int, normalize: int) -> Routes:
    """As it routes with codes of 2, 4 or 8 bits. Shares from logits always add up to 1, and none is negative."""
    experts = choose_experts(logits, k)
    if weights is None:
        return Routes(experts, softmax_shares(logits, experts, normalize=True))
    shares = of_experts(weights, experts)
    if normalize:
        total = reduce_axes("add", shares, [1])
        shares = elementwise(lambda share, whole: where(equal(whole, 0), 0, share / whole), shares, total)
    return Routes(experts, elementwise(maximum, shares, 0))


@lowers_contrib("QMoE", widen=False)
def quantized_mixture_of_experts(
    x: Tensor,
    logits: Tensor,
    w1: Tensor,
    scales1: Tensor | None,
    b1: Tensor | None,
    w2: Tensor,
    scales2: Tensor | None,
    b2: Tensor | None,
    w3: Tensor | None,
    scales3: Tensor | None,
    b3: Tensor | None,
    zero_points1: Tensor | None,
    zero_points2: Tensor | None,
    zero_points3: Tensor | None,
    router_weights: Tensor | None,
    global_scales1: Tensor | None,
    global_scales2: Tensor | None,
    *,
    k: int = 1,
    normalize_routing_weights: int = 0,
    quant_type: str = "int",
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int = 0,
    fc2_expert_weight_bits: int = 0,
    fc3_expert_weight_bits: int = 0,
    block_size: int = 0,
    weights_prepacked: int = -1,
    accuracy_level: int = 0,
    **activation: Any,
) -> Tensor:
    """Float32 meets every `accuracy_level`."""
    float_block_size = chosen("quant_type", quant_type, {"int": 0, "fp4": 32, "nvfp4": 16})
    row_major = (1,) if float_block_size else (0, -1)
    if weights_prepacked not in row_major:
        remedy = f"export the model for the CPU, or with weights_prepacked = {row_major[0]}"
        raise CompileError("its weights are laid out for a GPU", help=remedy)
    if block_size := block_size or float_block_size:
        require_block_size(block_size)

    def layer(
        w: Tensor,
        scales: Tensor | None,
        bias: Tensor | None,
        zero_points: Tensor | None,
        overall: Tensor | None,
        bits: int,
    ) -> Layer:
        bits, scales = bits or expert_weight_bits, required(scales, "the weights of each layer need their scales")
        require_choice("expert_weight_bits", bits, (4,) if float_block_size else (2, 3, 4, 8))
        require((overall is not None) == (quant_type != "int"), "4-bit floats need global scales, and integers none")
        require(overall is None or zero_points is None, "4-bit floats take no zero points")
        weights = _Weights(w, scales, zero_points, overall, bits, block_size, logits.shape[1])
        return Layer(weights.product, bias and bias.astype(F32))

    if router_weights is not None:
        require_shape(router_weights, logits.shape, "router_weights")
    is_plain = quant_type == "int" and (fc1_expert_weight_bits or expert_weight_bits) != 3
    route = _routes_of_integers if is_plain else _routes
    routes = route(logits.astype(F32), router_weights and router_weights.astype(F32), k, normalize_routing_weights)
    require(w3 is not None or not (scales3 or b3 or zero_points3), "the other inputs of fc3 need its weights")
    first = layer(w1, scales1, b1, zero_points1, global_scales1, fc1_expert_weight_bits)
    second = layer(w2, scales2, b2, zero_points2, global_scales2, fc2_expert_weight_bits)
    third = None if w3 is None else layer(w3, scales3, b3, zero_points3, None, fc3_expert_weight_bits)
    return mixture(x.astype(F32), routes, logits.shape[1], first, second, third, **activation).astype(x.dtype)
