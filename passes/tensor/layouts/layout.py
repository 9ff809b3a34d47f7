"""The orders in which a tensor's elements can be stored."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from xdsl.ir import SSAValue

from onnx_strata.dialects import index, scalar
from onnx_strata.dialects.expr import Dim, Expr
from onnx_strata.dialects.tensor import ComputeOp
from onnx_strata.passes.tensor.axes import Nest


class Layout(NamedTuple):
    """A tensor's shape in memory, and where an element of the original is."""

    shape: Sequence[Dim]
    place: Callable[[Sequence[Expr]], Sequence[Expr]]


def with_last(shape: Sequence[Dim], dimension: int) -> Layout:
    """One dimension is moved to the end."""
    order = [d for d in range(len(shape)) if d != dimension] + [dimension]
    return Layout([shape[d] for d in order], lambda indices: [indices[d] for d in order])


def in_axis_order(axes: Sequence[Expr], indices: Sequence[Expr], shape: Sequence[Dim]) -> Layout | None:
    """One dimension per axis, if each index counts through its whole dimension with the axes as its digits."""
    digits: list[list[Expr]] = []
    for position, dim in zip(indices, shape):
        own = sorted(index.atoms(position), key=lambda atom: atom.name if atom.op == "var" else "")
        if any(atom not in axes or any(atom in each for each in digits) for atom in own):
            return None
        if index.step_number(own) is not position or index.points(own) != dim:
            return None
        digits.append(own)

    def place(original: Sequence[Expr]) -> list[Expr]:
        found = {
            axis: digit
            for own, position in zip(digits, original)
            for axis, digit in index.at_step(position, own).items()
        }
        return [found[axis] for axis in axes]

    return Layout(index.extents(axes), place)


def contiguous_dimension(indices: Sequence[Expr], axis: Expr) -> int | None:
    """The dimension along which the axis steps by one, if it appears in no other."""
    used = [d for d, position in enumerate(indices) if axis in position.vars]
    return used[0] if len(used) == 1 and index.usual_stride(indices[used[0]], axis) == 1 else None


def order_for_reader(axes: Sequence[Expr], indices: Sequence[Expr], result: SSAValue) -> list[Expr]:
    """An op's axes, with those last that its result's only reader sums over, if the very last is one of them."""
    reader = result.get_user_of_unique_use()
    if not isinstance(reader, ComputeOp) or not reader.reductions:
        return list(axes)
    theirs = Nest.of(reader)
    loads = [scalar.subscripts(load) for load in theirs.hot_loads() if load.tensor is result]
    unsummed = [own for load in loads for own, i in zip(indices, load) if not i.vars.isdisjoint(theirs.axes)]
    kept = {axis for own in unsummed for axis in own.vars}
    return list(axes) if axes[-1] in kept else sorted(axes, key=lambda axis: axis not in kept)
