"""Proposes schedules to try: those one field away from a kernel's best, the most promising first."""

from __future__ import annotations

import random
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from onnx_strata.passes.loop.scheduling.algorithms import schedule_for
from onnx_strata.passes.loop.scheduling.choices import Choices
from onnx_strata.passes.loop.tiling.nests import Nest

Schedules = list[dict[str, Any]]
"""The fields for each nest of a kernel."""

_FOLLOWS = {"algorithm", "instruction", "activations", "outputs", "along"}
"""Fields after whose change the later ones are chosen anew. After any other they stay, as far as they are legal."""
_HOPE = 0.96
"""The share of the time that a field's first alternative is expected to take."""
_DOUBT = {"tile": 0.004}
"""How much more each further alternative is; 0.01 unless it says."""


class Move(NamedTuple):
    """One nest's field gets a value."""

    nest: int
    algorithm: str
    field: str
    value: Any


class Candidate(NamedTuple):
    move: Move
    schedules: Schedules


Experience = defaultdict[tuple[str, str, Any], list[float]]
"""For an algorithm, a field and a value: the shares of the time that it took in any kernel."""


@dataclass(eq=False)
class Kernel:
    """Equal kernels, of which the first is measured for all. `ticks` is what they take together."""

    copies: list[list[Nest]]
    best: Schedules
    experience: Experience
    ticks: float = 0
    tried: set[str] = field(default_factory=set)
    shares: dict[Move, float] = field(default_factory=dict)
    """How each move did when it was last tried."""
    _known: dict[tuple[int, str], Choices] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.best = [self._choices(n, fields).made for n, fields in enumerate(self.best)]

    @property
    def symbol(self) -> str:
        return self.copies[0][0].kernel.symbol

    def propose(self) -> Candidate | None:
        """One that has not been tried, if there is any."""
        self.tried.add(str(self.best))
        for _, move in sorted(self._moves(), key=lambda pair: pair[0]):
            schedules = self._after(move)
            if str(schedules) not in self.tried:
                self.tried.add(str(schedules))
                return Candidate(move, schedules)
        return None

    def record(self, candidate: Candidate, share: float) -> None:
        self.shares[candidate.move] = share
        self.experience[candidate.move[1:]].append(share)

    def _moves(self) -> Iterator[tuple[float, Move]]:
        """Each with the share of the time that is expected of it. Chance lets a later search go other ways."""
        for n, fields in enumerate(self.best):
            choices = self._choices(n, fields)
            for name, options in choices.options.items():
                others = [value for value in options if value != choices.made[name] and value != "plain"]
                for rank, value in enumerate(others):
                    move, hope = Move(n, fields["algorithm"], name, value), _HOPE + rank * _DOUBT.get(name, 0.01)
                    elsewhere = [min(share, 1.15) for share in self.experience.get(move[1:], ())]
                    expected = self.shares.get(move, statistics.fmean([hope, hope, *elsewhere[-4:]]))
                    yield expected + random.gauss(0, 0.005), move

    def _after(self, move: Move) -> Schedules:
        fields = self.best[move.nest]
        earlier = list(fields)[: list(fields).index(move.field)]
        kept = {name: fields[name] for name in earlier} if move.field in _FOLLOWS else dict(fields)
        if move.field in ("tile", "order"):
            kept.pop("block", None)
        made = self._choices(move.nest, kept | {move.field: move.value}).made
        return [made if n == move.nest else each for n, each in enumerate(self.best)]

    def _choices(self, nest: int, fields: dict[str, Any]) -> Choices:
        if (key := (nest, str(fields))) not in self._known:
            self._known[key] = Choices(fields, lenient=True)
            schedule_for(self.copies[0][nest], self._known[key])
        return self._known[key]


def deal(kernels: Sequence[Kernel], count: int, most: int) -> dict[Kernel, list[Candidate]]:
    """`count` candidates, up to `most` for a kernel. A kernel's part of all tries follows its part of the time."""
    dealt: dict[Kernel, list[Candidate]] = defaultdict(list)
    waiting = [kernel for kernel in kernels if kernel.ticks]
    while waiting and sum(map(len, dealt.values())) < count:
        kernel = max(waiting, key=lambda kernel: kernel.ticks / (len(kernel.tried) + 1))
        if (candidate := kernel.propose()) is not None:
            dealt[kernel].append(candidate)
        if candidate is None or len(dealt[kernel]) == most:
            waiting.remove(kernel)
    return dict(dealt)
