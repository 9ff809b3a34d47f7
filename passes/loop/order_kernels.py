"""The `order-kernels` pass."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

from onnx_strata.dialects import loop
from onnx_strata.dialects.diagnostics import CompileError
from onnx_strata.dialects.effects import Effects
from onnx_strata.dialects.settings import Settings
from onnx_strata.dialects.storage import arena_alignment, byte_size
from onnx_strata.dialects.types import TensorType
from onnx_strata.passes.base import Pass
from onnx_strata.passes.loop.memory.overlaps import Overlaps, find_overlaps
from onnx_strata.passes.loop.memory.placement import place, span
from onnx_strata.passes.loop.memory.scheduling import Task, Value, schedule
from onnx_strata.passes.loop.memory.slots import MOST_OVERLAPPED, Slots, replaceable
from onnx_strata.passes.loop.rewriting import require_unplanned


@dataclass(frozen=True)
class OrderKernels(Pass):
    """Reorders the program's statements, if `plan-buffers` with the same `overlap` then finds a smaller arena.

    Statements that use a buffer or a symbol which one of them changes keep their order. Nothing moves ahead of a check,
    or into or out of an `if` or a loop.
    """

    name = "order-kernels"
    levels = ("loop",)

    overlap: bool = False

    def run(self, module: ModuleOp) -> None:
        program, settings = loop.program_of(module), Settings.of(module)
        require_unplanned(program, self.name)
        if loop.has_threads(module):
            raise CompileError("order-kernels would move calls past barriers", help="run it before use-threads")
        overlaps = find_overlaps(module, self.overlap)
        ordering = _Ordering(module, overlaps)
        inputs, outputs = loop.port_data("input", program.inputs), loop.port_data("output", program.outputs)
        if not settings.io_in_arena:
            inputs, outputs = {}, {}
        ordering.visit(program.body.block, inputs, outputs)
        if not ordering.better:
            return
        given = {block: loop.statements_of(block) for block in ordering.better}
        given_slots, alignment = Slots(module, overlaps=overlaps), arena_alignment(settings)
        _reorder(ordering.better)
        arena = span(place(Slots(module, overlaps=overlaps), alignment))
        # The bound often spares planning an order in which every branch is in use at once, which is slow.
        if given_slots.lower_bound(alignment) <= arena and span(place(given_slots, alignment)) <= arena:
            _reorder(given)


def _reorder(orders: Mapping[Block, list[loop.Statement]]) -> None:
    for block, statements in orders.items():
        loop.replace_body(block, statements)


class _Ordering:
    """Finds the blocks that have a `better` order than their own."""

    def __init__(self, module: ModuleOp, overlaps: Overlaps | None) -> None:
        self.settings, self.overlaps = Settings.of(module), overlaps
        self.kernels = loop.kernels_by_name(module)
        self.better: dict[Block, list[loop.Statement]] = {}
        self._statements: dict[Task, loop.Statement] = {}
        self._savings: dict[tuple[Task, tuple[Value, ...]], int] = {}

    def visit(self, block: Block, inputs: dict[str, TensorType], outputs: dict[str, TensorType]) -> int:
        """Notes a better order for the block and those in it, and gives the peak of the buffers that they declare.

        `inputs` and `outputs` count as its own buffers.
        """
        statements = loop.statements_of(block)
        declared = {op.buffer: op for op in statements if isinstance(op, loop.Declaration)}
        types = {name: op.type for name, op in declared.items() if isinstance(op, loop.BufferOp)} | inputs | outputs
        values = {name: Value(name, byte_size(each, self.settings), name in outputs) for name, each in types.items()}
        work = {op: Effects.of([op], self.kernels) for op in statements if not isinstance(op, loop.Declaration)}
        tasks = _tasks(work.values(), values, inputs)
        for task, op in zip(tasks, work):
            self._statements[task] = op
            task.extra = max((self.visit(region.block, {}, {}) for region in op.regions), default=0)
        order, peak = schedule(tasks, self._saving)
        if order != tasks:
            self.better[block] = _with_declarations([self._statements[task] for task in order], work, declared)
        return peak

    def _saving(self, task: Task, ending: Sequence[Value]) -> int:
        """The bytes that a call's new buffers can share with those that end there."""
        if not isinstance(call := self._statements[task], loop.CallOp):
            return 0
        if (key := (task, tuple(ending))) not in self._savings:
            olds, news = (sorted(side, key=lambda v: -v.size)[:MOST_OVERLAPPED] for side in (ending, task.starts))
            olds = [old for old in olds if old not in news]
            saved = sum(max((self._shared(call, old, new) for old in olds), default=0) for new in news)
            self._savings[key] = min(saved, sum(old.size for old in olds))
        return self._savings[key]

    def _shared(self, call: loop.CallOp, old: Value, new: Value) -> int:
        if (old.name, new.name) in replaceable(self.kernels[call.callee], call):
            return min(old.size, new.size)
        if self.overlaps is None:
            return 0
        sides = [self.overlaps.side(call, [value.name], value.size) for value in (old, new)]
        return self.overlaps.clash(call.callee, *sides).shared(old.size, new.size)


def _with_declarations(
    order: Sequence[loop.Statement], effects: Mapping[loop.Statement, Effects], declared: Mapping[str, loop.Statement]
) -> list[loop.Statement]:
    """Puts each declaration just before its first use, and those that have none at the start."""
    waiting, statements = dict(declared), list[loop.Statement]()
    for op in order:
        statements += [*(waiting.pop(name) for name in effects[op].buffers if name in waiting), op]
    return [*waiting.values(), *statements]


def _tasks(statements: Iterable[Effects], values: dict[str, Value], inputs: Collection[str]) -> list[Task]:
    """A task comes after the last writer of all that it uses, the readers of what it changes, and the last check."""
    tasks: list[Task] = []
    writer: dict[Hashable, Task] = {}
    readers: dict[Hashable, list[Task]] = {}
    last_check: list[Task] = []
    for effects in statements:
        used, changed = [*effects.buffers, *effects.symbols], effects.writes | effects.binds
        after = [writer[each] for each in used if each in writer] + last_check
        after += [reader for each in used if each in changed for reader in readers.pop(each, ())]
        needed = [values[name] for name in effects.buffers if name in values]
        starts = [value for value in needed if not value.users and value.name not in inputs]
        tasks.append(task := Task(list(dict.fromkeys(after)), needed, starts))
        for value in needed:
            value.users.append(task)
        for each in used:
            if each in changed:
                writer[each] = task
            else:
                readers.setdefault(each, []).append(task)
        last_check = [task] if effects.may_fail else last_check
    return tasks
