"""The runs of ops that can be computed by rows, and an estimate of the memory and the time that each takes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from xdsl.ir import Operation, SSAValue

from onnx_strata.dialects import index
from onnx_strata.dialects.core import ConstantOp, GraphOp, Node, constant_of, nodes_of, operands_within, returned
from onnx_strata.dialects.settings import Settings
from onnx_strata.dialects.storage import byte_size
from onnx_strata.dialects.tensor import ComputeOp
from onnx_strata.dialects.types import TensorType, tensor_type
from onnx_strata.passes.tensor.axes import Nest
from onnx_strata.passes.tensor.streaming.rows import Stage, stages_of
from onnx_strata.passes.tensor.streaming.tracks import MOST_STEPS, Track, earlier_track, last_track, released

_LONGEST_RUN = 32
_SLOWEST_RATES = (1 / 32, 1 / 16, 1 / 9, 1 / 8, 1 / 4, 1 / 3, 1 / 2)
"""Rows a step. After strides, a run's last op has fewer rows than there are steps."""

# Costs, in about one instruction each.
_CALL = 60
_COPIED_BYTE = 0.5
_WEIGHT_READ_AGAIN = 0.5
_SLOWER_STEP = 0.03
"""A kernel whose bounds are not literals is a little slower, and is not shared with equal layers."""


class Recycling(NamedTuple):
    """A run's result overwrites the rows of an operand that are done with. It starts `lead` elements before that."""

    position: int
    """Of the operand, among the values of `Layers`."""
    lead: int


class Run(NamedTuple):
    """The ops from `first` on as one loop, with a track for each, and the bytes and the time that this takes."""

    first: int
    tracks: tuple[Track, ...]
    memory: float
    cost: float
    recycling: Recycling | None = None

    @property
    def end(self) -> int:
        return self.first + len(self.tracks)


def ops_of(graph: GraphOp) -> list[Operation]:
    return [op for op in list(graph.block.ops)[:-1] if not isinstance(op, ConstantOp)]


def values_of(graph: GraphOp) -> list[SSAValue]:
    return [*graph.block.args, *(result for op in ops_of(graph) for result in op.results)]


def _leading_dimension(own: TensorType) -> int | None:
    """The dimension whose rows follow each other in memory."""
    return next((dim for dim, size in enumerate(own.shape) if size != 1), None) if own.is_static else None


