"""The `assign-layouts` pass.

Each op in turn picks the axis that its vectors will run along. Its results are then stored in the order of its own
axes, which for a convolution is channels-last, and the constants that it reads are packed in that order.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from onnx_strata.dialects import index, scalar
from onnx_strata.dialects.core import ConstantOp, constant_of
from onnx_strata.dialects.expr import Dim, Expr, find, rewrite, substitute
from onnx_strata.dialects.interpreter import Interpreter
from onnx_strata.dialects.settings import Settings
from onnx_strata.dialects.targets import Target
from onnx_strata.dialects.tensor import ComputeOp
from onnx_strata.dialects.types import TensorType, tensor_type
from onnx_strata.passes.base import Pass, erase, erase_dead, insert_before
from onnx_strata.passes.register_tiles import product_tile
from onnx_strata.passes.tensor.axes import Nest, address, steps
from onnx_strata.passes.tensor.caches import is_cache

_WORTH_A_COPY = 4
"""An operand that is read this often is worth transposing at run time."""


@dataclass(frozen=True)
class AssignLayouts(Pass):
    """Leaves each op's last axis contiguous in what it writes and in what it reads most, with weights packed to match.

    The graph's inputs and outputs keep ONNX's layout.
    """

    name = "assign-layouts"
    levels = ("tensor",)

    def run(self, module: ModuleOp) -> None:
        ops = [op for op in module.walk() if isinstance(op, ComputeOp)]
        assignment = _Assignment(Settings.of(module).machine, _free_values(ops))
        for op in ops:
            assignment.rearrange(op)
        for op in reversed(ops):
            erase(op)
        erase_dead(module)


class _Layout(NamedTuple):
    """A tensor's shape in memory, and where an element of the original is."""

    shape: Sequence[Dim]
    place: Callable[[Sequence[Expr]], Sequence[Expr]]


def _written_into(user: Operation, value: SSAValue) -> list[SSAValue]:
    """The results of an op that start as the value."""
    return [r for n, r in enumerate(user.results) if isinstance(user, ComputeOp) and user.destination(n) is value]


def _free_values(ops: Sequence[ComputeOp]) -> set[SSAValue]:
    """The values whose layout nothing outside compute ops sees."""
    free: set[SSAValue] = set()
    for op in reversed(ops):
        for value in op.results:
            users = [use.operation for use in value.uses]
            if all(isinstance(user, ComputeOp) and free.issuperset(_written_into(user, value)) for user in users):
                free.add(value)
    return free


def _with_last(shape: Sequence[Dim], dimension: int) -> _Layout:
    order = [d for d in range(len(shape)) if d != dimension] + [dimension]
    return _Layout([shape[d] for d in order], lambda indices: [indices[d] for d in order])


def _digits(position: Expr, axes: Sequence[Expr]) -> Iterable[tuple[Expr, Expr]]:
    return zip(axes, index.unflatten(position, [index.extent(axis) for axis in axes]))


def _in_axis_order(axes: Sequence[Expr], indices: Sequence[Expr], shape: Sequence[Dim]) -> _Layout | None:
    """One dimension per axis, if each index counts through its whole dimension with the axes as its digits."""
    digits: list[list[Expr]] = []
    for position, dim in zip(indices, shape):
        own = sorted(index.atoms(position), key=lambda atom: atom.attr if atom.op == "var" else "")
        if any(atom not in axes or any(atom in each for each in digits) for atom in own):
            return None
        radices = [index.extent(axis) for axis in own]
        if index.flatten(own, radices) is not position or index.size(radices) != dim:
            return None
        digits.append(own)

    def place(original: Sequence[Expr]) -> list[Expr]:
        found = {axis: digit for own, position in zip(digits, original) for axis, digit in _digits(position, own)}
        return [found[axis] for axis in axes]

    return _Layout([index.extent(axis) for axis in axes], place)


def _contiguous_dimension(indices: Sequence[Expr], axis: Expr) -> int | None:
    """The dimension along which the axis steps by one, if it appears in no other."""
    used = [d for d, position in enumerate(indices) if axis in position.vars]
    return used[0] if len(used) == 1 and index.usual_stride(indices[used[0]], axis) == 1 else None


