"""The `use-reciprocals` pass."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp

from onnx_strata.dialects import scalar
from onnx_strata.dialects.dtypes import F32
from onnx_strata.dialects.expr import Expr, find, rewrite, walk
from onnx_strata.dialects.settings import Settings
from onnx_strata.dialects.tensor import ComputeOp, formula_of
from onnx_strata.passes.base import Pass, replace
from onnx_strata.passes.exactness import Exactness

_FLATTENING = {"erf", "tanh"}
"""Their results are inexact, and move by no more units in the last place than their operands."""
_LEAST_NORMAL = 2.0**-126
_LIFT = 2.0**24
"""Makes any float but zero a normal one."""


@dataclass(frozen=True)
class UseReciprocals(Pass):
    """Multiplies by a reciprocal where many floats are divided by one, and the quotients were inexact already.

    That is so for a divisor that comes from a sum, as in a softmax or a norm, and for a constant that divides a sum
    of products or the argument of erf or tanh. Quotients that are later rounded or compared stay, and so do all under
    `--strict-float`.
    """

    name = "use-reciprocals"
    levels = ("tensor",)

    def run(self, module: ModuleOp) -> None:
        if Settings.of(module).strict_float:
            return
        exactness = Exactness(module)
        ops = [op for op in module.walk() if isinstance(op, ComputeOp) and op.axes]
        for op in reversed(ops):  # so that no op's operands have been replaced when it is looked up
            if products := _products(op, exactness.within(op)):
                new = ComputeOp.of(op.axes, rewrite(op.writes, given=products), op.result_types)
                replace(op, new.counting(op.macs))


def _products(op: ComputeOp, exact: set[Expr]) -> dict[Expr, Expr]:
    """What to put for its quotients."""
    nodes, products = list(walk(op.writes)), {}
    for quotient in (expr for expr in nodes if expr.op == "div" and expr.dtype is F32):
        x, divisor = quotient.args
        flattened = {expr.op for expr in nodes if quotient in expr.args} <= _FLATTENING
        if quotient in exact and not flattened:
            continue
        if divisor.op == "const":
            inexact = flattened or (x.op == "reduce" and x.args[0].op == "mul")
            if inexact and _LEAST_NORMAL <= abs(divisor.number) <= 1 / _LEAST_NORMAL:
                products[quotient] = x * (1 / divisor.number)
        elif op.axes[-1] in x.vars - divisor.vars and not op.reductions and (formula := _from_sum(divisor)) is not None:
            # The reciprocal of a subnormal number may overflow. No square root is one.
            lift = 1.0 if formula.op == "sqrt" else scalar.select(abs(divisor) < _LEAST_NORMAL, _LIFT, 1.0)
            products[quotient] = x * lift * (1.0 / (divisor * lift))
    return products


def _from_sum(divisor: Expr) -> Expr | None:
    """The formula of the divisor, if it is read from a tensor whose elements are computed from sums."""
    write = formula_of(divisor.tensor) if divisor.op == "load" else None
    if write is None or not any(total.reducer == "add" for total in find([write], "reduce")):
        return None
    return write.args[0]