class Layers:
    """A graph's ops in order, and what is in the arena at each. `scratch` is what kernels were seen to need besides."""

    def __init__(self, graph: GraphOp, settings: Settings, scratch: Mapping[tuple[Node, ...], int]) -> None:
        self.ops, self.settings = ops_of(graph), settings
        self.positions = {value: position for position, value in enumerate(values_of(graph))}
        self.stages = [stages_of(op, not settings.strict_float) for op in self.ops]
        self.scratch = [scratch.get(tuple(nodes_of([op])), 0) for op in self.ops]
        self.users: dict[SSAValue, list[int]] = {value: [] for value in self.positions}
        for position, op in enumerate([*self.ops, *list(graph.block.ops)[-1:]]):
            for value in dict.fromkeys(operands_within(op)):
                self.users.get(value, []).append(position)
        ports = [*graph.block.args, *returned(graph.block)]
        states = graph.state_arguments
        outside = set(states if settings.io_in_arena else ports)
        self.bytes = {value: 0 if value in outside else self._size(value) for value in self.positions}
        born: dict[SSAValue, int] = {result: n + 1 for n, op in enumerate(self.ops) for result in op.results}
        changes = [0] * (len(self.ops) + 2)
        for value, users in self.users.items():
            if users:
                changes[born.get(value, 0)] += self.bytes[value]
                changes[users[-1] + 1] -= self.bytes[value]
        self.waiting = list(accumulate(changes))
        """The bytes that are live as each op starts."""
        self._work = [self._work_of(op) for op in self.ops]

    def _size(self, value: SSAValue) -> int:
        return byte_size(tensor_type(value), self.settings)

    @staticmethod
    def _work_of(op: Operation) -> tuple[float, int]:
        """The steps of its innermost loop, and the elements of its constants."""
        if not isinstance(op, ComputeOp):
            return 0, 0
        weights = [array.size for array in map(constant_of, op.operands) if array is not None]
        return Nest.of(op).steps, sum(weights)

    def _dies_by(self, value: SSAValue, position: int) -> bool:
        return value in self.users and max(self.users[value], default=0) <= position

    def alone(self, position: int, overlapping: bool) -> float:
        """The memory in use while an op runs whole. With `overlapping`, its result may move into a dying operand."""
        op = self.ops[position]
        written = sum(self.bytes[result] for result in op.results)
        saved = [0.0]
        if isinstance(op, ComputeOp):
            for value in (value for value in op.operands if self._dies_by(value, position)):
                elementwise = not op.reductions and value.type == op.result_types[0]
                if elementwise or op.destination(0) is value:
                    saved.append(self.bytes[value])
                elif overlapping:
                    saved += [self._overlap(stage, value) for stage in self.stages[position][:1]]
        return self.waiting[position] + written - min(max(saved), written) + self.scratch[position]

    def _overlap(self, stage: Stage, value: SSAValue) -> float:
        """The bytes that a result can share with an operand, if both are gone through from first row to last."""
        dim = _leading_dimension(tensor_type(value))
        if dim is None or stage.dim is None or stage.dim != _leading_dimension(tensor_type(stage.result)):
            return 0
        start, size, written = stage.reach(value, dim).start, self.bytes[value], self.bytes[stage.result]
        ahead = np.arange(stage.rows + 1) / stage.rows * written - start / max(start[-1], 1) * size
        return min(written - ahead.max(), size)

    def runs(self) -> Iterator[Run]:
        """For each op as the last, along a few of its axes and at several rates, the runs of every length."""
        for position, stages in enumerate(self.stages):
            parallel = [stage for stage in stages if stage.dim is not None]
            longest = [stage for stage in parallel if stage.rows >= 2 * parallel[0].rows]
            reducing = [stage for stage in stages if stage.dim is None]
            for stage in [*parallel[:1], *longest[:2], *reducing[:2]]:
                for rate in _rates(stage.rows):
                    if (track := last_track(stage, rate)) is not None:
                        yield from self.runs_ending(position, track)

    def runs_ending(self, end: int, last: Track) -> Iterator[Run]:
        """Takes in one earlier op after another, which leaves the schedule of the later ones as it is."""
        tracks = {end: last}
        passing = dict.fromkeys(range(end - _LONGEST_RUN, end + 1), 0.0)  # the bytes that last only within a step
        passing[end] = self.scratch[end]
        lasting, cost = self._lasting(last), self._cost(end, last)
        per_step = float(_CALL)
        for first in range(end - 1, max(end - _LONGEST_RUN, -1), -1):
            if not self.stages[first]:
                return
            positions = self.users[self.ops[first].results[0]]
            users = [tracks[position] for position in positions if position <= end]
            track = earlier_track(self.stages[first], users, len(users) < len(positions), last)
            if track is None:
                return
            tracks[first] = track
            passing[first] += self.scratch[first]
            if not track.whole:
                for position in range(first, positions[-1] + (track.successor is None)):
                    passing[position] += track.window * self._row_bytes(track.stage)
            if track.successor is None:
                lasting += self._lasting(track)
                per_step += 2 * (_CALL + _COPIED_BYTE * track.kept * self._row_bytes(track.stage)) * bool(track.kept)
            per_step += _CALL
            cost += self._cost(first, track)
            ordered = tuple(reversed(tracks.values()))
            if self._is_closed(ordered):
                total = cost + per_step * max(each.steps for each in ordered)
                run = Run(first, ordered, self.waiting[first] + lasting + max(passing.values()), total)
                yield run
                yield from self._recycled(run, passing[end] + last.most * self._row_bytes(last.stage), passing)

    @staticmethod
    def _is_closed(tracks: Sequence[Track]) -> bool:
        """Whether every window is written by ops of the run alone."""
        continued = {track.successor for track in tracks}
        return all(track.whole or track in continued or track.stage.op.destination(0) is None for track in tracks)

    def _row_bytes(self, stage: Stage) -> float:
        return self._size(stage.result) / stage.rows

    def _lasting(self, track: Track) -> float:
        """The bytes that a track holds from step to step."""
        stage = track.stage
        if stage.dim is None:
            totals = TensorType.of(stage.op.reductions[0].dtype, index.extents(stage.op.axes))
            return 2 * byte_size(totals, self.settings)
        return self.bytes[stage.result] if track.whole else track.kept * self._row_bytes(stage)

    def _cost(self, position: int, track: Track) -> float:
        """What an op takes in strips beyond what it takes whole."""
        work, weights = self._work[position]
        if track.stage.dim is None:
            return work + _CALL * track.steps
        return _SLOWER_STEP * work + _WEIGHT_READ_AGAIN * weights * track.busy_steps

    def _recycled(self, run: Run, storing: float, passing: Mapping[int, float]) -> Iterator[Run]:
        """The run with its result written over its first op's largest operand. `storing` is in use as that is done."""
        first, last = run.tracks[0].stage, run.tracks[-1]
        operands = [value for value in first.loads if self._dies_by(value, run.end - 1) and self.bytes[value]]
        if not operands or not self.bytes[last.stage.result] or last.stage.op.destination(0) is not None:
            return
        value = max(operands, key=self.bytes.__getitem__)
        own, result = tensor_type(value), tensor_type(last.stage.result)
        readers = [track for track in run.tracks if value in track.stage.op.operands]
        if (dim := _leading_dimension(own)) is None or own.dtype is not result.dtype or last.stage.dim is None:
            return
        if last.stage.dim != _leading_dimension(result) or any(r.stage.op.destination(0) is value for r in readers):
            return
        free = released(value, dim, readers) * index.size(own.shape[dim + 1 :])
        lead = max(int((last.done * (result.capacity // last.stage.rows) - free).max()), 0)
        shared = byte_size(TensorType.of(own.dtype, [max(lead + own.capacity, result.capacity)]), self.settings)
        apart = self.bytes[value] + self.bytes[last.stage.result]
        memory = run.memory - apart + shared + max(storing - max(passing.values()), 0)
        if memory < run.memory:
            cost = run.cost + _COPIED_BYTE * (4 * apart + self.bytes[last.stage.result])
            yield Run(run.first, run.tracks, memory, cost, Recycling(self.positions[value], lead))


def _rates(rows: int) -> list[float]:
    """The rows a step that are worth trying for a run's last op."""
    faster = {factor << shift for factor in (1, 3) for shift in range(math.ceil(math.log2(rows)))}
    return [rate for rate in (*_SLOWEST_RATES, *sorted(faster)) if 2 <= rows / rate <= MOST_STEPS]
