"""The `plan-buffers` pass."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp

from onnx_strata.dialects import loop
from onnx_strata.dialects.core import Node
from onnx_strata.dialects.settings import Settings
from onnx_strata.passes.base import Pass, erase
from onnx_strata.passes.loop.memory.liveness import Liveness, arena_alignment, arena_size
from onnx_strata.passes.loop.memory.overlaps import Overlaps, find_overlaps
from onnx_strata.passes.loop.memory.placement import place, span
from onnx_strata.passes.loop.memory.slots import Slots
from onnx_strata.passes.loop.rewriting import loops_of


@dataclass(frozen=True)
class PlanBuffers(Pass):
    """Gives each buffer its offset in the arena, and marks the kernels' parameters that never alias as `restrict`.

    With `in_place`, a result takes over the memory of an operand that dies there, where the kernel allows it. With
    `overlap`, it may also cover the part of such an operand that the kernel has finished with. That rests on the order
    in which the kernel's loops run, so they become serial, and later passes leave them in that order.
    A plan that is over `--ram-limit` without `overlap` is made again with it.
    """

    name = "plan-buffers"
    levels = ("loop",)

    in_place: bool = True
    overlap: bool = False

    def run(self, module: ModuleOp) -> None:
        settings = Settings.of(module)
        for overlap in dict.fromkeys([self.overlap, True]):
            slots = Slots(module, self.in_place, find_overlaps(module, overlap))
            plan = place(slots, arena_alignment(settings))
            if settings.ram_limit is None or span(plan) <= settings.ram_limit:
                break
        program = loop.program_of(module)
        # With `io_in_arena` the inputs and outputs are placed too, and have no declarations yet.
        if ports := [life.op for life in slots.liveness.lifetimes.values() if life.op.parent is None]:
            loop.replace_body(program.body.block, [*ports, *program.statements()])
        for op in loop.ops_in(program.statements(), loop.BufferOp):
            if op.buffer in slots.of_buffer:
                op.set_offset(plan[slots.of_buffer[op.buffer]])
            else:
                erase(op)
        _mark_restrict(module, slots.liveness)
        for kernel in _overlapping(module, slots):
            _make_serial(kernel)


def is_planned(module: ModuleOp) -> bool:
    if any(isinstance(op, loop.BufferOp) and op.offset is None for op in module.walk()):
        return False
    return not Settings.of(module).io_in_arena or all(life.op.parent for life in Liveness(module).lifetimes.values())


class Peak(NamedTuple):
    arena_bytes: int
    """Meaningful once `plan-buffers` has run."""
    live_bytes: int
    """The most bytes in use at once, which no arena for these kernels in this order can be smaller than."""
    nodes: tuple[Node, ...]
    """The ONNX nodes of the steps that use that many."""


def slots_of(module: ModuleOp) -> Slots:
    """If the program's plan overlaps buffers, all that may overlap count as doing so."""
    slots = Slots(module)
    if is_planned(module) and _overlapping(module, slots):
        slots = Slots(module, overlaps=Overlaps(module))
    return slots


def peak_of(module: ModuleOp) -> Peak:
    """Where a program needs the most memory."""
    slots = slots_of(module)
    most, steps = slots.peak()
    nodes = [node for step in steps for node in slots.liveness.steps[step].nodes]
    return Peak(arena_size(module), most, tuple(dict.fromkeys(nodes)))


class _Argument(NamedTuple):
    parameter: loop.Parameter
    buffer: str
    place: range
    """Its bytes in the arena, if it is there."""

    def meets(self, other: _Argument) -> bool:
        start, stop = max(self.place.start, other.place.start), min(self.place.stop, other.place.stop)
        return start < stop or self.buffer == other.buffer


def _aliases(module: ModuleOp, liveness: Liveness) -> Iterator[tuple[loop.KernelOp, _Argument, _Argument]]:
    """Each argument of a call that is written, with each other one that has some of the same memory."""
    kernels = loop.kernels_by_name(module)

    def bytes_of(buffer: str) -> range:
        life = liveness.lifetimes.get(buffer)
        return range(life.op.offset or 0, (life.op.offset or 0) + life.size) if life else range(0)

    for call in (step for step in liveness.steps if isinstance(step, loop.CallOp)):
        kernel = kernels[call.callee]
        arguments = [_Argument(p, buffer, bytes_of(buffer)) for p, buffer in kernel.arguments(call)]
        for written in (each for each in arguments if each.parameter.written):
            yield from (
                (kernel, written, other) for other in arguments if other is not written and written.meets(other)
            )


def _overlapping(module: ModuleOp, slots: Slots) -> set[loop.KernelOp]:
    """The kernels that some call gives buffers which share memory, other than by one replacing the other."""
    slot = slots.of_buffer.get
    return {kernel for kernel, a, b in _aliases(module, slots.liveness) if slot(a.buffer) is not slot(b.buffer)}


def _mark_restrict(module: ModuleOp, liveness: Liveness) -> None:
    aliased = {(kernel, each.parameter.name) for kernel, *pair in _aliases(module, liveness) for each in pair}
    for kernel in loop.kernels_of(module):
        kernel.set_parameters(replace(p, restrict=(kernel, p.name) not in aliased) for p in kernel.parameters)


def _make_serial(kernel: loop.KernelOp) -> None:
    for op in loops_of(kernel.statements()):
        if op.kind != "reduce":
            op.set_kind("serial")