class _Assignment:
    def __init__(self, target: Target, free: set[SSAValue]) -> None:
        self.target, self.free = target, free
        self.lanes = target.lanes if target.lanes > 1 else 8
        self.moved: dict[SSAValue, tuple[SSAValue, _Layout]] = {}

    def rearrange(self, op: ComputeOp) -> None:
        """Puts an op with the chosen layouts before `op`."""
        originals = op.writes
        nest = Nest(op.axes, rewrite(originals, self._relocated))
        nest.split_divided_axes()
        candidates = [*nest.reduced, *nest.axes]
        fixed = [
            index.flatten(scalar.subscripts(write), tensor_type(result).shape)
            for write, result in zip(nest.writes, op.results)
            if result not in self.free or write.attr is not None
        ]
        best = max(reversed(candidates), key=lambda axis: self._fitness(nest, axis, fixed), default=None)
        nest.order_reductions(best)
        if best is not None and steps(candidates) > 0:
            if best in nest.axes:
                siblings = {v for i in scalar.subscripts(nest.writes[0]) if best in i.vars for v in i.vars}
                nest.axes.sort(key=lambda axis: (axis is best, axis in siblings))
            self._prepare_operands(op, nest, best)
        layouts = [
            self._layout(nest, w, result, old.attr) for w, result, old in zip(nest.writes, op.results, originals)
        ]
        writes, types = [], []
        for write, result, layout, old in zip(nest.writes, op.results, layouts, originals):
            placed = layout and old.attr not in self.moved
            indices = scalar.subscripts(write)
            writes.append(
                scalar.write(write.attr, layout.place(indices) if layout and placed else indices, write.args[0])
            )
            types.append(TensorType.of(write.dtype, layout.shape) if layout else result.type)
        insert_before(op, new := ComputeOp.of(nest.axes, writes, types).tag(op.nodes, op.names))
        new.location = op.location
        for old_result, result, layout in zip(op.results, new.results, layouts):
            if layout:
                self.moved[old_result] = result, layout
            else:
                old_result.replace_all_uses_with(result)

    def _relocated(self, expr: Expr) -> Expr | None:
        if expr.op not in ("load", "write") or expr.attr not in self.moved:
            return None
        value, layout = self.moved[expr.attr]
        indices = layout.place(scalar.subscripts(expr))
        if expr.op == "write":
            return scalar.write(value, indices, expr.args[0])
        return scalar.load(value, indices, expr.dtype, expr.args[-1])

    def _layout(self, nest: Nest, write: Expr, result: SSAValue, start: SSAValue | None) -> _Layout | None:
        """None keeps the result as it is. Every op that writes into a tensor follows the first."""
        if start is not None:
            return self.moved[start][1] if start in self.moved else None
        if result not in self.free or not nest.axes:
            return None
        indices, shape = scalar.subscripts(write), tensor_type(result).shape
        updated = any(_written_into(use.operation, result) for use in result.uses)
        if not updated and (layout := _in_axis_order(self._stored_order(nest, indices, result), indices, shape)):
            return layout
        dimension = _contiguous_dimension(indices, nest.axes[-1])
        return None if dimension is None else _with_last(shape, dimension)

    def _stored_order(self, nest: Nest, indices: Sequence[Expr], result: SSAValue) -> list[Expr]:
        """The op's axes, with those last that its only reader sums over, if the very last is one of them."""
        reader = result.get_user_of_unique_use()
        if not self.target.cache or not isinstance(reader, ComputeOp) or not reader.reductions:
            return nest.axes
        theirs = Nest(reader.axes, reader.writes)
        loads = [scalar.subscripts(load) for load in theirs.hot_loads() if load.attr is result]
        kept = {
            v for load in loads for own, i in zip(indices, load) if not i.vars.isdisjoint(theirs.axes) for v in own.vars
        }
        return nest.axes if nest.axes[-1] in kept else sorted(nest.axes, key=lambda axis: axis not in kept)

    def _fitness(self, nest: Nest, axis: Expr, fixed: Sequence[Expr]) -> float:
        """Roughly the share of the machine's peak that vectors along `axis` would reach."""
        count, depth = min(steps([axis]), 1 << 20), min(steps(nest.reduced), 1 << 20)
        if any(is_cache(load.attr) and axis not in load.vars for load in nest.hot_loads()):
            count = max(index.lift(index.extent(axis)).lo, 1)  # most calls add a single position
        score = count / (math.ceil(max(count, 1) / self.lanes) * self.lanes) * (0.5 if axis in nest.guarded() else 1)
        if axis in nest.reduced:
            score = max(score, 0.5) * depth / (depth + 3 * self.lanes)
        elif any(index.stride(position, axis) != 1 for position in fixed):
            score *= depth / (depth + 24)
        for load in nest.hot_loads():
            stride = index.usual_stride(address(load), axis)
            if stride != 0 and nest.can_pack(load):
                score *= 1.5 if nest.reduced and axis in nest.axes else 1
            elif stride not in (0, 1):
                score *= self._after_copy(nest, load) if self._can_transpose(nest, load, axis) else 0.05
        return score

    def _after_copy(self, nest: Nest, load: Expr) -> float:
        """The share of the speed that is left when an operand is transposed first, an element at a time."""
        return min(0.7, nest.reuse(load) / (nest.reuse(load) + self.lanes)) if self.target.cache else 0.7

    def _can_transpose(self, nest: Nest, load: Expr, axis: Expr) -> bool:
        contiguous = _contiguous_dimension(scalar.subscripts(load), axis) is not None
        reads = steps([*nest.axes, *nest.reduced]) / max(tensor_type(load.attr).capacity, 1)
        return contiguous and bool(nest.reduced) and reads >= _WORTH_A_COPY and not is_cache(load.attr)

    def _prepare_operands(self, op: ComputeOp, nest: Nest, axis: Expr) -> None:
        hot, changes = nest.hot_loads(), {}
        for load in find(nest.writes, "load"):
            stride = index.usual_stride(address(load), axis)
            streamed = bool(nest.reduced) and load in hot
            if nest.can_pack(load) and stride != 0 and (streamed or stride != 1):
                changes[load] = self._packed(op, nest, load, axis, streamed)
            elif streamed and stride not in (0, 1) and self._can_transpose(nest, load, axis):
                changes[load] = self._transposed(op, load, axis)
        nest.writes = rewrite(nest.writes, given=changes)

    def _transposed(self, op: ComputeOp, load: Expr, axis: Expr) -> Expr:
        own, indices = tensor_type(load.attr), scalar.subscripts(load)
        layout = _with_last(own.shape, _contiguous_dimension(indices, axis) or 0)
        axes = [index.var(f"i{d}", dim) for d, dim in enumerate(own.shape)]
        write = scalar.write(None, layout.place(axes), scalar.load(load.attr, axes, own.dtype))
        copy = ComputeOp.of(layout.place(axes), [write], [TensorType.of(own.dtype, layout.shape)])
        insert_before(op, copy.tag(op.nodes[:1]))
        return scalar.load(copy.results[0], layout.place(indices), own.dtype, load.args[-1])

    def _packed(self, op: ComputeOp, nest: Nest, load: Expr, axis: Expr, streamed: bool) -> Expr:
        """The load from a new constant in the order of the axes, in panels as wide as the register tile."""
        used = nest.axes_of(load)
        order, indices = [*(each for each in used if each is not axis), axis], scalar.subscripts(load)
        source = scalar.load(load.attr, indices, load.dtype, scalar.within(indices, tensor_type(load.attr).shape))
        place = list(order)
        if streamed and axis in nest.axes and (width := self._panel_width(nest, load, axis)):
            count = int(index.extent(axis))
            panel, lane = index.var("panel", index.ceildiv(count, width)), index.var("lane", width)
            column, cut = panel * width + lane, sum(each in nest.axes for each in order) - 1
            (source,) = substitute([source], {axis: column})
            source = scalar.select(column < count, source, scalar.zero(load.dtype))
            order = [*order[:cut], panel, *order[cut:-1], lane]
            place = [*place[:cut], axis // width, *place[cut:-1], axis % width]
        packed_type = TensorType.of(load.dtype, map(index.extent, order))
        packing, interpreter = ComputeOp.of(order, [scalar.write(None, order, source)], [packed_type]), Interpreter()
        interpreter.arrays[load.attr] = constant_of(load.attr)
        insert_before(op, packed := ConstantOp(interpreter.run(packing)[0]))
        packing.drop_all_references()
        return scalar.load(packed.result, place, load.dtype, load.args[-1])

    def _panel_width(self, nest: Nest, weights: Expr, axis: Expr) -> int | None:
        """The register tile's width, if the other operand of the product is the same for every column."""
        others = [address(load) for load in nest.hot_loads() if load is not weights]
        if not others or any(axis in position.vars for position in others):
            return None
        runs: list[list[Expr]] = []
        for each in reversed([each for each in nest.axes if each not in weights.vars or each in nest.guarded()]):
            inner = index.stride(others[0], runs[-1][-1]) if runs and each not in nest.guarded() else None
            if inner is None or index.stride(others[0], each) != inner * index.extent(runs[-1][-1]):
                runs.append([])
            runs[-1].append(each)  # `merge-loops` makes one loop of a run
        return product_tile(self.target, [index.size(map(index.extent, run)) for run in runs], steps([axis])).width
