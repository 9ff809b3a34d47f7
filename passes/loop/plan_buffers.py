"""The `plan-buffers` pass."""

from __future__ import annotations

import heapq
from bisect import insort
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp

from onnx_strata.dialects import loop
from onnx_strata.dialects.core import Node, PyAttr
from onnx_strata.dialects.settings import Settings
from onnx_strata.passes.base import Pass, erase
from onnx_strata.passes.loop.liveness import Liveness, arena_alignment, arena_size


@dataclass(frozen=True)
class PlanBuffers(Pass):
    """Gives each buffer its offset in the arena, and marks the kernels' parameters that never alias as `restrict`.

    With `in_place`, a result takes over the memory of an operand that dies there, where the kernel allows it.
    """

    name = "plan-buffers"
    levels = ("loop",)

    in_place: bool = True

    def run(self, module: ModuleOp) -> None:
        liveness = Liveness(module)
        slots = find_slots(module, liveness, self.in_place)
        distinct = list(dict.fromkeys(slots.values()))
        offsets = _best_offsets(distinct, arena_alignment(Settings.of(module)))
        program = loop.program_of(module)
        if ports := [life.op for life in liveness.lifetimes.values() if life.op.parent is None]:
            loop.replace_body(program.body.block, [*ports, *program.statements()])
        for op in list(loop.descend(program.statements())):
            if isinstance(op, loop.BufferOp) and op.buffer in slots:
                op.properties["fields"] = PyAttr((op.buffer, op.type, offsets[slots[op.buffer]]))
            elif isinstance(op, loop.BufferOp):
                erase(op)
        _mark_restrict(module, liveness, slots)


def is_planned(module: ModuleOp) -> bool:
    if any(isinstance(op, loop.BufferOp) and op.offset is None for op in module.walk()):
        return False
    return not Settings.of(module).io_in_arena or all(life.op.parent for life in Liveness(module).lifetimes.values())


class Peak(NamedTuple):
    arena_bytes: int
    live_bytes: int
    """The most bytes that buffers cover at one step."""
    nodes: tuple[Node, ...]
    """The ONNX nodes of the steps that cover that many."""


def peak_of(module: ModuleOp) -> Peak:
    """Where a module that has been through `plan-buffers` needs the most memory."""
    liveness = Liveness(module)
    covered = _covered_bytes(liveness)
    most = max(covered, default=0)
    nodes = [node for step, size in zip(liveness.steps, covered) if size == most for node in step.nodes]
    return Peak(arena_size(module), most, tuple(dict.fromkeys(nodes)))


def _covered_bytes(liveness: Liveness) -> list[int]:
    """At each step, the bytes of the arena that belong to a live buffer, or to several."""
    waiting = sorted(liveness.lifetimes.values(), key=lambda life: -life.first)
    alive: list[tuple[int, int, int]] = []
    covered = []
    for step in range(len(liveness.steps)):
        alive = [span for span in alive if span[2] >= step]
        while waiting and waiting[-1].first == step:
            life = waiting.pop()
            insort(alive, (life.op.offset or 0, (life.op.offset or 0) + life.size, life.last))
        total = reach = 0
        for start, end, _ in alive:
            if end > reach:
                total, reach = total + end - max(start, reach), end
        covered.append(total)
    return covered


@dataclass(eq=False)
class Slot:
    """Memory for one buffer, or for several that each replace the one before."""

    size: int
    first: int
    last: int
    neighbours: list[Slot] = field(default_factory=list)


def find_slots(module: ModuleOp, liveness: Liveness, in_place: bool = True) -> dict[str, Slot]:
    kernels, lifetimes = {kernel.symbol: kernel for kernel in loop.kernels_of(module)}, liveness.lifetimes
    slots = {name: Slot(life.size, life.first, life.last) for name, life in lifetimes.items()}
    for step, call in enumerate(liveness.steps):
        if not in_place or not isinstance(call, loop.CallOp):
            continue
        pairs = list(zip(kernels[call.callee].parameters, call.buffers))
        for parameter, result in pairs:
            if result not in lifetimes or lifetimes[result].first != step:
                continue
            for operand in (buffer for each, buffer in pairs if each.name in parameter.reuses and buffer in slots):
                slot = slots[operand]
                allowed = all(each.name in parameter.reuses for each, buffer in pairs if buffer == operand)
                if allowed and slot.last == lifetimes[operand].last == step < lifetimes[result].last:
                    slot.size, slot.last = max(slot.size, lifetimes[result].size), lifetimes[result].last
                    slots[result] = slot
                    break
    return slots


def live_bytes(slots: Sequence[Slot]) -> list[int]:
    """The bytes in use at each step. No plan has a smaller arena than the greatest of them."""
    changes = [0] * (max((slot.last for slot in slots), default=0) + 2)
    for slot in slots:
        changes[slot.first] += slot.size
        changes[slot.last + 1] -= slot.size
    return list(accumulate(changes))[:-1]


def _best_offsets(slots: Sequence[Slot], alignment: int) -> dict[Slot, int]:
    alive: list[tuple[int, int, Slot]] = []
    for number, slot in enumerate(sorted(slots, key=lambda slot: slot.first)):
        while alive and alive[0][0] < slot.first:
            heapq.heappop(alive)
        for *_, other in alive:
            slot.neighbours.append(other)
            other.neighbours.append(slot)
        heapq.heappush(alive, (slot.last, number, slot))
    crowding = live_bytes(slots)
    orders: list[Callable[[Slot], tuple[int, ...]]] = [
        lambda slot: (-slot.size, slot.first),  # small buffers fill the gaps that large ones leave
        lambda slot: (-max(crowding[slot.first], crowding[slot.last]), -slot.size),
        lambda slot: (-slot.size * (slot.last - slot.first + 1), slot.first),
        lambda slot: (slot.first, -slot.size),
        lambda slot: (-slot.last, -slot.size),
    ]
    plans = [_first_fit(sorted(slots, key=order), alignment) for order in orders]
    return min(plans, key=lambda plan: max((offset + slot.size for slot, offset in plan.items()), default=0))


def _first_fit(slots: Sequence[Slot], alignment: int) -> dict[Slot, int]:
    offsets: dict[Slot, int] = {}
    for slot in slots:
        offset = 0
        for start, size in sorted((offsets[other], other.size) for other in slot.neighbours if other in offsets):
            if offset + slot.size <= start:
                break
            offset = max(offset, -(-(start + size) // alignment) * alignment)
        offsets[slot] = offset
    return offsets


def _mark_restrict(module: ModuleOp, liveness: Liveness, slots: dict[str, Slot]) -> None:
    kernels = {kernel.symbol: kernel for kernel in loop.kernels_of(module)}
    aliased: set[tuple[str, str]] = set()
    for call in liveness.steps:
        if isinstance(call, loop.CallOp):
            pairs = [(p, slots.get(buffer, buffer)) for p, buffer in zip(kernels[call.callee].parameters, call.buffers)]
            for written, memory in pairs:
                sharing = [parameter.name for parameter, other in pairs if other == memory]
                aliased.update((call.callee, name) for name in sharing if written.written and len(sharing) > 1)
    for name, kernel in kernels.items():
        kernel.set_parameters(replace(p, restrict=(name, p.name) not in aliased) for p in kernel.parameters)
