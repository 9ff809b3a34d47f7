"""The primitives and the bound that all strings share, and their conversion to and from numbers."""

from __future__ import annotations

from onnx_strata.dialects.diagnostics import CompileError, Status
from onnx_strata.dialects.dtypes import F64, I64, STRING, U64, DType
from onnx_strata.dialects.expr import Expr
from onnx_strata.dialects.strings import encoded
from onnx_strata.passes.formulas.builder import current
from onnx_strata.passes.formulas.language import Tensor, cast, elementwise, primitive, where
from onnx_strata.passes.formulas.operands import require_all

length, byte, char = primitive("length"), primitive("byte"), primitive("char")
concat, substring = primitive("concat"), primitive("substring")


def require_fits(lengths: Tensor) -> None:
    bound = current().settings.max_string
    require_all(lengths, lambda n: n <= bound, f"a string is past the {bound} bytes of --max-string", Status.BOUND)


def require_bounded(x: Tensor) -> None:
    """For a formula that relies on the bound. Inputs keep it by their layout, but a constant may be longer."""
    if x.dtype is STRING and current().known.is_fixed(x.value):
        longest, bound = max((len(encoded(text)) for text in x.array().flat), default=0), current().settings.max_string
        if longest > bound:
            message = f"a constant string of {longest} bytes is past the bound of {bound}"
            raise CompileError(message, help=f"raise it with --max-string {longest}")


def _magnitude(n: Expr) -> Expr:
    return cast(n, U64) if n.dtype.kind != "int" else where(n < 0, 0 - cast(n, U64), cast(n, U64))


def _integer_width(n: Expr) -> Expr:
    return sum((cast(_magnitude(n) >= 10**digits, I64) for digits in range(1, 20)), 1 + cast(n < 0, I64))


def to_text(x: Tensor) -> Tensor:
    """Integers in decimal, bool as 0 or 1, and floats as C's %.8g, NaN, INF or -INF."""
    if x.dtype is STRING:
        return x
    x = x.astype(F64 if x.dtype.is_float else U64 if x.dtype is U64 else I64)
    if current().settings.max_string < 20:  # no number is longer
        require_fits(elementwise(primitive("float_width") if x.dtype is F64 else _integer_width, x))
    if x.dtype is F64:
        return elementwise(primitive("float_text"), x)
    return elementwise(lambda n: concat(where(n < 0, "-", ""), primitive("digits")(_magnitude(n))), x)


def from_text(x: Tensor, dtype: DType) -> Tensor:
    """The decimal number that each string starts with. A string that starts with none is `Status.VALUE`."""
    if dtype is STRING:
        return x
    if dtype.is_float:
        require_all(x, primitive("is_float"), "a string is not a decimal number", Status.VALUE)
        return elementwise(lambda text: cast(primitive("parse_float")(text), dtype), x)
    message = "a string is not an integer of 64 bits"
    require_all(x, lambda text: primitive("is_integer")(text, dtype.kind == "int"), message, Status.VALUE)
    return elementwise(lambda text: cast(cast(primitive("parse_integer")(text), I64), dtype), x)
