"""Recognises a kernel that multiplies integer activations by constant weights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnx_strata.dialects import index, loop, scalar
from onnx_strata.dialects.dtypes import I32
from onnx_strata.dialects.evaluation import Evaluator
from onnx_strata.dialects.expr import Expr, find, walk
from onnx_strata.dialects.loop import ForOp, IfOp, KernelOp, Statement
from onnx_strata.passes.loop.rewriting import perfect_nest


@dataclass
class Product:
    """For each group, row and column: total = the sum over `depth` of (guard ? x : 0) * weight, then the epilogue."""

    groups: list[Expr]
    rows: list[Expr]
    column: Expr
    depth: list[Expr]
    guard: Expr
    x: Expr
    weight: Expr
    total: Expr
    epilogue: list[Statement]
    constants: Mapping[str, Any]

    def is_per_column(self, expr: Expr) -> bool:
        """Whether it is a constant that is the same for every row."""
        return expr.vars <= {*self.groups, self.column} and _is_constant(expr, self.constants)

    def evaluate(self, expr: Expr, inner: Sequence[Expr] = ()) -> Any:
        """A constant as an array of groups by columns by the steps of `inner`."""
        evaluator, shape = Evaluator({}, self.constants.__getitem__).over([*self.groups, self.column, *inner])
        values = np.broadcast_to(evaluator([expr])[0], shape)
        return values.reshape(int(np.prod(shape[: len(self.groups)])), shape[len(self.groups)], -1)


def _is_constant(expr: Expr, constants: Mapping[str, Any]) -> bool:
    return not index.symbols([expr]) and all(load.attr in constants for load in find([expr], "load"))


def find_product(kernel: KernelOp, constants: Mapping[str, Any]) -> Product | None:
    """`constants` gives the flat arrays of the parameters that are weights."""
    axes, body = perfect_nest(kernel.statements(), "parallel")
    if len(body) < 4 or any(op.regions for op in body[3:]) or not isinstance(start := body[1], loop.StoreOp):
        return None
    depth, guard, inner = list[Expr](), index.TRUE, body[2]
    while len(inner.regions) == 1 and len(inner.statements()) == 1:
        if isinstance(inner, ForOp) and inner.kind == "reduce":
            depth.append(inner.var)
        elif isinstance(inner, IfOp):
            guard &= inner.condition
        else:
            return None
        (inner,) = inner.statements()
    total = scalar.load(start.write.attr, (), I32)
    if not depth or not isinstance(inner, loop.StoreOp) or start.write.args != (scalar.zero(I32),):
        return None
    step = inner.write.args[0]
    if inner.write.attr != total.attr or step.op != "add" or step.args[0] is not total or step.args[1].op != "mul":
        return None
    x, weight = sorted(step.args[1].args, key=lambda factor: _is_constant(factor, constants))
    if not _is_constant(weight, constants) or index.symbols(depth) or any(e is total for e in walk([x])):
        return None
    columns = [axis for axis in axes if axis in weight.vars and axis not in x.vars | guard.vars]
    if not columns:
        return None
    column = max(reversed(columns), key=lambda axis: axis.hi)
    groups = [axis for axis in axes if axis in weight.vars and axis is not column]
    rows = [axis for axis in axes if axis not in weight.vars]
    return Product(groups, rows, column, depth, guard, x, weight, total, body[3:], constants)
