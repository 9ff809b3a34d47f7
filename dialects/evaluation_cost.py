"""Tells, before the interpreter runs an op, whether it would be quick and small enough for compile time."""

from __future__ import annotations

import math
from collections.abc import Iterable

from xdsl.ir import Operation

from onnx_strata.dialects import index, loop, tensor
from onnx_strata.dialects.evaluation import factors_of
from onnx_strata.dialects.expr import Expr, find
from onnx_strata.dialects.limits import limit
from onnx_strata.dialects.types import tensor_type

_STEPS_PER_STORED = 16
"""Work in proportion to the constants behind an op is paid for by the file's size, and is not counted."""
_PRODUCTS_PER_STEP = 128
"""A sum of products goes to NumPy's matrix routines, and needs no array of them all."""
_STEPS_PER_STATEMENT = 512
"""A routine runs in Python, an element at a time."""


def is_affordable(op: Operation, stored: int) -> bool:
    """`op` has no symbols, and `stored` counts the elements of the largest constant that it is computed from."""
    return _steps(op) <= limit("folding") + _STEPS_PER_STORED * stored


def _points(axes: Iterable[Expr]) -> float:
    return math.prod(max(index.largest(index.extent(axis)), 1) for axis in axes)


def _steps(op: Operation) -> float:
    """About the elements of the largest array that it takes, or the equivalent in time."""
    if isinstance(op, tensor.RoutineOp):
        elements = sum(tensor_type(value).capacity for value in (*op.operands, *op.results))
        return _STEPS_PER_STATEMENT * max(elements, _trips(op.statements()))
    if not isinstance(op, tensor.ComputeOp):
        return 0
    counts = [_points(op.axes), *(tensor_type(result).capacity for result in op.results)]
    for total in find(op.expressions(), "reduce"):
        grid = _points({*total.args[0].vars, *total.args[1:]})
        if (factors := factors_of(total)) is None:
            counts.append(grid)
        else:
            a, b, guard = (set(factor.vars) for factor in factors)
            guarded = min(_points(a | guard), _points(b | guard))
            counts += [grid / _PRODUCTS_PER_STEP, _points(a), _points(b), guarded]
            counts += [_points([axis]) for axis in total.args[1:]]
    return max(counts)


def _trips(statements: Iterable[loop.Statement]) -> int:
    """Of the loops with fixed counts. The others go by the data, whose size is counted apart."""
    total = 0
    for op in statements:
        inner = sum(map(_trips, op.branches()))
        count = index.lift(op.extent) if isinstance(op, loop.ForOp) else index.lift(1)
        total += max(inner, 1) * (count.integer if count.op == "const" else 1)
    return total
