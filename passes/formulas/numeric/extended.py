"""The fused and complex operators that onnx-extended and onnx-diagnostic add to ONNX."""

from __future__ import annotations

import math
from functools import partial

from onnx_strata.dialects.diagnostics import Status
from onnx_strata.dialects.dtypes import F16, F32, F64
from onnx_strata.dialects.expr import Expr
from onnx_strata.passes.formulas.language import (
    Tensor,
    cast,
    compute,
    elementwise,
    equal,
    full,
    is_infinite,
    maximum,
    minimum,
    primitive,
    require,
    sqrt,
    where,
)
from onnx_strata.passes.formulas.numeric.activations import swish
from onnx_strata.passes.formulas.operands import chosen, dims, require_choice, require_shape
from onnx_strata.passes.formulas.registry import lowers, lowers_contrib
from onnx_strata.passes.formulas.structure.indexing import scatter_nd

FUSED_DOMAIN = "onnx_extended.ortops.optim.cuda"

# Without widening, float16 is rounded after each step, as it is between the nodes that these stand for.
fused = partial(lowers, domain=FUSED_DOMAIN, widen=False)


def _middle_swapped(x: Tensor, swap: int) -> Tensor:
    return x.transpose([0, 2, 1, 3]) if swap else x


@fused("AddAdd")
def add_add(x: Tensor, y: Tensor, z: Tensor) -> Tensor:
    return x + y + z


@fused("MulMul")
def mul_mul(x: Tensor, y: Tensor, z: Tensor) -> Tensor:
    return x * y * z


@fused("AddMul")
def add_mul(x: Tensor, y: Tensor, z: Tensor, *, transposeMiddle: int = 0) -> Tensor:
    return _middle_swapped((x + y) * z, transposeMiddle)


@fused("MulAdd")
def mul_add(x: Tensor, y: Tensor, z: Tensor, *, transposeMiddle: int = 0) -> Tensor:
    return _middle_swapped(x * y + z, transposeMiddle)


@fused("SubMul")
def sub_mul(x: Tensor, y: Tensor, z: Tensor, *, negative: int = 0) -> Tensor:
    return (y - x if negative else x - y) * z


@fused("MulSub")
def mul_sub(x: Tensor, y: Tensor, z: Tensor, *, negative: int = 0) -> Tensor:
    return z - x * y if negative else x * y - z


@fused("AddSharedInput")
def add_shared_input(x: Tensor, y: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
    return x + y, x + z


@fused("MulSharedInput")
def mul_shared_input(x: Tensor, y: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
    return x * y, x * z


@fused("MulSigmoid", widen=True)
def mul_sigmoid(x: Tensor) -> Tensor:
    return swish(x, alpha=1.0)


@fused("NegXplus1")
def one_minus(x: Tensor) -> Tensor:
    return 1 - x


@fused("ReplaceZero")
def replace_zero(x: Tensor, *, by: float, equal: int = 0) -> Tensor:
    """`by` takes the place of the zeros with `equal`, and of all other elements without."""
    new = cast(by, x.dtype)
    return elementwise(lambda v: where(primitive("eq")(v, 0), *((new, v) if equal else (v, new))), x)


@fused("Rotary")
def rotary(x: Tensor, splits: Tensor | None, *, side: str = "right") -> Tensor:
    """The halves (a, b) of the last axis become (b, -a) to the left, and (-b, a) to the right."""
    sign = chosen("side", side, {"left": 1, "right": -1})
    require(x.rank > 0 and equal(x.shape[-1] % 2, 0), f"the last extent of {x} must be even")
    if splits is not None:
        require_shape(splits, [2], "the splits operand")
        require(equal(*splits.elements()), "the two splits must be equal", Status.VALUE)
    half = x.shape[-1] // 2
    return compute(
        x.shape, lambda *i: where(i[-1] < half, sign * x[*i[:-1], i[-1] + half], -sign * x[*i[:-1], i[-1] - half])
    )


@fused("TriMatrix")
def tri_matrix(shape: Tensor, values: Tensor) -> Tensor:
    """`values` holds the elements below, on and above the diagonal."""
    require_shape(shape, [2], "the shape operand")
    require_shape(values, [3], "the values operand")
    return compute(dims(shape), lambda i, j: where(i > j, values.at(0), where(i < j, values.at(2), values.at(1))))


@lowers_contrib("GatherGrad")
@fused("ScatterNDOfShape")
def scatter_into_zeros(
    shape: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none", strategy: str = "none"
) -> Tensor:
    require_choice("strategy", strategy, ("none", "optimize"))  # two GPU kernels with one result
    return scatter_nd(full(dims(shape), 0, updates.dtype), indices, updates, reduction=reduction)


@fused("MaskedScatterNDOfShape")
def masked_scatter_into_zeros(
    shape: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none", maskedValue: int | None = None
) -> Tensor:
    """The update for an index of `maskedValue` counts as zero."""
    if maskedValue is not None:
        updates = elementwise(lambda i, update: where(equal(i, maskedValue), 0, update), indices, updates)
    return scatter_into_zeros(shape, indices, updates, reduction=reduction)


@fused("Transpose2DCastFP16")
def transpose_to_half(x: Tensor) -> Tensor:
    return x.transpose().astype(F16)


@fused("Transpose2DCastFP32")
def transpose_to_float(x: Tensor) -> Tensor:
    return x.transpose().astype(F32)


@lowers("ToComplex", domain="ai.onnx.complex")
def to_complex(x: Tensor) -> Tensor:
    """The last axis holds the real part, and the imaginary part if there is one."""
    require(x.rank > 0 and (x.shape[-1] >= 1) & (x.shape[-1] <= 2), f"the last extent of {x} must be 1 or 2")
    parts = x if x.dtype.is_float else x.astype(F64)
    return compute(x.shape[:-1], lambda *i: primitive("complex")(parts[*i, 0], parts[*i, 1]))


@lowers("ComplexModule", domain="ai.onnx.complex")
def complex_module(x: Tensor) -> Tensor:
    require(x.dtype.kind == "complex", f"{x} must be complex")

    def magnitude(z: Expr) -> Expr:
        a, b = abs(primitive("real")(z)), abs(primitive("imag")(z))
        larger = maximum(a, b)
        ratio = where(larger > 0, minimum(a, b) / larger, 0)  # the squares of the parts could overflow
        return where(is_infinite(a) | is_infinite(b), math.inf, larger * sqrt(1 + ratio * ratio))

    return elementwise(magnitude, x)
