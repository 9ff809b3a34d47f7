"""The plain loop nest of one tensor-level op."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from xdsl.ir import SSAValue

from onnx_strata.dialects import index, loop, scalar
from onnx_strata.dialects.core import ShapeOp, constant_of
from onnx_strata.dialects.expr import Expr, find, rewrite, walk
from onnx_strata.dialects.tensor import ComputeOp, FusedOp, StatementsOp, flattened
from onnx_strata.dialects.types import TensorType, tensor_type


class Body(NamedTuple):
    """A kernel's parameters, the value that each stands for, and its statements."""

    parameters: list[loop.Parameter]
    values: list[SSAValue]
    statements: list[loop.Statement]
    macs: int = 0
    exact: bool = False


def _accumulate(total: Expr, name: str) -> tuple[list[loop.Statement], Expr]:
    """A reduction's loops. Each part of its guard stands just inside the last loop that it depends on."""
    start, result = loop.variable(name, scalar.identity(total.reducer, total.dtype))
    guard, term = scalar.guarded_term(total)
    if guard.reads:
        guard, term = index.TRUE, total.args[0]
    waiting = scalar.conjuncts(guard)
    (term,) = rewrite([term], given=dict.fromkeys(waiting, index.TRUE))
    body = [loop.store(name, (), scalar.apply(total.reducer, result, term))]
    for axis in (*reversed(total.args[1:]), None):
        if due := [condition for condition in waiting if axis is None or axis in condition.vars]:
            body = [loop.IfOp.of(scalar.all_of(due), body)]
            waiting = [condition for condition in waiting if condition not in due]
        body = body if axis is None else [loop.ForOp.of(axis, body, "reduce")]
    return start + body, result


def compute_body(op: ComputeOp) -> Body:
    """The operands are called x or, if they are constants, w, and the results y."""
    writes = op.writes
    read = list(dict.fromkeys(load.tensor for load in find([arg for write in writes for arg in write.args], "load")))
    names = {value: f"{'x' if constant_of(value) is None else 'w'}{n}" for n, value in enumerate(read)}
    shapes = [tensor_type(result).shape for result in op.results]
    values = flattened([write.args[0] for write in writes], names)
    places = flattened([index.flatten(scalar.subscripts(w), shape) for w, shape in zip(writes, shapes)], names)
    parameters = [loop.Parameter(names[value], tensor_type(value)) for value in read]
    variables = {names[value]: tensor_type(value) for value in read if constant_of(value) is None}
    loads = find([*values, *places], "load")
    for n, (result, place) in enumerate(zip(map(tensor_type, op.results), places)):
        whole = op.destination(n) is None and index.points(op.axes) == result.size
        read_elsewhere = {load.tensor for load in loads if scalar.address(load) is not place}
        reuses = [x for x, own in variables.items() if whole and own.dtype is result.dtype and x not in read_elsewhere]
        parameters.append(loop.Parameter(f"y{n}", result, written=True, reuses=tuple(reuses)))
    stores = [scalar.write(f"y{n}", [place], value) for n, (place, value) in enumerate(zip(places, values))]
    nest = [] if 0 in index.extents(op.axes) else plain_nest(op.axes, stores)
    return Body(parameters, [*read, *op.results], nest, op.macs)


def plain_nest(axes: Sequence[Expr], writes: Sequence[Expr]) -> list[loop.Statement]:
    """Parallel loops around the loops of each reduction, and then a store for each result."""
    values = [write.args[0] for write in writes]
    statements: list[loop.Statement] = []
    known: dict[Expr, Expr] = {}
    for n, total in enumerate(find(values, "reduce")):
        loops, known[total] = _accumulate(total, f"acc{n or ''}")
        statements += loops
    if len(values) > 1:  # every load comes before the first store, so that a result may replace an operand
        for value in walk(values):
            if value in values and value not in known:
                assignment, known[value] = loop.variable(f"r{values.index(value)}", rewrite([value], given=known)[0])
                statements += assignment
    results = rewrite(values, given=known)
    statements += [loop.store(w.buffer, scalar.subscripts(w), value) for w, value in zip(writes, results)]
    return loop.nest(axes, statements, "parallel")


def routine_body(op: StatementsOp) -> Body:
    used = loop.buffers_in(op.statements())
    pairs = [(p, v) for p, v in zip(op.parameters(), [*op.operands, *op.results]) if p.name in used]
    return Body([parameter for parameter, _ in pairs], [value for _, value in pairs], loop.copied(op.statements()))


def fused_body(op: FusedOp) -> Body:
    return routine_body(op)._replace(macs=op.macs)


def shape_body(op: ShapeOp) -> Body:
    own = tensor_type(op.result)
    stores = [loop.store("y0", [n], scalar.cast(item, own.dtype)) for n, item in enumerate(op.expressions())]
    return Body([loop.Parameter("y0", own, written=True)], [op.result], stores)


def copy_body(own: TensorType) -> Body:
    i = index.var("i0", own.size)
    nest = loop.nest([i], [loop.store("y0", [i], scalar.load("x0", [i], own.dtype))], "parallel")
    return Body([loop.Parameter("x0", own), loop.Parameter("y0", own, written=True)], [], nest if own.size != 0 else [])
