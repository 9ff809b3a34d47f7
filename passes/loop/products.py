"""Recognises the kernels that multiply activations by constant weights, and gives them other bodies."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from onnx_strata.dialects import index, loop, scalar
from onnx_strata.dialects.constants import Constant
from onnx_strata.dialects.dtypes import DType
from onnx_strata.dialects.evaluation import Evaluator
from onnx_strata.dialects.expr import Expr, find, walk
from onnx_strata.dialects.loop import ForOp, IfOp, KernelOp, Statement
from onnx_strata.dialects.types import TensorType
from onnx_strata.passes.base import erase, insert_before
from onnx_strata.passes.loop.rewriting import perfect_nest


@dataclass
class Product:
    """For each group, row and column: total = the sum over `depth` of (guard ? x : 0) * weight, then the epilogue.

    The weight depends on `groups` and `column`, and not on `rows`. x and the guard do not depend on `column`.
    `total` is the load by which the epilogue reads the sum, and `constants` has the flat arrays of the weights.
    """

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
    exact: bool

    def is_per_column(self, expr: Expr) -> bool:
        """Whether it is a constant that is the same for every row."""
        return expr.vars <= {*self.groups, self.column} and _is_constant(expr, self.constants)

    def finish(self, place: Mapping[Expr, Expr], total: Expr) -> list[Statement]:
        """The epilogue for one sum. `place` gives its rows and its column."""
        return loop.rewritten(loop.copied(self.epilogue, place), given={self.total: total})

    def evaluate(self, expr: Expr, inner: Sequence[Expr] = ()) -> Any:
        """A constant as an array of groups by columns by the steps of `inner`."""
        evaluator, shape = Evaluator({}, self.constants.__getitem__).over([*self.groups, self.column, *inner])
        values = np.broadcast_to(evaluator([expr])[0], shape)
        return values.reshape(math.prod(shape[: len(self.groups)]), shape[len(self.groups)], -1)


def _is_constant(expr: Expr, constants: Mapping[str, Any]) -> bool:
    return not index.symbols([expr]) and all(load.attr in constants for load in find([expr], "load"))


def _innermost(op: Statement) -> tuple[list[Expr], Expr, Statement]:
    """Goes into reductions and branches of one statement. Gives their counters, their guard and what is inside."""
    depth, guard = list[Expr](), index.TRUE
    while len(op.regions) == 1 and len(op.statements()) == 1:
        if isinstance(op, ForOp) and op.kind == "reduce":
            depth.append(op.var)
        elif isinstance(op, IfOp):
            guard &= op.condition
        else:
            break
        (op,) = op.statements()
    return depth, guard, op


def _find_product(kernel: KernelOp, constants: Mapping[str, Any], dtype: DType) -> Product | None:
    """Matches:  for axes { local total; total = 0; for depth { if guard { total += x * weight } }; epilogue }"""
    axes, body = perfect_nest(kernel.statements(), "parallel")
    if len(body) < 4:
        return None
    _, start, nest, *epilogue = body
    depth, guard, inner = _innermost(nest)
    if not isinstance(start, loop.StoreOp) or start.write.args != (scalar.zero(dtype),):
        return None
    if not depth or not isinstance(inner, loop.StoreOp) or any(op.regions for op in epilogue):
        return None
    total, step = scalar.load(start.write.attr, (), dtype), inner.write.args[0]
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
    return Product(groups, rows, column, depth, guard, x, weight, total, epilogue, constants, kernel.exact)


class Replacement(NamedTuple):
    """A kernel's new body, and the constants and the scratch buffers that it uses beside the old parameters."""

    statements: list[Statement]
    constants: Mapping[str, Any]
    scratch: Mapping[str, TensorType]


_Made = dict[tuple[loop.WeightOp, Constant], loop.WeightOp]
"""The new constants by the weights that they come from, so that layers that share those share them too."""


def replace_products(module: ModuleOp, dtype: DType, rule: Callable[[Product], Replacement | None]) -> None:
    """Offers `rule` each product with sums of `dtype`, unless its kernel is called with several sets of weights."""
    kernels = loop.kernels_by_name(module)
    program = loop.program_of(module).statements()
    weights = {op.buffer: op for op in loop.ops_in(program, loop.WeightOp)}
    calls = loop.ops_in(program, loop.CallOp)
    callers, given = Counter(call.callee for call in calls), {name for call in calls for name in call.buffers}
    made: _Made = {}
    for call in calls:
        kernel = kernels[call.callee]
        own = {p.name: weights[name] for p, name in kernel.arguments(call) if name in weights}
        constants = {name: op.constant.array.reshape(-1) for name, op in own.items()}
        product = _find_product(kernel, constants, dtype) if own and callers[call.callee] == 1 else None
        if product is not None and (replacement := rule(product)) is not None:
            _install(kernel, call, replacement, max(own.values(), key=lambda op: op.type.capacity), made)
    used = {name for call in calls for name in call.buffers} | loop.buffers_in(program)
    for name in (given - used) & set(weights):
        erase(weights[name])


def _install(kernel: KernelOp, call: loop.CallOp, new: Replacement, old: loop.WeightOp, made: _Made) -> None:
    """The new constants are declared where the `old` weights are, which keeps all in the order of their use."""
    kernel.set_statements(new.statements)
    used = loop.buffers_in(kernel.statements())
    pairs = [(p, buffer) for p, buffer in kernel.arguments(call) if p.name in used]
    for name, array in new.constants.items():
        if (weight := made.get(key := (old, Constant(array)))) is None:
            weight = made[key] = loop.WeightOp.of(f"{kernel.symbol}_{name}", key[1])
            insert_before(old, weight)
        pairs.append((loop.Parameter(name, weight.type), weight.buffer))
    for name in filter(used.__contains__, new.scratch):
        insert_before(call, scratch := loop.BufferOp.of(f"{kernel.symbol}_{name}", new.scratch[name]))
        pairs.append((loop.Parameter(name, scratch.type, written=True, scratch=True), scratch.buffer))
    kernel.set_parameters(replace(p, reuses=tuple(filter(used.__contains__, p.reuses))) for p, _ in pairs)
    call.redirect(call.callee, (buffer for _, buffer in pairs))
