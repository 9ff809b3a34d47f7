"""Covers a graph's ops with runs, at the least cost for some amount of memory."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

from onnx_strata.passes.tensor.streaming.runs import Run

Plan = tuple[Run, ...]
"""Runs in order. The ops between them are computed whole."""

_SMALLER = 0.96
"""Each plan that is offered needs at most this share of the memory of the one before."""


def _worthwhile(runs: Iterable[Run]) -> list[Run]:
    """Leaves out each run for whose ops there is another that is neither larger nor slower."""
    cheapest: dict[tuple[int, int], float] = {}
    kept = []
    for run in sorted(runs, key=lambda run: (run.memory, run.cost)):
        if run.cost < cheapest.get((run.first, run.end), math.inf):
            cheapest[run.first, run.end] = run.cost
            kept.append(run)
    return kept


class Planner:
    """`alone` is the memory in use while each op runs whole."""

    def __init__(self, alone: Sequence[float], runs: Iterable[Run]) -> None:
        self.alone = alone
        self.ending: list[list[Run]] = [[] for _ in alone]
        for run in _worthwhile(runs):
            self.ending[run.end - 1].append(run)

    def ladder(self) -> Iterator[tuple[Plan, float]]:
        """Ever smaller and slower plans with their memory, down to the smallest there is."""
        memory, least = max(self.alone, default=0), self._least_memory()
        while memory > least:
            plan = self.cheapest(max(memory * _SMALLER, least))
            needs = list(self.alone)
            for run in plan:
                needs[run.first : run.end] = [run.memory] * len(run.tracks)
            yield plan, (memory := max(needs))

    def _least_memory(self) -> float:
        least = [0.0]
        for alone, runs in zip(self.alone, self.ending):
            least.append(min([max(least[-1], alone), *(max(least[run.first], run.memory) for run in runs)]))
        return least[-1]

    def cheapest(self, memory: float) -> Plan:
        """The best plan for the first n ops is one for fewer, and then an op alone or a run."""
        best: list[tuple[float, Plan]] = [(0.0, ())]
        for alone, runs in zip(self.alone, self.ending):
            choice = best[-1] if alone <= memory else (math.inf, ())
            for run in runs:
                cost, plan = best[run.first]
                if run.memory <= memory and cost + run.cost < choice[0]:
                    choice = cost + run.cost, (*plan, run)
            best.append(choice)
        return best[-1][1]
