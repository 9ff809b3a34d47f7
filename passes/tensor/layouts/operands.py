"""Makes an op's operands contiguous along its vectors: constants are packed, and others transposed at run time."""

from __future__ import annotations

from onnx_strata.dialects import index, scalar
from onnx_strata.dialects.core import ConstantOp, constant_of
from onnx_strata.dialects.expr import Expr, find, rewrite, substitute
from onnx_strata.dialects.interpreter import Interpreter
from onnx_strata.dialects.targets import Target
from onnx_strata.dialects.tensor import ComputeOp
from onnx_strata.dialects.types import TensorType, tensor_type
from onnx_strata.passes.base import insert_before, insert_for
from onnx_strata.passes.register_tiles import product_tile
from onnx_strata.passes.tensor.axes import Nest, position_of
from onnx_strata.passes.tensor.caches import is_cache
from onnx_strata.passes.tensor.layouts.layout import contiguous_dimension, with_last

_WORTH_A_COPY = 4
"""An operand that is read this often is worth transposing at run time."""


def prepare_operands(op: ComputeOp, nest: Nest, axis: Expr, target: Target) -> None:
    """Puts the new operands before `op`, and has the nest read them. Vectors will run along `axis`."""
    hot, changes = nest.hot_loads(), {}
    for load in find(nest.writes, "load"):
        stride = index.usual_stride(position_of(load), axis)
        streamed = bool(nest.reduced) and load in hot
        if nest.can_pack(load) and stride != 0 and (streamed or stride != 1):
            width = _panel_width(nest, load, axis, target) if streamed and axis in nest.axes else None
            changes[load] = _packed(op, nest, load, axis, width)
        elif streamed and stride not in (0, 1) and can_transpose(nest, load, axis):
            changes[load] = _transposed(op, load, axis)
    nest.writes = rewrite(nest.writes, given=changes)


def can_transpose(nest: Nest, load: Expr, axis: Expr) -> bool:
    """Whether a copy would make the load contiguous along the axis, and is read often enough to pay."""
    contiguous = contiguous_dimension(scalar.subscripts(load), axis) is not None
    reads = nest.steps / max(tensor_type(load.attr).capacity, 1)
    return contiguous and bool(nest.reduced) and reads >= _WORTH_A_COPY and not is_cache(load.attr)


def _transposed(op: ComputeOp, load: Expr, axis: Expr) -> Expr:
    """The load from a copy in which the axis's dimension is the last."""
    own, indices = tensor_type(load.attr), scalar.subscripts(load)
    layout = with_last(own.shape, contiguous_dimension(indices, axis) or 0)
    axes = [index.var(f"i{d}", dim) for d, dim in enumerate(own.shape)]
    write = scalar.write(None, layout.place(axes), scalar.load(load.attr, axes, own.dtype))
    copy = ComputeOp.of(layout.place(axes), [write], [TensorType.of(own.dtype, layout.shape)])
    insert_for(op, copy, op.nodes[:1])
    return scalar.moved(load, copy.results[0], layout.place(indices))


def _packed(op: ComputeOp, nest: Nest, load: Expr, axis: Expr, width: int | None) -> Expr:
    """The load from a new constant in the order of the axes, with `axis` last.

    With a `width`, w[j, k] is stored as w[j // width, k, j % width], so that a tile reads one panel from end to end.
    """
    order, indices = [*(each for each in nest.axes_of(load) if each is not axis), axis], scalar.subscripts(load)
    source = scalar.load(load.attr, indices, load.dtype, scalar.within(indices, tensor_type(load.attr).shape))
    place = list(order)
    if width:
        count = int(index.extent(axis))
        panel, lane = index.var("panel", index.ceildiv(count, width)), index.var("lane", width)
        column, cut = panel * width + lane, sum(each in nest.axes for each in order) - 1
        (source,) = substitute([source], {axis: column})
        source = scalar.select(column < count, source, scalar.zero(load.dtype))
        order = [*order[:cut], panel, *order[cut:-1], lane]
        place = [*place[:cut], axis // width, *place[cut:-1], axis % width]
    packed_type = TensorType.of(load.dtype, index.extents(order))
    packing, interpreter = ComputeOp.of(order, [scalar.write(None, order, source)], [packed_type]), Interpreter()
    interpreter.arrays[load.attr] = constant_of(load.attr)
    insert_before(op, packed := ConstantOp(interpreter.run(packing)[0]))
    packing.drop_all_references()
    return scalar.moved(load, packed.result, place)


def _panel_width(nest: Nest, weights: Expr, axis: Expr, target: Target) -> int | None:
    """The width of the tile that `tile` will choose, if the product's other operand is the same for every column."""
    others = [position_of(load) for load in nest.hot_loads() if load is not weights]
    if not others or any(axis in position.vars for position in others):
        return None
    guarded, runs = nest.guarded(), list[list[Expr]]()
    for row in reversed([each for each in nest.axes if each not in weights.vars or each in guarded]):
        inner = index.stride(others[0], runs[-1][-1]) if runs and row not in guarded else None
        if inner is None or index.stride(others[0], row) != inner * index.extent(runs[-1][-1]):
            runs.append([])
        runs[-1].append(row)  # `merge-loops` makes one loop of a run
    return product_tile(target, [index.points(run) for run in runs], index.most_points([axis])).width
