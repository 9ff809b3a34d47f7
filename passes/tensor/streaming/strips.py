"""Replaces a run of ops with a loop that computes a strip of rows of each in every step."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from xdsl.ir import Block, Operation, SSAValue

from onnx_strata.dialects import index, scalar
from onnx_strata.dialects.core import ConstantOp, GraphOp, ReturnOp, name_of, nodes_of, symbols_within
from onnx_strata.dialects.dtypes import INDEX
from onnx_strata.dialects.expr import Dim, Expr, find, rewrite, substitute, to_dim
from onnx_strata.dialects.tensor import ComputeOp, ExtentOp, LoopOp
from onnx_strata.dialects.types import TensorType, tensor_type
from onnx_strata.passes.base import erase, insert_before
from onnx_strata.passes.tensor.streaming.plans import Plan
from onnx_strata.passes.tensor.streaming.runs import Run, ops_of, values_of
from onnx_strata.passes.tensor.streaming.tracks import Track

Place = Callable[[Sequence[Expr]], Sequence[Expr]]


def apply_plan(graph: GraphOp, plan: Plan) -> None:
    """The plan may have been made for a copy of the graph."""
    ops, values, prefixes = ops_of(graph), values_of(graph), _unused_prefixes(graph)
    for run in reversed(plan):
        recycled = values[run.recycling.position] if run.recycling else None
        _Loop(run, ops[run.first : run.end], recycled, next(prefixes)).replace_ops()


def _unused_prefixes(graph: GraphOp) -> Iterator[str]:
    taken = {symbol.name.partition("_")[0] for symbol in symbols_within(graph)}
    return (f"run{n}" for n in count() if f"run{n}" not in taken)


def _replaced(items: Sequence[Any], position: int, item: Any) -> list[Any]:
    return [*items[:position], item, *items[position + 1 :]]


def _shifted(dim: int, rows: Dim) -> Place:
    return lambda indices: _replaced(indices, dim, indices[dim] + rows)


def _load(value: SSAValue, indices: Sequence[Expr]) -> Expr:
    return scalar.load(value, indices, tensor_type(value).dtype)


def _filled(
    own: TensorType,
    extents: Sequence[Dim],
    element: Callable[[Sequence[Expr]], Expr],
    place: Place = list,
    into: SSAValue | None = None,
) -> ComputeOp:
    """For all indices within `extents`: result[place(indices)] = element(indices)"""
    axes = [index.var(f"c{n}", extent) for n, extent in enumerate(extents)]
    return ComputeOp.of(axes, [scalar.write(into, place(axes), element(axes))], [own])


def _undefined(own: TensorType) -> ComputeOp:
    """A tensor of which nothing is written."""
    return _filled(own, [0, *own.shape[1:]], lambda _: scalar.zero(own.dtype))


class _Strip(NamedTuple):
    """The rows that an op computes in this step."""

    first: Expr
    height: Expr


class _Loop:
    """The loop for one run, while it is built. `before` has the ops that go ahead of it.

    For each value that it carries, `initial` has what that starts as and `final` what a step leaves. `moved` says where
    in its body the elements of each of the original tensors are.
    """

    def __init__(self, run: Run, ops: Sequence[Operation], recycled: SSAValue | None, prefix: str) -> None:
        self.run, self.recycled, self.prefix = run, recycled, prefix
        self.ops = [op for op in ops if isinstance(op, ComputeOp)]
        self.steps = max(track.steps for track in run.tracks)
        self.step = index.symbol(f"{prefix}_step", 0, self.steps - 1)
        self.body, self.before = Block(), list[Operation]()
        self.initial: list[SSAValue] = []
        self.final: dict[int, SSAValue] = {}
        self.slots: dict[Track, int] = {}
        """For the last track to write each tensor, the value that the loop carries for it."""
        self.moved: dict[SSAValue, tuple[SSAValue, Place]] = {}
        self.strips: dict[tuple[bytes, Dim], _Strip] = {}

    def replace_ops(self) -> None:
        pairs = list(zip(self.run.tracks, self.ops))
        if self.recycled is not None:
            self._share_memory(self.recycled, *pairs[-1])
        for track, op in pairs:
            (self._accumulate if track.stage.dim is None else self._compute)(track, op)
        self.body.add_op(ReturnOp([self.final[slot] for slot in range(len(self.initial))]))
        done = index.symbol(f"{self.prefix}_done", 0, self.steps)
        whole = LoopOp.of(self.steps, self.step, done, self.initial, self.body)
        insert_before(self.ops[-1], *self.before, whole)
        names = [""] * len(self.initial)
        for track, op in pairs:
            if track.whole and track.successor is None:
                value: SSAValue = whole.results[self.slots[track]]
                if (ending := self._ending(track, op, value)) is not None:
                    insert_before(self.ops[-1], ending.tag(op.nodes, op.names))
                    value = ending.results[0]
                else:
                    names[self.slots[track]] = name_of(op.results[0])
                op.results[0].replace_all_uses_with(value)
        whole.tag(nodes_of(self.ops), names)
        for op in reversed(self.ops):
            erase(op)

    def _outside(self, op: Operation) -> SSAValue:
        self.before.append(op)
        return op.results[0]

    def _inside(self, op: ComputeOp, origin: ComputeOp) -> SSAValue:
        self.body.add_op(op.tag(origin.nodes))
        op.location = origin.location
        return op.results[0]

    def _carry(self, track: Track, start: SSAValue) -> SSAValue:
        """Has the loop carry one more value from step to step. Gives the argument of its body for that."""
        self.slots[track.last_writer] = len(self.initial)
        self.initial.append(start)
        return self.body.insert_arg(start.type, len(self.body.args))

    def _define(self, name: str, value: Expr, lo: int, hi: int) -> Expr:
        """A symbol that has the value in each step."""
        if lo == hi:
            return index.lift(lo)
        symbol = index.symbol(f"{self.prefix}_{name}{len(self.strips)}", lo, hi)
        self.body.add_op(ExtentOp.of(symbol, value))
        return symbol

    def _strip(self, track: Track) -> _Strip:
        """Reads the schedule from a table. It is made for the largest shapes, and cut off at the actual one."""
        done, rows = track.done[self.steps :: -1], index.extent(track.stage.axis)
        if (key := (done.tobytes(), rows)) not in self.strips:
            heights, fixed = np.diff(done), isinstance(rows, int)
            if heights.min() == track.most:
                first, end = self.step * track.most, (self.step + 1) * track.most
            else:
                table = self._outside(ConstantOp(done.astype(np.min_scalar_type(done[-1]))))
                first, end = (scalar.cast(_load(table, [self.step + n]), INDEX) for n in (0, 1))
            if not fixed:
                first, end = scalar.minimum(first, rows), scalar.minimum(end, rows)
            start = self._define("first", first, 0, int(done[-2]))
            self.strips[key] = _Strip(start, self._define("rows", end - start, int(heights.min()) * fixed, track.most))
        return self.strips[key]

    def _relocated(self, expr: Expr) -> Expr | None:
        if expr.op != "load" or expr.tensor not in self.moved:
            return None
        value, place = self.moved[expr.tensor]
        return scalar.moved(expr, value, place(scalar.subscripts(expr)))

    def _compute(self, track: Track, op: ComputeOp) -> None:
        """Computes this step's rows: into the whole result, or into a window after the rows that are kept."""
        strip, dim, own = self._strip(track), track.stage.dim or 0, tensor_type(op.results[0])
        recycles = self.recycled is not None and op is self.ops[-1]
        windowed = recycles or not track.whole
        stored = TensorType.of(own.dtype, _replaced(own.shape, dim, track.window)) if windowed else own
        kept = TensorType.of(own.dtype, _replaced(own.shape, dim, track.kept))

        into = op.destination(0)
        if into in self.moved:
            into = self.moved[into][0]
        elif not windowed:
            into = self._carry(track, into or self._outside(_undefined(own)))
        elif track.kept:
            halo = self._carry(track, self._outside(_undefined(kept)))
            into = self._inside(_filled(stored, kept.shape, lambda at: _load(halo, at)), op)

        row = index.var("row", strip.height)
        (write,) = rewrite(substitute(op.writes, {track.stage.axis: strip.first + row}), self._relocated)
        place = _shifted(dim, track.kept - strip.first if windowed else 0)
        axes = [row if axis is track.stage.axis else axis for axis in op.axes]
        write = scalar.moved(write, into, place(scalar.subscripts(write)))
        result = self._inside(ComputeOp.of(axes, [write], [stored]).counting(op.macs), op)
        self.moved[op.results[0]] = result, place

        if recycles:
            self._store_strip(track, op, result)
        elif track.whole:
            self.final[self.slots[track.last_writer]] = result
        elif track.kept and track.successor is None:
            last_rows = _filled(kept, kept.shape, lambda at: _load(result, _shifted(dim, strip.height)(at)))
            self.final[self.slots[track]] = self._inside(last_rows, op)

    def _store_strip(self, track: Track, op: ComputeOp, window: SSAValue) -> None:
        """Copies this step's rows of the last op to their place in the flat tensor of `_share_memory`."""
        strip, dim, shape = self._strip(track), track.stage.dim or 0, tensor_type(op.results[0]).shape
        memory, extents = self.body.args[self.slots[track]], _replaced(shape, dim, to_dim(strip.height))

        def place(indices: Sequence[Expr]) -> list[Expr]:
            return [index.flatten(_shifted(dim, strip.first)(indices), shape)]

        copy = _filled(tensor_type(memory), extents, partial(_load, window), place, memory)
        self.final[self.slots[track]] = self._inside(copy, op)

    def _accumulate(self, track: Track, op: ComputeOp) -> None:
        """Combines this step's rows with a running total. What follows the reduction is left for `_ending`."""
        strip, (total,) = self._strip(track), find(op.writes, "reduce")
        own = TensorType.of(total.dtype, index.extents(op.axes))
        start = _filled(own, own.shape, lambda _: scalar.identity(total.reducer, total.dtype))
        running = self._carry(track, self._outside(start.tag(op.nodes)))
        row = index.var("row", strip.height)
        (term,) = rewrite(substitute(total.args[:1], {track.stage.axis: strip.first + row}), self._relocated)
        part = scalar.reduction(total.reducer, [row if a is track.stage.axis else a for a in total.args[1:]], term)
        write = scalar.write(None, op.axes, scalar.apply(total.reducer, _load(running, op.axes), part))
        self.final[self.slots[track]] = self._inside(ComputeOp.of(op.axes, [write], [own]).counting(op.macs), op)

    def _share_memory(self, operand: SSAValue, track: Track, op: ComputeOp) -> None:
        """Moves the operand to the end of a flat tensor, which the result will fill from the start.

        `plan-buffers` can lay the operand, that tensor and the result over each other, as it does for any copy.
        """
        assert self.run.recycling is not None
        own, lead = tensor_type(operand), self.run.recycling.lead
        flat = TensorType.of(own.dtype, [max(lead + own.capacity, tensor_type(op.results[0]).capacity)])

        def place(indices: Sequence[Expr]) -> list[Expr]:
            return [index.flatten(indices, own.shape) + lead]

        start = _filled(flat, own.shape, lambda at: _load(operand, at), place).tag(self.ops[0].nodes)
        self.moved[operand] = self._carry(track, self._outside(start)), place

    def _ending(self, track: Track, op: ComputeOp, carried: SSAValue) -> ComputeOp | None:
        """The op that makes an op's result from what the loop leaves, unless that is the result."""
        own = tensor_type(op.results[0])
        if track.stage.dim is None:
            given = {find(op.writes, "reduce")[0]: _load(carried, op.axes)}
            return ComputeOp.of(op.axes, rewrite(op.writes, given=given), [own])
        if self.recycled is not None and op is self.ops[-1]:
            return _filled(own, own.shape, lambda at: _load(carried, [index.flatten(at, own.shape)]))
        return None
