"""The fused floating-point operators that ONNX Runtime's optimisers write, apart from attention."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnx_strata.dialects.diagnostics import CompileError
from onnx_strata.dialects.dtypes import F32, I32
from onnx_strata.passes.formulas.attention.rotary import rows_at
from onnx_strata.passes.formulas.language import Tensor, cast, compute, equal, full, maximum, require, size, sum_over
from onnx_strata.passes.formulas.layers.convolution import conv
from onnx_strata.passes.formulas.layers.normalization import (
    axes_from,
    layer_normalization,
    rms_normalize,
    softmax,
    standardize,
    stashed,
)
from onnx_strata.passes.formulas.numeric.activations import ACTIVATIONS, Activation, gelu, swish
from onnx_strata.passes.formulas.numeric.products import gemm, matmul
from onnx_strata.passes.formulas.operands import axis_of, chosen, require_positive, require_shape, stash_dtype
from onnx_strata.passes.formulas.registry import lowers, lowers_contrib
from onnx_strata.passes.formulas.structure.movement import channels_first, channels_restored, concat, cut


def _activated(x: Tensor, name: str, parameters: Sequence[float]) -> Tensor:
    activation = chosen("activation", name, {"": Activation(lambda x: x), **ACTIVATIONS})
    count = len(activation.defaults)
    require(len(parameters) == count, f"the activation {name!r} takes {count} parameters, not {len(parameters)}")
    return activation.apply(parameters, x)


@lowers_contrib("FusedConv")
def fused_conv(
    x: Tensor,
    w: Tensor,
    b: Tensor | None,
    z: Tensor | None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **geometry: Any,
) -> Tensor:
    y = conv(x, w, b, **geometry)
    return _activated(y if z is None else y + z.expand(y.shape), activation, activation_params)


@lowers_contrib("CausalConvWithState")
def causal_conv_with_state(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    past: Tensor | None,
    *,
    activation: str = "none",
    dilation: int = 1,
    channels_last: int = 0,
    ndim: int = 1,
    state_window: int = 0,
) -> list[Tensor]:
    """A depthwise convolution over the past and then x, and the positions that the next call needs as its past."""
    if ndim != 1 or state_window or x.rank != 3:
        message = "only an input of three axes is supported, with ndim = 1 and state_window = 0"
        raise CompileError(message, help="export it as Concat, Conv and Slice")
    require_positive("dilation", dilation)
    x = channels_first(x, channels_last)
    batch, channels, length = x.shape
    require_shape(w, (channels, 1, w.shape[-1]), "the weight")
    shape = (batch, channels, (w.shape[2] - 1) * dilation)
    past = full(shape, 0, x.dtype) if past is None else channels_first(past, channels_last)
    require_shape(past, shape, "the past, with its channels first,")
    both = concat(past, x, axis=2)
    y = conv(both, w, bias, group=int(channels), dilations=[dilation])
    y = swish(y, alpha=1.0) if chosen("activation", activation, {"none": False, "silu": True, "swish": True}) else y
    return [channels_restored(each, channels_last) for each in (y, cut(both, 2, length, shape[2]))]


@lowers_contrib("FusedGemm")
def fused_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
) -> Tensor:
    y = gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    parameters = [p for p in (activation_alpha, activation_beta, activation_gamma) if p is not None]
    return _activated(y, activation, parameters)


@lowers_contrib("FusedMatMul", "TransposeMatMul")
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def arranged(x: Tensor, rows_first: int, transposed: int) -> Tensor:
        x = x.transpose([*range(1, x.rank - 1), 0, x.rank - 1]) if rows_first else x
        return x.T if transposed and x.rank > 1 else x

    return matmul(arranged(a, transBatchA, transA), arranged(b, transBatchB, transB)) * alpha


def _biased(x: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return x
    require_shape(bias, x.shape[-1:], "the bias")
    return x + bias.astype(x.dtype)


@lowers_contrib("Gelu", "BiasGelu")
def bias_gelu(x: Tensor, bias: Tensor | None) -> Tensor:
    return gelu(_biased(x, bias), approximate="none")


@lowers_contrib("FastGelu")
def fast_gelu(x: Tensor, bias: Tensor | None) -> Tensor:
    return gelu(_biased(x, bias), approximate="tanh")


@lowers_contrib("QuickGelu")
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return swish(x, alpha=alpha)


@lowers_contrib("BiasSoftmax")
def bias_softmax(x: Tensor, bias: Tensor, *, axis: int = 1, is_inner_broadcast: int) -> Tensor:
    """Both operands are rows of the axes from `axis` on. Each row of the bias repeats, or else the whole bias does."""
    first = axis_of(axis, x.rank)
    if x.size == 0:
        return x
    rows, width = size(x.shape[:first]), size(x.shape[first:])
    require(bias.rank >= x.rank - first, f"the bias {bias} has too few axes for {x}")
    outer = bias.shape[: bias.rank - (x.rank - first)]
    require_shape(bias, [*outer, *x.shape[first:]], "the bias")
    count = size(outer)
    repeats = rows // maximum(count, 1)
    require(equal(repeats * count, rows), f"the bias {bias} does not repeat to fill {x}")
    groups, bias_groups = ((count, repeats), (count, 1)) if is_inner_broadcast else ((repeats, count), (1, count))
    return softmax(x.reshape(*groups, width) + bias.reshape(*bias_groups, width), [2]).reshape(*x.shape)


def embedding_rows(
    ids: Tensor,
    position_ids: Tensor | None,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
) -> list[Tensor]:
    """Each token's row of the word and position embeddings, and of the segment embedding if there is one."""
    require(ids.rank == 2, f"the ids are {ids}, and must be a matrix")
    require((segment_ids is None) == (segments is None), "segment ids and their embedding must be given together")
    position_ids = position_ids or compute(ids.shape[1:], lambda s: s)
    rows = [rows_at(words, ids, "the word embedding"), rows_at(positions, position_ids, "the position embedding")]
    if segments is not None and segment_ids is not None:
        rows.append(rows_at(segments, segment_ids, "the segment embedding"))
    return rows


