"""Makes an op's operands contiguous along its vectors: constants are packed, and others transposed at run time."""

from __future__ import annotations

from onnx_strata.dialects import index, scalar
from onnx_strata.dialects.core import ConstantOp, constant_of
from onnx_strata.dialects.expr import Expr, find, rewrite
from onnx_strata.dialects.interpreter import Interpreter
from onnx_strata.dialects.tensor import ComputeOp
from onnx_strata.dialects.types import TensorType, tensor_type
from onnx_strata.passes.base import insert_before, insert_for
from onnx_strata.passes.tensor.axes import Nest, position_of
from onnx_strata.passes.tensor.caches import is_cache
from onnx_strata.passes.tensor.layouts.layout import contiguous_dimension, with_last

_WORTH_A_COPY = 4
"""An operand that is read this often is worth transposing at run time."""


def prepare_operands(op: ComputeOp, nest: Nest, axis: Expr) -> None:
    """Puts the new operands before `op`, and has the nest read them. Vectors will run along `axis`."""
    hot, changes = nest.hot_loads(), {}
    for load in find(nest.writes, "load"):
        stride = index.usual_stride(position_of(load), axis)
        streamed = bool(nest.reduced) and load in hot
        if nest.can_pack(load) and stride != 0 and (streamed or stride != 1):
            changes[load] = _packed(op, nest, load, axis)
        elif streamed and stride not in (0, 1) and can_transpose(nest, load, axis):
            changes[load] = _transposed(op, load, axis)
    nest.writes = rewrite(nest.writes, given=changes)


def can_transpose(nest: Nest, load: Expr, axis: Expr) -> bool:
    """Whether a copy would make the load contiguous along the axis, and is read often enough to pay."""
    contiguous = contiguous_dimension(scalar.subscripts(load), axis) is not None
    reads = nest.steps / max(tensor_type(load.tensor).capacity, 1)
    return contiguous and bool(nest.reduced) and reads >= _WORTH_A_COPY and not is_cache(load.tensor)


def _transposed(op: ComputeOp, load: Expr, axis: Expr) -> Expr:
    """The load from a copy in which the axis's dimension is the last."""
    own, indices = tensor_type(load.tensor), scalar.subscripts(load)
    layout = with_last(own.shape, contiguous_dimension(indices, axis) or 0)
    axes = [index.var(f"i{d}", dim) for d, dim in enumerate(own.shape)]
    write = scalar.write(None, layout.place(axes), scalar.load(load.tensor, axes, own.dtype))
    copy = ComputeOp.of(layout.place(axes), [write], [TensorType.of(own.dtype, layout.shape)])
    insert_for(op, copy, op.nodes[:1])
    return scalar.moved(load, copy.results[0], layout.place(indices))


def _packed(op: ComputeOp, nest: Nest, load: Expr, axis: Expr) -> Expr:
    """The load from a new constant in the order of the axes, with `axis` last."""
    order, indices = [*(each for each in nest.axes_of(load) if each is not axis), axis], scalar.subscripts(load)
    source = scalar.load(load.tensor, indices, load.dtype, scalar.within(indices, tensor_type(load.tensor).shape))
    packed_type = TensorType.of(load.dtype, index.extents(order))
    packing, interpreter = ComputeOp.of(order, [scalar.write(None, order, source)], [packed_type]), Interpreter()
    interpreter.arrays[load.tensor] = constant_of(load.tensor)
    insert_before(op, packed := ConstantOp(interpreter.run(packing)[0]))
    packing.drop_all_references()
    return scalar.moved(load, packed.result, order)
