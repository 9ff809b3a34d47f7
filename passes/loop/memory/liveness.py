"""When each buffer of the program is in use, and how many bytes it takes."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp

from onnx_strata.dialects import loop
from onnx_strata.dialects.expr import accesses
from onnx_strata.dialects.settings import Settings
from onnx_strata.dialects.types import TensorType


def byte_size(own: TensorType, settings: Settings) -> int:
    """The most bytes that a tensor of this type takes in C."""
    return math.ceil(own.capacity * (own.dtype.bits or 8 * (settings.max_string + 1)) / 8)


def arena_alignment(settings: Settings) -> int:
    return max(4 * settings.machine.lanes, 16)


@dataclass
class Lifetime:
    """A buffer is in use from step `first` to step `last` of the program, both included."""

    op: loop.BufferOp
    size: int
    first: int
    last: int


class Liveness:
    """Numbers the program's statements in order, and finds the lifetime of each buffer that is used.

    With `io_in_arena`, the program itself is the first step and the last: there the caller writes every input and
    reads every output.
    """

    def __init__(self, module: ModuleOp) -> None:
        self.lifetimes: dict[str, Lifetime] = {}
        self.steps: list[loop.Statement | loop.ProgramOp] = []
        self._settings = Settings.of(module)
        self._declared: dict[str, loop.BufferOp] = {}
        program = loop.program_of(module)
        if not self._settings.io_in_arena:
            self._visit(program.statements())
            return
        inputs, outputs = loop.port_data("input", program.inputs), loop.port_data("output", program.outputs)
        declared = {op.buffer: op for op in program.statements() if isinstance(op, loop.BufferOp)}
        self._declared = {
            name: declared.get(name) or loop.BufferOp.of(name, own) for name, own in (inputs | outputs).items()
        }
        self.steps.append(program)
        self._use(inputs, 0)
        self._visit(program.statements())
        self.steps.append(program)
        self._use(outputs, len(self.steps) - 1)

    def _visit(self, statements: Iterable[loop.Statement]) -> set[str]:
        """Returns the buffers that the statements use and do not declare."""
        used: set[str] = set()
        own: set[str] = set()
        for op in statements:
            if isinstance(op, loop.BufferOp):
                self._declared[op.buffer] = op
                own.add(op.buffer)
            elif not isinstance(op, loop.WeightOp):
                start = len(self.steps)
                self.steps.append(op)
                names = [access.attr for access in accesses(op.expressions())]
                names += op.buffers if isinstance(op, loop.CallOp) else ()
                self._use(names, start)
                inner = set(names).union(*map(self._visit, op.branches()))
                if isinstance(op, loop.WhileOp | loop.ForOp):  # what it uses from outside lasts through all its runs
                    self.steps.append(op)
                    self._use(sorted(inner), start)
                    self._use(sorted(inner), len(self.steps) - 1)
                used |= inner
        return used - own

    def _use(self, names: Iterable[str], step: int) -> None:
        for name in names:
            if (op := self._declared.get(name)) is not None:
                life = self.lifetimes.setdefault(name, Lifetime(op, byte_size(op.type, self._settings), step, step))
                life.first, life.last = min(life.first, step), max(life.last, step)


def arena_size(module: ModuleOp) -> int:
    """The bytes that the planned buffers span."""
    lifetimes = Liveness(module).lifetimes.values()
    return max(((life.op.offset or 0) + life.size for life in lifetimes), default=0)
