"""The `peel-borders` pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from onnx_strata.dialects import index, loop, scalar
from onnx_strata.dialects.expr import Dim, Expr, find, rewrite, substitute, to_dim
from onnx_strata.dialects.loop import ForOp, KernelOp, Statement
from onnx_strata.dialects.settings import Settings
from onnx_strata.passes.loop.rewriting import KernelPass, counted, counters_of, rewrite_loops


@dataclass(frozen=True)
class PeelBorders(KernelPass):
    """Splits a loop over tiles into its borders and an interior, in which no tile tests for padding.

    Where the borders are not known until run time, each tile tests once whether it is in the interior.
    """

    name = "peel-borders"

    def rewrite(self, kernel: KernelOp, settings: Settings) -> None:
        if not settings.compact:
            rewrite_loops(kernel.statements(), _peel)
        loop.replace_body(kernel.body.block, _without_settled_ifs(kernel.statements()))


def _without_settled_ifs(statements: Sequence[Statement]) -> list[Statement]:
    kept: list[Statement] = []
    for op in statements:
        bodies = [_without_settled_ifs(op.statements(n)) for n in range(len(op.regions))]
        settled = isinstance(op, loop.IfOp) and op.condition.op == "const"
        if settled and not any(isinstance(inner, loop.LocalOp) for body in bodies for inner in body):
            kept += [*bodies, []][not op.expressions()[0]]
        else:
            kept.append(op.assemble(op.expressions(), op.fields.data, bodies))
    return kept


def lowest(value: Expr, counters: set[Expr]) -> Expr | None:
    """The least that `value` is over all steps of the counters."""
    ends = {}
    for counter in value.vars & counters:
        stride = index.stride(value, counter)
        if not isinstance(stride, int):
            return None
        ends[counter] = index.lift(0 if stride > 0 else counter.hi)
    return substitute([value], ends)[0]


def _peel(op: ForOp) -> list[Statement] | None:
    body = op.statements()
    if op.kind != "parallel" or op.extent == 1:
        return None
    inner, tiled = counters_of(body), counters_of(body, "jam", "vector")
    first, end, settled, margins = index.ZERO, index.lift(op.extent), {}, []
    for condition in find(loop.expressions_in(body), "nonneg"):
        stride = index.stride(condition.args[0], op.var)
        if not isinstance(stride, int) or stride == 0 or tiled.isdisjoint(condition.vars):
            continue
        rest = lowest(condition.args[0] - stride * op.var, inner)
        if rest is None or rest.reads:
            continue
        settled[condition] = index.TRUE
        margins.append(rest + stride * op.var >= 0)
        if stride > 0:
            first = scalar.apply("max", first, -(rest // stride))
        else:
            end = scalar.apply("min", end, rest // -stride + 1)
    first = scalar.apply("min", first, op.extent)
    end = scalar.apply("max", end, first)
    if not settled or (first is end and index.largest(op.extent) > 2):
        return None
    interior = [each.mapped(lambda exprs: rewrite(exprs, given=settled)) for each in body]
    if first.op != "const" or end.op != "const":
        inside = scalar.all_of(margins)
        return [ForOp.of(op.var, [loop.IfOp.of(inside, interior, loop.copied(body))], "parallel")]

    def part(start: Dim, stop: Dim, statements: Sequence[Statement]) -> list[Statement]:
        count = to_dim(index.lift(stop) - start)
        return counted(op.var.attr, count, lambda n: loop.copied(statements, {op.var: n + start}), "parallel")

    return part(0, first, body) + part(first, end, interior) + part(end, op.extent, body)
