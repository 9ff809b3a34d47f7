"""GroupQueryAttention's quantised caches: int8, or two 4-bit codes to a byte that count from -8."""

from __future__ import annotations

from typing import NamedTuple

from onnx_strata.dialects.dtypes import I8, I32, U8
from onnx_strata.dialects.expr import Expr
from onnx_strata.passes.formulas.language import (
    Tensor,
    cast,
    clamp,
    compute,
    elementwise,
    equal,
    require,
    round_even,
    where,
)
from onnx_strata.passes.formulas.operands import chosen, require_choice, required
from onnx_strata.passes.formulas.quantized.packing import code_at


class CacheFormat(NamedTuple):
    """How a cache holds tensors of heads. Without a scale, it holds them as they are."""

    scale: Tensor | None = None
    bits: int = 0

    def encode(self, x: Tensor) -> Tensor:
        if self.scale is None:
            return x
        half = 1 << self.bits - 1
        steps = x * elementwise(lambda s: where(equal(s, 0), 1, 1 / s), self.scale)
        codes = elementwise(lambda v: cast(clamp(round_even(v), -half, half - 1), I32), steps)
        if self.bits == 8:
            return codes.astype(I8)

        def byte(b: Expr, h: Expr, s: Expr, d: Expr) -> Expr:
            low, high = (codes.at(b, h, s, 2 * d + n) + half for n in (0, 1))
            return cast(high * 16 + low, U8)

        require(equal(x.shape[3] % 2, 0), f"the heads {x} must have an even width for a cache of 4 bits")
        return compute((*x.shape[:3], x.shape[3] // 2), byte)

    def decode(self, cache: Tensor) -> Tensor:
        if self.scale is None:
            return cache
        codes = cache
        if self.bits == 4:
            codes = compute((*cache.shape[:3], 2 * cache.shape[3]), lambda *i: code_at(cache, i, 4) - 8)
        return codes.astype(self.scale.dtype) * self.scale


def cache_format(
    name: str, quant_type: str, bits: int, scale: Tensor | None, x: Tensor, past: Tensor | None
) -> CacheFormat:
    """That of the key's or the value's cache. `name` is "k" or "v", as in the attributes, and x holds the new heads."""
    require_choice(f"{name}_quant_type", quant_type, ("NONE", "PER_TENSOR", "PER_CHANNEL"))
    if quant_type == "NONE":
        require(bits == 0, f"kv_cache_bit_width is {bits}, and must be 0 where {name}_quant_type is 'NONE'")
        dtype, found = x.dtype, CacheFormat()
    else:
        scale = required(scale, f"a quantised cache needs the input {name}_scale")
        dtype = chosen("kv_cache_bit_width", bits, {4: U8, 8: I8})
        heads, width = (1, 1) if quant_type == "PER_TENSOR" else (x.shape[1], x.shape[3])
        require(equal(scale.size, heads * width), f"{name}_scale is {scale}, and must hold {heads * width} elements")
        found = CacheFormat(scale.reshape(heads, 1, width).astype(x.dtype), bits)
    fits = past is None or past.dtype is dtype
    require(fits, f"the past is {past}, and must be {dtype} for this {name}_quant_type and kv_cache_bit_width")
    return found
