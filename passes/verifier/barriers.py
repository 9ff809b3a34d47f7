"""Checks that a barrier stands between any two steps of a program in which different threads use the same memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp

from onnx_strata.dialects import loop
from onnx_strata.dialects.effects import Effects
from onnx_strata.passes.loop.memory.aliases import Places
from onnx_strata.passes.verifier.faults import fault, title


class _Use(NamedTuple):
    buffer: str
    written: bool
    first_thread_only: bool


_Pending = dict[_Use, loop.Statement]
"""What may have been done since the last barrier, each with the step that did it."""


def verify_barriers(module: ModuleOp) -> None:
    _Walker(module).block(loop.program_of(module).statements(), {})


class _Walker:
    """Every thread runs the whole program. A kernel's threads may each touch any part of its buffers."""

    def __init__(self, module: ModuleOp) -> None:
        self.kernels, self.places = loop.kernels_by_name(module), Places(module)
        self.locals = {op.buffer for op in loop.ops_in(loop.program_of(module).statements(), loop.LocalOp)}
        """Each thread has its own."""
        self._loop_ends: dict[loop.Statement, _Pending] = {}
        """What a step of each loop may leave pending for the next."""

    def block(self, statements: Sequence[loop.Statement], before: _Pending) -> _Pending:
        pending = dict(before)
        for op in statements:
            if isinstance(op, loop.BarrierOp):
                pending = {}
                continue
            self._step(op, pending)
            if isinstance(op, loop.IfOp):
                then, otherwise, *_ = [*op.branches(), []]
                pending = self.block(then, pending) | self.block(otherwise, pending)
            elif op.regions:
                pending = self._loop(op, pending)
        return pending

    def _loop(self, op: loop.Statement, before: _Pending) -> _Pending:
        """It may take no step, or several, and tests its condition after each."""
        if op not in self._loop_ends:
            self._loop_ends[op] = self.block(op.statements(), {})
            self._step(op, self._loop_ends[op])
        entering = before | self._loop_ends[op]
        self.block(op.statements(), entering)
        return entering

    def _step(self, op: loop.Statement, pending: _Pending) -> None:
        """Checks what the op itself does against what is pending, and adds it to that."""
        if isinstance(op, loop.PrefetchOp):
            return
        alone = isinstance(op, loop.CallOp) and self.kernels[op.callee].threads == 1
        uses = [_Use(*use, alone) for use in Effects([op], self.kernels).uses if use.buffer not in self.locals]
        for use in uses:
            if use.written and not isinstance(op, loop.CallOp):
                raise fault(f"a race: every thread writes '{use.buffer}' in {op.name}", [op], help="do it in a kernel")
            for earlier, step in pending.items():
                if self._race(earlier, use):
                    raise fault(
                        f"a race: {_describe(op, use)} with no barrier after {_describe(step, earlier)}",
                        [op, step],
                        note="" if use.buffer == earlier.buffer else "the two buffers share memory in the arena",
                        help="put a loop.barrier between them",
                    )
        pending.update(dict.fromkeys(uses, op))

    def _race(self, a: _Use, b: _Use) -> bool:
        one_thread = a.first_thread_only and b.first_thread_only
        return not one_thread and (a.written or b.written) and self.places.meet(a.buffer, b.buffer)


def _describe(op: loop.Statement, use: _Use) -> str:
    return f"{title(op)} {'writes' if use.written else 'reads'} '{use.buffer}'"
