"""Joins a contiguous axis that is too short for vectors with the one outside it, as for the groups of a group norm."""

from __future__ import annotations

from onnx_strata.dialects import index, scalar
from onnx_strata.dialects.core import constant_of
from onnx_strata.dialects.expr import Expr, find, rewrite, substitute
from onnx_strata.dialects.settings import Settings
from onnx_strata.dialects.tensor import ComputeOp
from onnx_strata.dialects.types import TensorType
from onnx_strata.passes.base import insert_for
from onnx_strata.passes.tensor.axes import Nest, position_of
from onnx_strata.passes.tensor.layouts.operands import WORTH_EXPANDING, prepare_operands


def join_short_axis(op: ComputeOp, nest: Nest, settings: Settings) -> None:
    """If the short axis is one of several that are summed over, the others are summed first, in an op before `op`."""
    if (pair := _pair(nest, settings.machine.lanes)) is None:
        return
    outer, short = pair
    joined = index.var(f"{outer.name}j", index.points(pair))
    place = index.at_step(joined, pair)
    if short in nest.axes:
        if not nest.reduced:
            nest.writes = substitute(nest.writes, place)
            nest.axes = [joined if axis is outer else axis for axis in nest.axes if axis is not short]
        return
    total, *others = find(nest.writes, "reduce")
    rest = [axis for axis in total.args[1:] if axis is not short]
    if others or settings.strict_float or total.reducer != "add" or index.most_points(rest) < WORTH_EXPANDING:
        return
    kept = [axis for axis in nest.axes if axis is not outer and axis in total.vars]
    axes, part = [*kept, joined], scalar.reduction("add", rest, substitute(total.args[:1], place)[0])
    first = Nest(axes, [scalar.write(None, axes, part)])
    first.order_reductions(None)
    prepare_operands(op, first, joined, copies=True)
    insert_for(
        op, parts := ComputeOp.of(axes, first.writes, [TensorType.of(part.dtype, index.extents(axes))]), op.nodes
    )
    term = scalar.load(parts.results[0], [*kept, index.step_number(pair)], part.dtype)
    nest.writes = rewrite(nest.writes, given={total: scalar.reduction("add", [short], term)})


def _pair(nest: Nest, lanes: int) -> tuple[Expr, Expr] | None:
    """Two axes that every large operand is contiguous along, if a small one is not."""
    loads = nest.hot_loads()
    large = [position_of(load) for load in loads if nest.reuse(load) < WORTH_EXPANDING]
    if not large or any(constant_of(load.tensor) is not None for load in loads if nest.reduced):
        return None
    for short in [*nest.axes, *nest.reduced]:
        extent = index.extent(short)
        if isinstance(extent, int) and extent < 4 * lanes and extent % lanes and _strides(large, short) == {1}:
            outer = next((axis for axis in nest.axes if _strides(large, axis) == {extent}), None)
            if outer is not None and (short in nest.reduced or _is_told_apart(loads, outer, short)):
                return None if index.symbols([outer]) or nest.guarded() else (outer, short)
    return None


def _strides(positions: list[Expr], axis: Expr) -> set[object]:
    return {index.stride(position, axis) for position in positions}


def _is_told_apart(loads: list[Expr], outer: Expr, short: Expr) -> bool:
    """Whether some load moves with the outer axis alone. Without one, `merge-loops` joins them."""
    return any(outer in load.vars and short not in load.vars for load in loads)
