"""The `order-kernels` pass."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

from onnx_strata.dialects import index, loop
from onnx_strata.dialects.diagnostics import CompileError
from onnx_strata.dialects.expr import WRITES, accesses
from onnx_strata.dialects.settings import Settings
from onnx_strata.dialects.types import TensorType
from onnx_strata.passes.base import Pass
from onnx_strata.passes.loop.memory.liveness import arena_alignment, byte_size
from onnx_strata.passes.loop.memory.overlaps import Overlaps, find_overlaps
from onnx_strata.passes.loop.memory.placement import place, span
from onnx_strata.passes.loop.memory.scheduling import Task, Value, schedule
from onnx_strata.passes.loop.memory.slots import MOST_OVERLAPPED, Slots, replaceable
from onnx_strata.passes.loop.rewriting import require_unplanned

_Declaration = loop.BufferOp | loop.WeightOp | loop.LocalOp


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


@dataclass
class _Effects:
    """The buffers and symbols that a statement uses, with those in it."""

    used: dict[Hashable, None] = field(default_factory=dict)
    changed: set[Hashable] = field(default_factory=set)
    checks: bool = False
    peak: int = 0
    """Of the buffers that are declared in it."""

    def add(self, used: Iterable[Hashable], changed: Iterable[Hashable] = ()) -> None:
        self.used.update(dict.fromkeys(used))
        self.changed.update(changed)


class _Ordering:
    """Finds the blocks that have a `better` order than their own."""

    def __init__(self, module: ModuleOp, overlaps: Overlaps | None) -> None:
        self.settings, self.overlaps = Settings.of(module), overlaps
        self.kernels = loop.kernels_by_name(module)
        self.symbols = {name: index.symbols(loop.expressions_in(k.statements())) for name, k in self.kernels.items()}
        self.better: dict[Block, list[loop.Statement]] = {}
        self._statements: dict[Task, loop.Statement] = {}
        self._savings: dict[tuple[Task, tuple[Value, ...]], int] = {}

    def visit(self, block: Block, inputs: dict[str, TensorType], outputs: dict[str, TensorType]) -> _Effects:
        """Notes a better order for the block and those in it. `inputs` and `outputs` count as its own buffers."""
        statements = loop.statements_of(block)
        declared = {op.buffer: op for op in statements if isinstance(op, _Declaration)}
        types = {name: op.type for name, op in declared.items() if isinstance(op, loop.BufferOp)} | inputs | outputs
        values = {name: Value(name, byte_size(own, self.settings), name in outputs) for name, own in types.items()}
        work = [(op, self._effects(op)) for op in statements if not isinstance(op, _Declaration)]
        tasks = _tasks([effects for _, effects in work], values, inputs)
        self._statements.update(zip(tasks, (op for op, _ in work)))
        order, peak = schedule(tasks, self._saving)
        if order != tasks:
            by_task = dict(zip(tasks, work))
            self.better[block] = _with_declarations([by_task[task] for task in order], declared)
        total = _Effects(checks=any(effects.checks for _, effects in work), peak=peak)
        for _, effects in work:
            total.add(effects.used, effects.changed)
        return total

    def _effects(self, op: loop.Statement) -> _Effects:
        effects = _Effects(checks=isinstance(op, loop.CheckOp))
        own = accesses(op.expressions())
        effects.add((access.attr for access in own), (access.attr for access in own if access.op in WRITES))
        effects.add(index.symbols(op.expressions()), op.values if isinstance(op, loop.BindOp) else ())
        if isinstance(op, loop.CallOp):
            pairs = self.kernels[op.callee].arguments(op)
            effects.add([*op.buffers, *self.symbols[op.callee]], (name for each, name in pairs if each.written))
        for region in op.regions:
            inner = self.visit(region.block, {}, {})
            effects.add(inner.used, inner.changed)
            effects.checks, effects.peak = effects.checks or inner.checks, max(effects.peak, inner.peak)
        return effects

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
    work: Sequence[tuple[loop.Statement, _Effects]], declared: Mapping[str, loop.Statement]
) -> list[loop.Statement]:
    """Puts each declaration just before its first use, and those that have none at the start."""
    waiting, statements = dict(declared), list[loop.Statement]()
    for op, effects in work:
        statements += [*(waiting.pop(str(name)) for name in effects.used if name in waiting), op]
    return [*waiting.values(), *statements]


def _tasks(statements: Sequence[_Effects], values: dict[str, Value], inputs: Collection[str]) -> list[Task]:
    """A task comes after the last writer of all that it uses, the readers of what it changes, and the last check."""
    tasks: list[Task] = []
    writer: dict[Hashable, Task] = {}
    readers: dict[Hashable, list[Task]] = {}
    last_check: list[Task] = []
    for effects in statements:
        after = [writer[each] for each in effects.used if each in writer] + last_check
        after += [reader for each in effects.used if each in effects.changed for reader in readers.pop(each, ())]
        own = [values[name] for name in effects.used if isinstance(name, str) and name in values]
        starts = [value for value in own if not value.users and value.name not in inputs]
        tasks.append(task := Task(list(dict.fromkeys(after)), own, starts, effects.peak))
        for value in own:
            value.users.append(task)
        for each in effects.used:
            if each in effects.changed:
                writer[each] = task
            else:
                readers.setdefault(each, []).append(task)
        last_check = [task] if effects.checks else last_check
    return tasks
