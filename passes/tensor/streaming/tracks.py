"""When each op of a run computes which rows, so that every row is computed once and kept as briefly as can be.

A schedule is worked out backwards: from the run's last op to its first, and from the last step to the first.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from onnx_strata.passes.tensor.streaming.rows import Stage

MOST_STEPS = 512
"""The schedule is a table in the generated code, with a line for each step."""

_STEPS_LEFT = np.arange(MOST_STEPS + 1)
_ROUNDING = 1e-6


@dataclass(eq=False)
class Track:
    """A stage in a run. `done[n]` of its rows are computed when n steps are left; it averages `rate` rows a step.

    A result that is needed after the run is `whole`. Of any other there is only a window: the last `kept` rows of
    earlier steps, and then this step's. `successor` is the track that goes on writing into the same tensor.
    """

    stage: Stage
    rate: float
    done: Any
    whole: bool
    kept: int = 0
    successor: Track | None = None

    def __post_init__(self) -> None:
        counts = self.done[:-1] - self.done[1:]
        self.most = int(counts.max())
        self.busy_steps = int(np.count_nonzero(counts))
        self.steps = int(np.count_nonzero(self.done))

    @property
    def window(self) -> int:
        return self.kept + self.most

    @property
    def last_writer(self) -> Track:
        return self.successor.last_writer if self.successor else self


def last_track(stage: Stage, rate: float) -> Track | None:
    return _track(stage, rate, [], whole=True)


def earlier_track(stages: Sequence[Stage], users: Sequence[Track], escapes: bool, last: Track) -> Track | None:
    """The track of an op, given its stages and the tracks that use its result. None if it cannot join their run."""
    value = stages[0].result
    if any(user.stage.op.destination(0) is value for user in users):
        (user, *others), fitting = users, [stage for stage in stages if stage.dim == users[0].stage.dim]
        if others or escapes or value in user.stage.loads or not fitting:
            return None
        return Track(fitting[0], user.rate, user.done, user.whole, user.kept, user)
    if any(value not in user.stage.loads for user in users):
        return None
    for stage in stages:
        if stage.dim is not None and all(user.stage.follows(value, stage.dim) for user in users):
            rates = [user.rate * user.stage.reach(value, stage.dim).stride for user in users]
            return _track(stage, max(rates, default=0) or last.rate * stage.rows / last.stage.rows, users, escapes)
    return None


def _track(stage: Stage, rate: float, users: Sequence[Track], whole: bool) -> Track | None:
    """Computes each row as late as its users allow, but never faster than `rate`, so that no step has a burst."""
    needed = np.zeros(MOST_STEPS + 1, int)
    needed[0] = stage.rows * whole
    for user in users:
        assert stage.dim is not None
        needed = np.maximum(needed, user.stage.reach(stage.result, stage.dim).end[user.done])
    paced = np.maximum.accumulate(needed + rate * _STEPS_LEFT) - rate * _STEPS_LEFT
    done = np.maximum((paced + _ROUNDING).astype(int), needed)
    if done[-1] > 0 or done[0] == 0:
        return None
    if whole or stage.dim is None:
        return Track(stage, rate, done, whole)
    return Track(stage, rate, done, whole, max(int((done - released(stage.result, stage.dim, users)).max()), 0))


def released(value: SSAValue, dim: int, readers: Sequence[Track]) -> Any:
    """By the steps that are left, how many rows at the start of a tensor these tracks will not read again."""
    starts = [reader.stage.reach(value, dim).start for reader in readers]
    return np.min([np.where(r.done < r.done[0], start[r.done], start[-1]) for r, start in zip(readers, starts)], 0)
