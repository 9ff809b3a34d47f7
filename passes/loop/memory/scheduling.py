"""Orders tasks that depend on each other so that few bytes are in use at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

_WINDOW = 24
"""The search lets a task overtake those up to so many places before it."""
_EFFORT = 20_000
"""The partial orders that a search keeps over all its steps, if that leaves at least two for each."""
_WIDEST = 32


@dataclass(eq=False)
class Value:
    """Memory that is in use until its last user has run, or for good if it is `kept`."""

    name: str
    size: int
    kept: bool = False
    users: list[Task] = field(default_factory=list)


@dataclass(eq=False)
class Task:
    after: list[Task]
    """The tasks that must have run before it."""
    values: list[Value]
    starts: list[Value]
    """Those of its values that take no memory before it."""
    extra: int = 0
    """The bytes that it needs only while it runs."""


Saving = Callable[[Task, Sequence[Value]], int]
"""The bytes that the values which a task starts can share with these, which end there."""


def schedule(tasks: Sequence[Task], saving: Saving) -> tuple[list[Task], int]:
    """The best order found, and its peak. That is the given order unless another has a lower peak."""
    best = list(tasks)
    peak, floor = _peak(best, saving)
    if peak > floor and any(before not in task.after for before, task in pairwise(tasks)):
        deep = _depth_first(tasks)
        if (lower := _peak(deep, saving)[0]) < peak:
            best, peak = deep, lower
        for base in (deep, tasks) if deep != list(tasks) else (tasks,):
            if peak > floor and (found := _Search(base, saving).below(peak, floor)) is not None:
                best, peak = found
    return best, peak


def _size(values: Sequence[Value]) -> int:
    return sum(value.size for value in values)


def _live_on_entry(tasks: Sequence[Task]) -> int:
    return _size(list({v for task in tasks for v in task.values} - {v for task in tasks for v in task.starts}))


def _peak(order: Sequence[Task], saving: Saving) -> tuple[int, int]:
    """The peak of an order, and what the task at the peak would need in any order."""
    last = {value: task for task in order for value in task.values}
    live, steps = _live_on_entry(order), []
    for task in order:
        live += _size(task.starts)
        steps.append((live + task.extra, task, [v for v in task.values if last[v] is task and not v.kept]))
        live -= _size(steps[-1][2])
    peak = floor = 0
    for total, task, ending in sorted(steps, key=lambda step: -step[0]):
        if total <= peak:
            break
        if (need := total - saving(task, ending)) > peak:
            peak, floor = need, _size(task.values) + task.extra - saving(task, [v for v in task.values if not v.kept])
    return peak, floor


def _depth_first(tasks: Sequence[Task]) -> list[Task]:
    """Each task right after what it needs. Of its branches, that goes first which needs most beyond what it leaves."""
    height: dict[Task, int] = {}
    branches: dict[Task, list[Task]] = {}
    for task in tasks:
        branches[task] = sorted(task.after, key=lambda each: _size(each.starts) - height[each])
        held, height[task] = 0, _size(task.values) + task.extra
        for branch in branches[task]:
            height[task], held = max(height[task], held + height[branch]), held + _size(branch.starts)
    needed = {each for task in tasks for each in task.after}
    roots = sorted((task for task in tasks if task not in needed), key=lambda task: _size(task.starts) - height[task])
    order: dict[Task, None] = {}
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        task, ready = stack.pop()
        if ready:
            order[task] = None
        elif task not in order:
            stack += [(task, True), *((branch, False) for branch in reversed(branches[task]))]
    return list(order)


class _Partial(NamedTuple):
    """An order of some of the tasks: all before place `front`, and after it those with a bit in `ahead`."""

    peak: int
    live: int
    front: int
    ahead: int
    trail: Any
    """The last task and the trail before it, or None."""


class _Search:
    """Extends the most promising partial orders a task at a time, staying near a base order."""

    def __init__(self, base: Sequence[Task], saving: Saving) -> None:
        self.base, self.saving = base, saving
        place = {task: n for n, task in enumerate(base)}
        self.before = [_near([place[each] for each in task.after], n) for n, task in enumerate(base)]
        self.users: dict[Value, tuple[int, int]] = {}
        """The place of a value's last user, and `_near` of all its users."""
        for value in {value for task in base for value in task.values if not value.kept}:
            places = [place[user] for user in value.users]
            self.users[value] = max(places), _near(places, max(places))

    def below(self, bound: int, floor: int) -> tuple[list[Task], int] | None:
        """An order with a peak under `bound`. Peaks up to `floor` count as equal."""
        width = min(max(_EFFORT // len(self.base), 2), _WIDEST) // 2
        beam = [_Partial(floor, _live_on_entry(self.base), 0, 0, None)]
        for _ in self.base:
            longer: dict[tuple[int, int], _Partial] = {}
            for partial in beam:
                for each in self._extensions(partial, bound):
                    known = longer.get((each.front, each.ahead))
                    longer[each.front, each.ahead] = each if known is None or each.peak < known.peak else known
            lowest = sorted(longer.values(), key=lambda each: (each.peak, each.live, -each.front))
            beam = lowest[:width] + sorted(lowest[width:], key=lambda each: (each.live, -each.front))[:width]
            if not beam:
                return None
        order, trail = [], beam[0].trail
        while trail is not None:
            order.append(trail[0])
            trail = trail[1]
        return order[::-1], beam[0].peak

    def _extensions(self, partial: _Partial, bound: int) -> list[_Partial]:
        """The order with one more task, for each task in the window that is ready and stays under `bound`."""
        peak, live, front, ahead, trail = partial
        found = []
        for distance in range(min(_WINDOW, len(self.base) - front)):
            needed = self.before[front + distance] >> (_WINDOW - distance)
            if (ahead >> distance) & 1 or needed & ~ahead:
                continue
            task, done = self.base[front + distance], ahead | 1 << distance
            ending = [value for value in task.values if self._ends(value, front, done)]
            grown = live + _size(task.starts)
            need = grown + task.extra
            if need > peak:  # a saving is costly to work out, and matters only then
                need -= self.saving(task, ending)
            if need < bound:
                finished = (~done & (done + 1)).bit_length() - 1  # the ones at its low end
                left = grown - _size(ending)
                found.append(_Partial(max(peak, need), left, front + finished, done >> finished, (task, trail)))
        return found

    def _ends(self, value: Value, front: int, done: int) -> bool:
        """Whether all its users are before `front` or have their bits in `done`."""
        if value.kept:
            return False
        last, users = self.users[value]
        return last - front < _WINDOW and not (users >> (_WINDOW - (last - front))) & ~done


def _near(places: Sequence[int], place: int) -> int:
    """A bit for each of the places in the window that ends at `place`, whose own bit is number `_WINDOW`."""
    return sum(1 << (each - place + _WINDOW) for each in set(places) if each > place - _WINDOW)
