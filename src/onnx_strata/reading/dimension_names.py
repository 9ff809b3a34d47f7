"""Dimensions whose names are expressions, such as `past + 1`, `2*s0` or `floor(h/2)`.

Exporters print them in Python's syntax, from SymPy. They are often untrue, so they only ever give a default range.
"""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable, Mapping
from fractions import Fraction
from itertools import product
from typing import Any, TypeAlias

Range: TypeAlias = tuple[int, int]

_LONGEST = 200
_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.USub: operator.neg,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "floor": math.floor,
    "ceil": math.ceil,
    "ceiling": math.ceil,
    "min": min,
    "max": max,
    "floordiv": operator.floordiv,
}


def _parse(name: str) -> ast.expr | None:
    """None for a plain name, and for text that is no expression."""
    try:
        tree = ast.parse(name.strip(), mode="eval").body if len(name) <= _LONGEST else None
    except (SyntaxError, ValueError):
        return None
    return None if isinstance(tree, ast.Name) else tree


def names_in(name: str) -> set[str]:
    """The names of dimensions that an expression mentions."""
    nodes = list(ast.walk(tree)) if (tree := _parse(name)) else []
    called = [node.func for node in nodes if isinstance(node, ast.Call)]
    return {node.id for node in nodes if isinstance(node, ast.Name) and node not in called}


def without_addend(name: str) -> str:
    """`past` for `past + 1`, and nothing for an expression that adds no number."""
    match _parse(name):
        case ast.BinOp(rest, ast.Add(), ast.Constant()) | ast.BinOp(ast.Constant(), ast.Add(), rest):
            return f"0 + {ast.unparse(rest)}"
    return ""


def range_of(name: str, ranges: Mapping[str, Range]) -> Range | None:
    """The lowest and the highest value of an expression over dimensions with these ranges, where that can be told."""
    try:
        lo, hi = _interval(_parse(name), ranges)
    except (KeyError, TypeError, ZeroDivisionError):
        return None
    return (max(math.floor(lo), 0), math.ceil(hi)) if hi >= 0 else None


def _interval(tree: ast.expr | None, ranges: Mapping[str, Range]) -> tuple[Fraction, Fraction]:
    """Each operation is monotonic in each operand, so its extremes are at the corners."""
    match tree:
        case ast.Constant(int(number)):
            return Fraction(number), Fraction(number)
        case ast.Name(name):
            return Fraction(ranges[name][0]), Fraction(ranges[name][1])
        case ast.BinOp(left, op, right):
            function, operands = _OPERATORS[type(op)], [left, right]
        case ast.UnaryOp(op, operand):
            function, operands = _OPERATORS[type(op)], [operand]
        case ast.Call(ast.Name(name), arguments) if len(arguments) <= 4:
            function, operands = _FUNCTIONS[name.lower()], arguments
        case _:
            raise KeyError(tree)
    corners = [Fraction(function(*corner)) for corner in product(*(_interval(each, ranges) for each in operands))]
    return min(corners), max(corners)
