"""The experimental operators of ONNX's first opsets. ONNX has withdrawn their schemas, and ONNX Runtime runs them."""

from __future__ import annotations

from collections.abc import Sequence

from onnx_strata.passes.formulas.language import Tensor, constant, equal, require
from onnx_strata.passes.formulas.layers.normalization import channels_of
from onnx_strata.passes.formulas.numeric.activations import ACTIVATIONS
from onnx_strata.passes.formulas.registry import lowers
from onnx_strata.passes.formulas.structure.movement import cut, slice_operator


@lowers("Affine")
def affine(x: Tensor, *, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    return ACTIVATIONS["Affine"].apply((alpha, beta), x)


@lowers("ScaledTanh")
def scaled_tanh(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return ACTIVATIONS["ScaledTanh"].apply((alpha, beta), x)


@lowers("ParametricSoftplus")
def parametric_softplus(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return ACTIVATIONS["ParametricSoftplus"].apply((alpha, beta), x)


@lowers("Scale")
def scaled(x: Tensor, *, scale: float = 1.0) -> Tensor:
    return x * scale


@lowers("ImageScaler")
def image_scaler(x: Tensor, *, scale: float = 1.0, bias: Sequence[float] = ()) -> Tensor:
    if not bias:
        return x * scale
    require(equal(channels_of(x), len(bias)), f"its bias of {len(bias)} entries needs one for each channel of {x}")
    return x * scale + constant(bias, x.dtype).along(1, x.rank)


@lowers("Crop", widen=False)
def crop(x: Tensor, *, border: Sequence[int], scale: Sequence[int] = ()) -> Tensor:
    """`border` is left, top, right and bottom. `scale` is the result's height and width, in place of the last two."""
    require(x.rank == 4, f"{x} must have four axes")
    require(len(border) == 4 and min(border) >= 0, f"its border is {border}, and must be four numbers from 0")
    require(len(scale) in (0, 2), f"its scale is {scale}, and must be a height and a width")
    left, top, right, bottom = border
    height, width = scale or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    for start, count, extent in ((top, height, x.shape[2]), (left, width, x.shape[3])):
        require((count >= 0) & (start + count <= extent), f"the part to keep does not fit {x}")
    return cut(cut(x, 2, top, height), 3, left, width)


@lowers("DynamicSlice", widen=False)
def dynamic_slice(x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None) -> Tensor:
    return slice_operator(x, starts, ends, axes, None)
