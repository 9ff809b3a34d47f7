"""Spells a `strata.shape` as ONNX nodes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import numpy as np

from onnx_strata.dialects import index
from onnx_strata.dialects.core import ShapeOp
from onnx_strata.dialects.diagnostics import CompileError
from onnx_strata.dialects.dtypes import I64
from onnx_strata.dialects.expr import Expr
from onnx_strata.dialects.types import tensor_type

OLDEST_OPSET = 6
"""Before it, ONNX has no arithmetic on integers."""


class ShapeNodes:
    """Computes each expression once, as an int64[1], with operators that mean the same from `OLDEST_OPSET` on.

    `node(op_type, *inputs, **attributes)` and `constant(array)` add to a graph, and return the new value's name.
    `sources` gives the input and the axis that each symbol is the extent of.
    """

    def __init__(
        self, node: Callable[..., str], constant: Callable[[Any], str], sources: Mapping[Expr, tuple[str, int]]
    ) -> None:
        self._node, self._constant, self._sources = node, constant, sources
        self._values: dict[Expr, str] = {}
        self._shapes: dict[str, str] = {}

    def last_node(self, op: ShapeOp) -> tuple[str, list[str], dict[str, int]]:
        """Adds all but the node that gives the op's result, and returns that one's operator, inputs and attributes."""
        own = tensor_type(op.result)
        elements = [self._value(expr) for expr in op.expressions()] or [self._constant(np.zeros(0, np.int64))]
        steps: list[tuple[str, list[str], dict[str, int]]] = []
        if len(own.shape) != 1:
            steps.append(("Reshape", [self._constant(np.array(own.shape, np.int64))], {}))
        if own.dtype is not I64:
            steps.append(("Cast", [], {"to": own.dtype.onnx}))
        op_type, inputs, attributes = "Concat", elements, {"axis": 0}
        for step in steps:
            value = self._node(op_type, *inputs, **attributes)
            op_type, inputs, attributes = step[0], [value, *step[1]], step[2]
        return op_type, inputs, attributes

    def _value(self, expr: Expr) -> str:
        if expr not in self._values:
            self._values[expr] = self._compute(expr)
        return self._values[expr]

    def _compute(self, expr: Expr) -> str:
        if expr.op == "const":
            return self._constant(np.array([expr.integer], np.int64))
        if expr.op == "symbol":
            return self._extent(expr)
        if expr.op == "poly":
            terms = [self._product(atoms, factor) for atoms, factor in index.terms(expr).items()]
            return reduce(lambda a, b: self._node("Add", a, b), terms)
        if expr.op in ("min", "max"):  # Min and Max take integers only from opset 12
            both = self._node("Concat", *map(self._value, expr.args), axis=0)
            return self._node("ReduceMin" if expr.op == "min" else "ReduceMax", both)
        if expr.op == "floordiv":
            return self._quotient(*expr.args)
        if expr.op == "mod":
            x, d = expr.args
            return self._node("Sub", self._value(x), self._node("Mul", self._quotient(x, d), self._value(d)))
        raise CompileError(f"ONNX has no form for the extent {expr}")

    def _product(self, atoms: tuple[Expr, ...], factor: int) -> str:
        factors = atoms if atoms and factor == 1 else (*atoms, index.lift(factor))
        return reduce(lambda a, b: self._node("Mul", a, b), map(self._value, factors))

    def _extent(self, symbol: Expr) -> str:
        if symbol not in self._sources:
            raise CompileError(f"{symbol} is not the extent of an input that is visible here")
        name, axis = self._sources[symbol]
        if name not in self._shapes:
            self._shapes[name] = self._node("Shape", name)
        return self._node("Gather", self._shapes[name], self._value(index.lift(axis)))

    def _quotient(self, x: Expr, d: Expr) -> str:
        """Rounds down and gives zero for a divisor of zero, where Div rounds towards zero and fails."""
        divisor = index.extreme("max", d, index.ONE)
        is_negative = index.extreme("min", index.extreme("max", -x, index.ZERO), index.ONE)
        quotient = self._node("Div", self._value(x - is_negative * (divisor - 1)), self._value(divisor))
        return quotient if d.lo > 0 else self._node("Mul", quotient, self._value(index.extreme("min", d, index.ONE)))
