"""The `fit-cache` pass."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp

from onnx_strata.dialects.core import constant_of, graph_of
from onnx_strata.dialects.dtypes import F32
from onnx_strata.dialects.settings import Settings
from onnx_strata.dialects.targets import Target
from onnx_strata.dialects.tensor import ComputeOp
from onnx_strata.dialects.types import tensor_type
from onnx_strata.passes.base import Pass
from onnx_strata.passes.contraction import contraction_of
from onnx_strata.passes.tensor.axes import Nest
from onnx_strata.passes.tensor.streaming.plans import Planner
from onnx_strata.passes.tensor.streaming.rows import Stage
from onnx_strata.passes.tensor.streaming.runs import Layers, Run, ops_of
from onnx_strata.passes.tensor.streaming.strips import apply_plan
from onnx_strata.passes.tensor.streaming.tracks import Track, last_track

# Costs, in cycles.
_FAR_BYTE = 0.05
"""What it adds to write, or to read, a byte of a tensor that is larger than the cache."""
_NEAR_BYTE = 0.04
"""Of the weights and the kept rows, which each step goes through again."""
_CALL = 100
_SLOWER = 0.03
"""The share of its time that a kernel loses when its bounds are not literals."""


@dataclass(frozen=True)
class FitCache(Pass):
    """Computes runs of float ops with windows in strips of rows, where that keeps large tensors in the cache.

    The loops are those of `fit-ram-limit`. Their steps run in order, so `--threads` turns it off, which changes no
    result. So do `--ram-limit` and `--optimize=size`. A product with a window of stride 1 does so much with each
    byte that it has nothing to gain, and stays whole.
    """

    name = "fit-cache"
    levels = ("tensor",)

    def run(self, module: ModuleOp) -> None:
        settings, graph = Settings.of(module), graph_of(module)
        target = settings.machine
        if not target.caches or settings.threads > 1 or settings.ram_limit is not None or settings.compact:
            return
        sizes = [tensor_type(result) for op in ops_of(graph) for result in op.results]
        if any(own.is_static and own.dtype is F32 and 4 * own.capacity > target.last_cache for own in sizes):
            layers = Layers(graph, settings, {})
            layers.stages = [[stage for stage in stages if _may_stream(stage)][:1] for stages in layers.stages]
            apply_plan(graph, Planner([0] * len(layers.ops), _runs(layers, target)).cheapest(0))


def _has_windows(op: ComputeOp) -> bool:
    return (contraction := contraction_of(op)) is not None and bool(contraction.slides)


def _is_bound_by_arithmetic(op: ComputeOp) -> bool:
    """Whether it is a product whose activations are windows of stride 1."""
    if (contraction := contraction_of(op)) is None:
        return False
    dense = [{window.axis, window.tap} for window in contraction.windows if window.is_dense]
    return any(axes <= load.vars for axes in dense for load in contraction.activations)


def _may_stream(stage: Stage) -> bool:
    """Sums stay in one piece, so that they round as they do without strips."""
    own = tensor_type(stage.result)
    return stage.dim is not None and own.is_static and own.dtype is F32 and not _is_bound_by_arithmetic(stage.op)


def _rates(rows: int) -> list[int]:
    """The rows a step that are tried for a run's last op: from four strips, with ever smaller ones, to single rows."""
    counts = (round(4 * 2 ** (n / 2)) for n in range(2 * rows.bit_length()))
    return sorted({-(-rows // count) for count in counts})


def _bytes(stage: Stage) -> int:
    return 4 * tensor_type(stage.result).capacity


def _weights(stage: Stage) -> int:
    return sum(array.nbytes for array in map(constant_of, stage.op.operands) if array is not None)


def _runs(layers: Layers, target: Target) -> Iterator[Run]:
    """Those whose strips and weights fit half the cache. Their cost is below zero where they save time."""
    windowed = {stage: _has_windows(stage.op) for stages in layers.stages for stage in stages}
    for end, stages in enumerate(layers.stages):
        for stage in stages:
            if all(4 * tensor_type(value).capacity <= target.last_cache // 2 for value in stage.loads):
                continue
            for rate in _rates(stage.rows):
                last = last_track(stage, rate)
                for run in layers.runs_ending(end, last) if last else ():
                    if _footprint(run) > target.last_cache // 2:
                        break
                    if not run.recycling and any(windowed[track.stage] for track in run.tracks):
                        read = {value for track in run.tracks for value in track.stage.loads}
                        cost = sum(_cost(track, track.stage.result in read, target) for track in run.tracks)
                        yield run._replace(memory=0, cost=cost)


def _footprint(run: Run) -> float:
    """The bytes that a step goes through: all weights, and two strips, since the others' memory is reused."""
    strips = sorted(track.window * _bytes(track.stage) / track.stage.rows for track in run.tracks)
    return sum(strips[-2:]) + sum(_weights(track.stage) for track in run.tracks)


def _cost(track: Track, is_read: bool, target: Target) -> float:
    """The cycles that strips add to an op, less those that they save. With `is_read`, the run reads its result."""
    stage, size = track.stage, _bytes(track.stage)
    work = Nest.of(stage.op).steps / (2 * target.lanes)
    moved = 2 * track.kept * size / stage.rows + _weights(stage)
    trips = is_read + (not track.whole) if size > target.last_cache else 0
    return _SLOWER * work + (_CALL + _NEAR_BYTE * moved) * track.steps - _FAR_BYTE * size * trips
