"""The orders in which a tensor's elements can be stored."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from onnx_strata.dialects import index
from onnx_strata.dialects.expr import Dim, Expr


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
