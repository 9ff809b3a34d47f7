"""Elementwise arithmetic, comparisons and logic."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import ml_dtypes

from onnx_strata.dialects.diagnostics import Status
from onnx_strata.dialects.dtypes import F64, I64
from onnx_strata.dialects.expr import Expr
from onnx_strata.dialects.primitives import MATH
from onnx_strata.dialects.scalar import const
from onnx_strata.passes.formulas.language import (
    Tensor,
    cast,
    clamp,
    elementwise,
    equal,
    is_nan,
    maximum,
    minimum,
    power,
    primitive,
    where,
)
from onnx_strata.passes.formulas.operands import axis_of, chosen, item_of, require_all
from onnx_strata.passes.formulas.registry import lowers


def on_reals(formula: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    """Extends a formula on floats to integers, which go through a double and are truncated."""
    return lambda x: cast(formula(cast(x, F64)), x.dtype) if x.dtype.is_integer else formula(x)


def unary(op_type: str, formula: Callable[[Expr], Expr]) -> Callable[[Tensor], Tensor]:
    return lowers(op_type)(lambda x: elementwise(formula, x))


def binary(op_type: str, formula: Callable[[Expr, Expr], Expr]) -> None:
    @lowers(op_type)
    def apply(a: Tensor, b: Tensor, *, broadcast: int = 0, axis: int | None = None) -> Tensor:
        return elementwise(formula, a, aligned(b, a, broadcast, axis))


def aligned(b: Tensor, a: Tensor, broadcast: int, axis: int | None) -> Tensor:
    """Before opset 7, `axis` says where the second operand's shape starts in the first's."""
    return b.along(axis_of(axis, a.rank), a.rank) if broadcast and axis is not None and b.rank else b


def variadic(op_type: str, formula: Callable[[Expr, Expr], Expr]) -> None:
    @lowers(op_type)
    def apply(*operands: Tensor) -> Tensor:
        return reduce(lambda a, b: elementwise(formula, a, b), operands)


for _name in MATH:
    unary(_name.capitalize(), on_reals(primitive(_name)))
for _name in ("neg", "abs", "not"):
    unary(_name.capitalize(), primitive(_name))
unary("Reciprocal", lambda x: 1 / x)
unary("Sign", lambda x: where(x > 0, 1, where(x < 0, -1 if x.dtype.kind != "uint" else 0, x)))
unary("IsNaN", is_nan)
unary("BitwiseNot", primitive("not"))

for _name in ("add", "sub", "mul", "and", "or", "xor"):
    binary(_name.capitalize(), primitive(_name))
for _name in ("and", "or", "xor"):
    binary(f"Bitwise{_name.capitalize()}", primitive(_name))
binary("Equal", equal)
binary("Less", lambda a, b: a < b)
binary("LessOrEqual", lambda a, b: a <= b)
binary("Greater", lambda a, b: a > b)
binary("GreaterOrEqual", lambda a, b: a >= b)

variadic("Sum", primitive("add"))
variadic("Min", minimum)
variadic("Max", maximum)


@lowers("Mean")
def mean_operator(*operands: Tensor) -> Tensor:
    return reduce(lambda a, b: a + b, operands) / len(operands)


def require_divisor(divisor: Tensor) -> None:
    if divisor.dtype.is_integer:
        require_all(divisor, lambda d: ~equal(d, 0), "an integer is divided by zero", Status.DIVISION)


@lowers("Div")
def div(a: Tensor, b: Tensor, *, broadcast: int = 0, axis: int | None = None) -> Tensor:
    require_divisor(b)
    return a / aligned(b, a, broadcast, axis)


def floor_mod(a: Expr, b: Expr) -> Expr:
    """The remainder that has the sign of b, even where it is zero."""
    rest = primitive("rem")(a, b)
    zero = where(b < 0, const(-0.0, a.dtype), 0) if a.dtype.is_float else rest
    wrong_side = ((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0))
    return where(wrong_side, rest + b, where(equal(rest, 0), zero, rest))


@lowers("Mod")
def mod(a: Tensor, b: Tensor, *, fmod: int) -> Tensor:
    require_divisor(b)
    return elementwise(chosen("fmod", fmod, {0: floor_mod, 1: primitive("rem")}), a, b)


def raised(x: Expr, n: Expr) -> Expr:
    """x to the power n, in the type of x. Powers of integers are exact, and wrap."""
    if n.op == "const" and n.number in (1, 2, 3):
        return reduce(primitive("mul"), [x] * int(n.number))
    if x.dtype.is_float and n.dtype.is_float and x.dtype.bits >= n.dtype.bits:
        wide = x.dtype
    else:
        wide = I64 if x.dtype.is_integer and n.dtype.is_integer else F64
    return cast(power(cast(x, wide), cast(n, wide)), x.dtype)


@lowers("Pow")
def pow_operator(base: Tensor, exponent: Tensor, *, broadcast: int = 0, axis: int | None = None) -> Tensor:
    exponent = aligned(exponent, base, broadcast, axis)
    if base.dtype.is_integer and ((known := exponent.known()) is None or (known < 0).any()):
        require_divisor(elementwise(lambda x, n: where(n < 0, x, 1), base, exponent))
    return elementwise(raised, base, exponent)


@lowers("BitShift")
def bit_shift(x: Tensor, amount: Tensor, *, direction: str) -> Tensor:
    return elementwise(primitive(chosen("direction", direction, {"LEFT": "shl", "RIGHT": "shr"})), x, amount)


@lowers("IsInf")
def is_inf(x: Tensor, *, detect_negative: int, detect_positive: int) -> Tensor:
    return elementwise(
        lambda v: (equal(v, -math.inf) & bool(detect_negative)) | (equal(v, math.inf) & bool(detect_positive)), x
    )


@lowers("Where", widen=False)
def select(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return elementwise(where, condition, x, y)


@lowers("Clip", widen=False)
def clip(x: Tensor, min: Tensor | float | None, max: Tensor | float | None) -> Tensor:
    """A bound that is left out is the type's last finite value."""
    limits: Any = (ml_dtypes.finfo if x.dtype.is_float else ml_dtypes.iinfo)(x.dtype.numpy)
    lowest, highest = limits.min if min is None else min, limits.max if max is None else max
    return elementwise(clamp, x, item_of(lowest, x.dtype), item_of(highest, x.dtype))