def normalized_embeddings(
    rows: Sequence[Tensor], gamma: Tensor, beta: Tensor, mask: Tensor | None, epsilon: float
) -> list[Tensor]:
    """The normalised sum of the rows, the count of ones in each row of the mask, and the sum itself."""
    total = sum((each.expand(rows[0].shape) for each in rows[1:]), rows[0])
    batch, length, _ = total.shape
    mask = full((batch, length), 0, I32) if mask is None else mask
    require_shape(mask, (batch, length), "the mask")
    lengths = compute([batch], lambda b: sum_over(length, lambda s: cast(equal(mask.at(b, s), 1), I32)))
    return [layer_normalization(total, gamma, beta, epsilon=epsilon)[0], lengths, total]


@lowers_contrib("EmbedLayerNormalization")
def embed_layer_normalization(
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None,
    position_ids: Tensor | None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Tensor]:
    """`mask_index_type` only says whether the second output is used."""
    rows = embedding_rows(ids, position_ids, segment_ids, words, positions, segments)
    return normalized_embeddings(rows, gamma, beta, mask, epsilon)


def _skip_sum(x: Tensor, skip: Tensor, bias: Tensor | None) -> Tensor:
    wide = x.dtype.widened
    return _biased(x.astype(wide) + skip.astype(wide).expand(x.shape), bias)


def _scaled(x: Tensor, scale: Tensor) -> Tensor:
    return x * scale.astype(x.dtype).expand(x.shape)


# The statistics of these three keep their own type when the operands are narrower, so they widen for themselves.
@lowers_contrib("SkipLayerNormalization", widen=False)
def skip_layer_normalization(
    x: Tensor, skip: Tensor, gamma: Tensor, beta: Tensor | None, bias: Tensor | None, *, epsilon: float = 1e-12
) -> list[Tensor]:
    total = _skip_sum(x, skip, bias)
    y, centre, inverse = standardize(total, [x.rank - 1], epsilon)
    y = _biased(_scaled(y, gamma), beta)
    return [y.astype(x.dtype), centre.astype(F32), inverse.astype(F32), total.astype(x.dtype)]


@lowers_contrib("SkipSimplifiedLayerNormalization", widen=False)
def skip_simplified_layer_normalization(
    x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None, *, epsilon: float = 1e-12
) -> list[Tensor]:
    total = _skip_sum(x, skip, bias)
    y, inverse = rms_normalize(total, [x.rank - 1], epsilon)
    return [_scaled(y, gamma).astype(x.dtype), full(inverse.shape, 0, F32), inverse.astype(F32), total.astype(x.dtype)]


@lowers("SimplifiedLayerNormalization", widen=False)
def simplified_layer_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Tensor]:
    wide = stashed(x.astype(x.dtype.widened), stash_type)
    y, inverse = rms_normalize(wide, axes_from(x, axis), epsilon)
    return [_scaled(y, scale).astype(scale.dtype), inverse.astype(stash_dtype(stash_type))]
