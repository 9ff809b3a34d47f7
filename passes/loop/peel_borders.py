"""The `peel-borders` pass."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from onnx_strata.dialects import index, loop, scalar
from onnx_strata.dialects.expr import Dim, Expr, find, to_dim
from onnx_strata.dialects.loop import ForOp, IfOp, KernelOp, Statement
from onnx_strata.dialects.settings import Settings
from onnx_strata.passes.loop.building import counted
from onnx_strata.passes.loop.rewriting import KernelPass, counters_of, lowest, rewrite_loops


@dataclass(frozen=True)
class PeelBorders(KernelPass):
    """Splits a loop over tiles into its borders and an interior, in which no tile tests for padding.

    Where the borders are not known until run time, each tile tests once whether it is in the interior.
    """

    name = "peel-borders"

    def rewrite(self, kernel: KernelOp, settings: Settings) -> None:
        if not settings.compact:
            rewrite_loops(kernel.statements(), _peel)
        kernel.set_statements(_without_settled_ifs(kernel.statements()))


def _without_settled_ifs(statements: Sequence[Statement]) -> list[Statement]:
    """if true { a } else { b }  ->  a,  unless the branches are needed as the scopes of locals"""
    kept: list[Statement] = []
    for op in statements:
        branches = [_without_settled_ifs(branch) for branch in op.branches()]
        has_locals = any(isinstance(inner, loop.LocalOp) for branch in branches for inner in branch)
        if isinstance(op, IfOp) and op.condition.op == "const" and not has_locals:
            then, otherwise, *_ = *branches, []
            kept += then if op.condition else otherwise
        else:
            kept.append(op.with_branches(branches))
    return kept


class _Test(NamedTuple):
    """A test for padding. It passes for a whole tile where `margin + stride * counter >= 0`."""

    condition: Expr
    margin: Expr
    stride: int


def _tests(op: ForOp) -> Iterator[_Test]:
    """The inequalities in a loop that depend both on its counter and on the place within a tile."""
    body = op.statements()
    inner, tiled = counters_of(body), counters_of(body, "jam", "vector")
    for condition in find(loop.expressions_in(body), "nonneg"):
        stride = index.stride(condition.args[0], op.var)
        if isinstance(stride, int) and stride != 0 and not tiled.isdisjoint(condition.vars):
            margin = lowest(condition.args[0] - stride * op.var, inner)
            if margin is not None and not margin.reads:
                yield _Test(condition, margin, stride)


def _interior(tests: Sequence[_Test], extent: Dim) -> tuple[Expr, Expr]:
    """The steps [first, end) in which all the tests pass."""
    first, end = index.ZERO, index.lift(extent)
    for _, margin, stride in tests:
        if stride > 0:
            first = scalar.maximum(first, -(margin // stride))
        else:
            end = scalar.minimum(end, margin // -stride + 1)
    first = scalar.minimum(first, extent)
    return first, scalar.maximum(end, first)


def _peel(op: ForOp) -> list[Statement] | None:
    """for i { body }  ->  for i in the first border { body }; for i inside { body without tests }; the last border"""
    if op.kind != "parallel" or op.extent == 1 or not (tests := list(_tests(op))):
        return None
    first, end = _interior(tests, op.extent)
    if first is end and index.largest(op.extent) > 2:
        return None
    body = op.statements()
    untested = loop.rewritten(body, given={test.condition: index.TRUE for test in tests})
    if first.op != "const" or end.op != "const":
        inside = scalar.all_of(test.margin + test.stride * op.var >= 0 for test in tests)
        return [ForOp.of(op.var, [IfOp.of(inside, untested, loop.copied(body))], "parallel")]

    def part(start: Dim, stop: Dim, statements: Sequence[Statement]) -> list[Statement]:
        count = to_dim(index.lift(stop) - start)
        return counted(op.var.name, count, lambda n: loop.copied(statements, {op.var: n + start}), "parallel")

    return part(0, first, body) + part(first, end, untested) + part(end, op.extent, body)
