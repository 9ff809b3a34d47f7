"""The statement that calls a C function of the user's. Use it through `loop`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Self

from xdsl.irdl import irdl_op_definition
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from onnx_strata.dialects import index, scalar
from onnx_strata.dialects.diagnostics import CompileError
from onnx_strata.dialects.dtypes import INDEX, DType
from onnx_strata.dialects.expr import Dim, Expr
from onnx_strata.dialects.expr_parser import ExprParser
from onnx_strata.dialects.expr_printer import quote, spell
from onnx_strata.dialects.prototypes import CParameter, Prototype
from onnx_strata.dialects.statements import Statement, ops_in

NULL = index.ZERO
"""The argument for a pointer to nothing."""


def span(buffer: str, first: Dim, count: Dim, dtype: DType, written: bool = False) -> Expr:
    """The argument for a pointer to `count` elements: an access to them all. A write's value stands for any."""
    if written:
        return scalar.vwrite(buffer, first, count, scalar.zero(dtype))
    return scalar.vload(buffer, first, count, dtype)


def is_span(argument: Expr) -> bool:
    return argument.op in ("vload", "vwrite")


@irdl_op_definition
class ExternOp(Statement):
    """Calls a C function. An argument is a number or a `span`, and the function touches nothing but its spans.

    It reads and writes them in any order, and what it has not written of an `out` span is undefined.
    """

    name = "loop.extern"

    @classmethod
    def of(cls, prototype: Prototype, arguments: Sequence[Expr]) -> Self:
        return cls.assemble(arguments, prototype)

    @property
    def prototype(self) -> Prototype:
        return self.fields.data

    def arguments(self) -> list[tuple[CParameter, Expr]]:
        return list(zip(self.prototype.parameters, self.expressions()))

    def fault(self) -> str:
        """What keeps the arguments from fitting the prototype, or ""."""
        name, wanted, given = self.prototype.name, len(self.prototype.parameters), len(self.expressions())
        if wanted != given:
            return f"{name} takes {wanted} arguments, and is given {given}"
        for parameter, argument in self.arguments():
            if not _fits(parameter, argument):
                return f"the parameter '{parameter}' of {name} cannot take {_described(argument)}"
        return ""

    def verify_(self) -> None:
        if fault := self.fault():
            raise VerifyException(fault)

    def print(self, printer: Printer) -> None:
        printer.print_string(f" {quote(str(self.prototype))} ({', '.join(map(_spelt, self.expressions()))})")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        exprs = ExprParser.of(parser)

        def argument() -> Expr:
            if (side := parser.parse_optional_keyword_in(("in", "out"))) is None:
                return exprs.expr()
            buffer, dtype, _ = exprs.buffer()
            exprs.expect("[")
            first = exprs.typed(INDEX)
            exprs.expect(":")
            count = exprs.typed(INDEX)
            exprs.expect("]")
            return span(buffer, first, count, dtype, written=side == "out")

        return cls.of(Prototype.parse(exprs.string()), exprs.list_of(argument))


def prototypes_in(statements: Iterable[Statement]) -> list[Prototype]:
    """Those of the functions that they call, each once."""
    found: dict[str, Prototype] = {}
    for op in ops_in(statements, ExternOp):
        if found.setdefault(op.prototype.name, op.prototype) != op.prototype:
            raise CompileError(f"two C functions are named '{op.prototype.name}'", help="give one another name")
    return list(found.values())


def _fits(parameter: CParameter, argument: Expr) -> bool:
    if is_span(argument):
        return parameter.points_to(argument.dtype) and parameter.is_const == (argument.op == "vload")
    if parameter.is_pointer:
        return argument is NULL
    if parameter.dtype.is_float:
        return argument.dtype is INDEX or (argument.dtype.is_float and not argument.dtype.is_storage_only)
    lowest, highest = parameter.dtype.limits
    is_in_range = argument.op != "const" or lowest <= argument.lo <= highest
    return (argument.dtype is INDEX or argument.dtype.is_integer) and is_in_range


def _described(argument: Expr) -> str:
    if not is_span(argument):
        return f"the number {spell(argument)}"
    return f"{'read-only' if argument.op == 'vload' else 'written'} elements of {argument.dtype}"


def _spelt(argument: Expr) -> str:
    if not is_span(argument):
        return spell(argument)
    side, count = ("in", argument.args[1]) if argument.op == "vload" else ("out", argument.args[2])
    return f"{side} {argument.buffer}[{spell(scalar.address(argument))} : {spell(count)}]"
