"""The `fit-ram-limit` pass."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp

from onnx_strata.dialects.core import Node, graph_of
from onnx_strata.dialects.diagnostics import CompileError
from onnx_strata.dialects.settings import Settings
from onnx_strata.dialects.text import StrataContext
from onnx_strata.passes.base import Pass
from onnx_strata.passes.loop.liveness import Liveness, arena_size
from onnx_strata.passes.loop.plan_buffers import peak_of
from onnx_strata.passes.tensor.streaming.plans import Plan, Planner
from onnx_strata.passes.tensor.streaming.runs import Layers
from onnx_strata.passes.tensor.streaming.strips import apply_plan

_BELOW_THE_LIMIT = (1, 0.98, 0.94, 0.86, 0.7, 0.5)
_ABOVE_THE_LEAST = (1.3, 1.1, 1.03, 1)
_MOST_NODES_NAMED = 8


@dataclass(frozen=True)
class FitRamLimit(Pass):
    """Computes runs of ops a strip of rows at a time, until the arena is within `--ram-limit`.

    A run becomes a loop. Between its steps it keeps the rows that windows still need, so nothing is computed twice.
    Plans are chosen by an estimate, and measured by running the rest of the default pipeline on a copy.
    """

    name = "fit-ram-limit"
    levels = ("tensor",)

    def run(self, module: ModuleOp) -> None:
        settings = Settings.of(module)
        if (limit := settings.ram_limit) is None or arena_size(whole := _lowered(module, ())) <= limit:
            return
        layers = Layers(graph_of(module), settings, _scratch(whole))
        runs, positions = list(layers.runs()), range(len(layers.ops))
        # Whether `plan-buffers` overlaps an op's operand and result shows only in a trial, so plan for both.
        planners = [
            Planner([layers.alone(n, overlapping=True) for n in positions], runs),
            Planner([layers.alone(n, overlapping=False) for n in positions], [r for r in runs if not r.recycling]),
        ]
        near = _by_cost(planner.cheapest(limit * share) for planner in planners for share in _BELOW_THE_LIMIT)
        # These do not depend on the limit, so the smallest of them is found again when it is given as the limit.
        smallest = _by_cost(p.cheapest(p.least_memory() * factor) for p in planners for factor in _ABOVE_THE_LEAST)
        best = peak_of(whole)
        for plan in dict.fromkeys([*near, *smallest]):
            peak = peak_of(_lowered(module, plan))
            if peak.arena_bytes <= limit:
                apply_plan(graph_of(module), plan)
                return
            if plan in smallest and peak.arena_bytes < best.arena_bytes:
                best = peak
        raise _refusal(limit, best.arena_bytes, best.nodes, settings)


def _by_cost(plans: Iterable[Plan | None]) -> list[Plan]:
    return sorted(dict.fromkeys(plan for plan in plans if plan), key=lambda plan: sum(run.cost for run in plan))


def _lowered(module: ModuleOp, plan: Plan) -> ModuleOp:
    from onnx_strata.passes.pipeline import default_pipeline  # which lists this pass

    copy, passes = module.clone(), default_pipeline(Settings.of(module).machine)
    apply_plan(graph_of(copy), plan)
    for each in passes[passes.index(FitRamLimit()) + 1 :]:
        each.apply(StrataContext(), copy)
    return copy


def _scratch(lowered: ModuleOp) -> dict[tuple[Node, ...], int]:
    """By the nodes of each call, the bytes that only that call uses."""
    liveness, by_step = Liveness(lowered), Counter[int]()
    for life in liveness.lifetimes.values():
        by_step[life.first] += life.size * (life.first == life.last)
    return {liveness.steps[step].nodes: size for step, size in by_step.items() if size}


def _refusal(limit: int, least: int, nodes: Sequence[Node], settings: Settings) -> CompileError:
    lines = [f"at the peak: {node.label()}" for node in nodes[:_MOST_NODES_NAMED]]
    lines += [f"and {len(nodes) - len(lines)} more nodes"] * (len(nodes) > len(lines))
    return CompileError(
        f"the arena cannot be brought within {limit} bytes; the smallest that can be reached is {least} bytes",
        note="\n".join(lines) or "the inputs and the outputs make the peak" * settings.io_in_arena,
        help=f"pass --ram-limit={least} or more"
        + ", or leave out --io-in-arena, with which the inputs and outputs count too" * settings.io_in_arena,
    )
