"""ONNX Runtime's linear attention, whose past is one matrix for each head, and the gates around it."""

from __future__ import annotations

from collections.abc import Sequence

from onnx_strata.dialects.diagnostics import CompileError
from onnx_strata.dialects.expr import Dim, Expr
from onnx_strata.passes.formulas.attention.steps import merge_heads, split_heads
from onnx_strata.passes.formulas.control import repeat
from onnx_strata.passes.formulas.language import Tensor, compute, elementwise, equal, exp, full, require, sum_over
from onnx_strata.passes.formulas.layers.normalization import rms_normalize
from onnx_strata.passes.formulas.numeric.activations import sigmoid, softplus
from onnx_strata.passes.formulas.numeric.products import matmul
from onnx_strata.passes.formulas.operands import chosen, require_choice, require_shape, required
from onnx_strata.passes.formulas.registry import lowers_contrib
from onnx_strata.passes.formulas.structure.movement import take


def _repeated(x: Tensor, heads: Dim) -> Tensor:
    """x with each entry of axis 1 repeated in place, so that it has this many."""
    batch, own, *rest = x.shape
    require(equal(heads % own, 0), f"{heads} heads cannot share the {own} of {x}")
    return x.reshape(batch, own, 1, *rest).expand((batch, own, heads // own, *rest)).reshape(batch, heads, *rest)


def _recalled(state: Tensor, x: Tensor) -> Tensor:
    """x S for each head, from [batch, head, key feature] to [batch, head, value feature]."""
    batch, heads, depth, width = state.shape
    return compute(
        (batch, heads, width), lambda b, h, j: sum_over(depth, lambda i: x.at(b, h, i) * state.at(b, h, i, j))
    )


@lowers_contrib("LinearAttention")
def linear_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past: Tensor | None,
    decay: Tensor | None,
    beta: Tensor | None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    update_rule: str = "gated_delta",
    scale: float = 0.0,
    chunk_size: int = 64,
    state_window: int = 0,
) -> list[Tensor]:
    """For each token, S = exp(decay) S, then S += outer(k, beta (v - k S)), and the result is scale q S.

    The decay is for the gated rules, and beta and k S are for the delta rules. `chunk_size` is only a hint.
    """
    if state_window:
        raise CompileError("its attribute state_window is not supported", help="export the model with state_window = 0")
    require_choice("update_rule", update_rule, ("linear", "gated", "delta", "gated_delta"))
    require(query.rank == key.rank == value.rank == 3, f"{query}, {key} and {value} must have 3 axes")
    q, v = split_heads(query, q_num_heads), split_heads(value, kv_num_heads)
    (batch, _, length, depth), width = q.shape, v.shape[3]
    require_shape(v, (batch, kv_num_heads, length, width), "the value, as heads,")
    k = _repeated(split_heads(key, int(key.shape[2]) // int(depth)), kv_num_heads)
    require_shape(k, (batch, kv_num_heads, length, depth), "the key, as heads,")
    shape, heads = (batch, kv_num_heads, depth, width), max(q_num_heads, kv_num_heads)
    past = full(shape, 0, q.dtype) if past is None else past
    require_shape(past, shape, "the past state")
    q, kept, rates = _repeated(q, heads), None, None
    if "gated" in update_rule:
        decay = required(decay, f"the rule {update_rule!r} needs a decay")
        kept = split_heads(elementwise(exp, decay), kv_num_heads).expand(k.shape)
    if "delta" in update_rule:
        beta = required(beta, f"the rule {update_rule!r} needs a beta")
        rates = split_heads(beta.expand((batch, length, kv_num_heads)), kv_num_heads)

    def step(t: Expr, state: Tensor) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        new_key, change = take(k, 2, t), take(v, 2, t)
        if kept is not None:
            state *= take(kept, 2, t).along(0, 4)
        if rates is not None:
            change = take(rates, 2, t) * (change - _recalled(state, new_key))
        state += compute(shape, lambda b, h, i, j: new_key.at(b, h, i) * change.at(b, h, j))
        return [state], [_recalled(_repeated(state, heads), take(q, 2, t))]

    (present,), (y,) = repeat(length, [past], step)
    return [merge_heads(y.transpose([1, 2, 0, 3])) * (scale or int(depth) ** -0.5), present]


@lowers_contrib("LinearAttentionGate")
def linear_attention_gate(a: Tensor, bias: Tensor, scale: Tensor, b: Tensor | None) -> list[Tensor | None]:
    """LinearAttention's decay and beta."""
    require_shape(bias, a.shape[-1:], "dt_bias")
    require_shape(scale, a.shape[-1:], "decay_scale")
    return [scale * elementwise(softplus, a + bias), None if b is None else elementwise(sigmoid, b)]


@lowers_contrib("GatedRMSNorm")
def gated_rms_norm(
    x: Tensor, scale: Tensor, gate: Tensor, *, activation: str = "silu", epsilon: float = 1e-5
) -> Tensor:
    """Each run of as many elements as the scale has is normalised by itself."""
    require_shape(gate, x.shape, "the gate")
    fits = x.rank > 0 and scale.rank == 1 and scale.size != 0 and equal(x.shape[-1] % scale.size, 0)
    require(fits, f"the scale {scale} must be a vector whose length divides the last extent of {x}")
    runs = x.reshape(*x.shape[:-1], x.shape[-1] // scale.size, scale.size)
    y = (rms_normalize(runs, [x.rank], epsilon)[0] * scale).reshape(*x.shape)
    opening = elementwise(sigmoid, gate)
    is_swish = chosen("activation", activation, {"silu": True, "swish": True, "sigmoid": False})
    return y * (gate * opening if is_swish else opening)


@lowers_contrib("GatedAdd")
def gated_add(x: Tensor, y: Tensor, gate: Tensor, gate_weight: Tensor | None) -> Tensor:
    """Each row has one gate: the given one, or the sigmoid of its product with `gate_weight`."""
    if gate_weight is not None:
        gate = elementwise(sigmoid, matmul(gate, gate_weight))
    require_shape(y, x.shape, "the second operand")
    require_shape(gate, (*x.shape[:-1], 1), "the gate")
    return x + y * gate
