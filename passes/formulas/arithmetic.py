"""Elementwise arithmetic, comparisons, logic and casts."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

from onnx_strata.dialects import dtypes
from onnx_strata.dialects.diagnostics import Status
from onnx_strata.dialects.dtypes import F64
from onnx_strata.dialects.expr import Expr
from onnx_strata.dialects.primitives import MATH
from onnx_strata.passes.formulas.language import (
    Tensor,
    cast,
    elementwise,
    equal,
    maximum,
    minimum,
    primitive,
    require_all,
    where,
)
from onnx_strata.passes.formulas.registry import lowers


def unary(op_type: str, formula: Callable[[Expr], Expr]) -> None:
    def apply(x: Tensor) -> Tensor:
        return elementwise(formula, x)

    lowers(op_type)(apply)


def binary(op_type: str, formula: Callable[[Expr, Expr], Expr]) -> None:
    def apply(a: Tensor, b: Tensor, *, broadcast: int = 0, axis: int | None = None) -> Tensor:
        return elementwise(formula, a, aligned(b, a, broadcast, axis))

    lowers(op_type)(apply)


def aligned(b: Tensor, a: Tensor, broadcast: int, axis: int | None) -> Tensor:
    """Before opset 7, `axis` says where the second operand's shape starts in the first's."""
    return b.along(axis % a.rank, a.rank) if broadcast and axis is not None and b.rank else b


def variadic(op_type: str, formula: Callable[[Expr, Expr], Expr]) -> None:
    def apply(*operands: Tensor) -> Tensor:
        return reduce(lambda a, b: elementwise(formula, a, b), operands)

    lowers(op_type)(apply)


for _name in (*MATH, "neg", "abs", "not"):
    unary(_name.capitalize(), primitive(_name))
unary("Reciprocal", lambda x: 1 / x)
unary("Sign", lambda x: where(x > 0, 1, where(x < 0, -1 if x.dtype.kind != "uint" else 0, x)))
unary("IsNaN", lambda x: ~equal(x, x))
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
def mean(*operands: Tensor) -> Tensor:
    return reduce(lambda a, b: a + b, operands) / len(operands)


def require_divisor(divisor: Tensor) -> None:
    if divisor.dtype.is_integer:
        require_all(divisor, lambda d: ~equal(d, 0), "an integer is divided by zero", Status.DIVISION)


@lowers("Div")
def div(a: Tensor, b: Tensor, *, broadcast: int = 0, axis: int | None = None) -> Tensor:
    require_divisor(b)
    return a / aligned(b, a, broadcast, axis)


@lowers("Pow")
def power(base: Tensor, exponent: Tensor, *, broadcast: int = 0, axis: int | None = None) -> Tensor:
    def formula(x: Expr, n: Expr) -> Expr:
        if n.op == "const" and n.attr in (1, 2, 3):
            return reduce(primitive("mul"), [x] * int(n.attr))
        wide = x.dtype if x.dtype.is_float and n.dtype.is_float and x.dtype.bits >= n.dtype.bits else F64
        return cast(primitive("pow")(cast(x, wide), cast(n, wide)), x.dtype)

    return elementwise(formula, base, aligned(exponent, base, broadcast, axis))


@lowers("Where", widen=False)
def select(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return elementwise(where, condition, x, y)


@lowers("Clip")
def clip(x: Tensor, min: Tensor | float | None, max: Tensor | float | None) -> Tensor:
    def formula(value: Expr, lowest: Expr | None, highest: Expr | None) -> Expr:
        value = value if lowest is None else maximum(value, lowest)
        return value if highest is None else minimum(value, highest)

    lowest, highest = (bound.item() if isinstance(bound, Tensor) else bound for bound in (min, max))
    return elementwise(lambda value: formula(value, lowest, highest), x)  # type: ignore[arg-type]


@lowers("Cast", since=6, widen=False)
def cast_to(x: Tensor, *, to: int) -> Tensor:
    return x.astype(dtypes.from_onnx(to))
