"""The direct algorithm: a nest's own body is the micro-kernel, with its weights in panels where they are constant."""

from __future__ import annotations

from collections.abc import Sequence

from onnx_strata.dialects import index, loop, scalar
from onnx_strata.dialects.dtypes import STRING
from onnx_strata.dialects.expr import Expr, substitute
from onnx_strata.dialects.loop import ForOp, Statement
from onnx_strata.dialects.schedule import Schedule
from onnx_strata.passes.loop.building import partly_unrolled
from onnx_strata.passes.loop.tiling.nests import Nest, Replacement
from onnx_strata.passes.loop.tiling.panels import PANELS, Panels
from onnx_strata.passes.loop.tiling.tiler import Tile, in_registers, tiled


def packed_load(nest: Nest) -> Expr | None:
    """The one load of an outer product that moves with the column, if it reads a constant that packs to its size."""
    contraction = nest.contraction
    if not (contraction.is_outer_product and contraction.depth) or len(contraction.weights) != 1:
        return None
    (load,) = contraction.weights
    address = scalar.address(load)
    if load.buffer not in nest.constants or address.reads or index.symbols([address]) or PANELS in nest.bytes:
        return None
    is_fixed = all(isinstance(extent, int) for extent in index.extents(address.vars))
    fits = is_fixed and 0 < index.points(address.vars) <= 2 * nest.constants[load.buffer].size
    return load if fits and contraction.column in address.vars and load.dtype is not STRING else None


def build_direct(nest: Nest, schedule: Schedule) -> Replacement:
    contraction, lanes, load = nest.contraction, nest.settings.machine.lanes, packed_load(nest)
    if load is not None:
        address = scalar.address(load)
        outer = [axis for axis in contraction.axes[:-1] if axis in address.vars]
        depth = [axis for axis in contraction.depth if axis in address.vars]
        inside = scalar.within([address], [nest.constants[load.buffer].size])
        weights = nest.evaluate(
            scalar.load(load.buffer, [address], load.dtype, inside), outer, [contraction.column], depth
        )
        panels = Panels(weights, schedule.tile[1], lanes)

    def element(tile: Tile, row: Expr, column: Expr) -> list[Statement]:
        place = tile.place(row, column)
        if load is not None:
            batch, mask = substitute([index.step_number(outer), load.args[-1]], place)
            place[load] = panels.load(batch, tile.columns, index.step_number(depth), column, mask)
        return with_unrolled_depth(loop.copied(nest.body, place), schedule.unroll)

    def micro_kernel(tile: Tile) -> list[Statement]:
        return in_registers(tile.rows.size, tile.columns.size, lanes, lambda row, column: element(tile, row, column))

    return Replacement(
        tiled(contraction, schedule, lanes, micro_kernel), {} if load is None else {PANELS: panels.array}
    )


def with_unrolled_depth(statements: Sequence[Statement], steps: int) -> list[Statement]:
    """Unrolls that many steps of each nest of reductions, counted from the innermost loop outwards."""
    if steps == 1:
        return list(statements)
    result: list[Statement] = []
    for op in statements:
        branches = [with_unrolled_depth(branch, steps) for branch in op.branches()]
        if not isinstance(op, ForOp) or not isinstance(op.extent, int):
            result.append(op.with_branches(branches))
            continue
        inner = index.most_points(each.var for each in loop.ops_in(op.statements(), ForOp))
        per_turn, counter, (body,) = int(max(steps // max(inner, 1), 1)), op.var, branches
        result += partly_unrolled(
            counter.name, op.extent, per_turn, lambda k: loop.copied(body, {counter: k}), "reduce"
        )
    return result
