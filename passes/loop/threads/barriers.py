"""Places the barriers in a program that every thread runs."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from enum import Flag, auto

from onnx_strata.dialects import loop
from onnx_strata.dialects.diagnostics import CompileError
from onnx_strata.dialects.effects import Effects
from onnx_strata.dialects.loop import Statement
from onnx_strata.passes.base import insert_before


class _Use(Flag):
    """What is done with the buffers."""

    NOTHING = 0
    FIRST = auto()
    """The first thread reads and writes them."""
    SHARED = auto()
    """All threads read and write them."""
    READ = auto()
    """All threads read them."""


def _clash(before: _Use, after: _Use) -> bool:
    """Whether a barrier must come between them: unless one thread does both, or neither writes."""
    return bool(before and after) and before | after not in (_Use.FIRST, _Use.READ)


class Barriers:
    """`shared` names the kernels in which more than the first thread works."""

    def __init__(self, shared: Collection[str]) -> None:
        self.shared = shared

    def _own(self, op: Statement) -> _Use:
        """What the op does itself, apart from the statements in it."""
        if isinstance(op, loop.CallOp):
            return _Use.SHARED if op.callee in self.shared else _Use.FIRST
        if (effects := Effects([op])).writes:
            raise CompileError("use-threads needs every loop.store to be in a kernel")
        return _Use.READ if effects.reads else _Use.NOTHING

    def place(self, statements: Sequence[Statement], pending: _Use = _Use.NOTHING) -> _Use:
        """`pending` is what has been done since the last barrier, and the result is that after the statements."""
        for op in statements:
            whole = _Use.NOTHING
            for each in loop.descend([op]):
                whole |= self._own(each)
            simple = not op.regions or not _clash(whole, whole)
            if _clash(pending, whole):
                insert_before(op, loop.BarrierOp.of())
                pending = _Use.NOTHING
            pending = pending | whole if simple else self._inside(op)
        return pending

    def _inside(self, op: Statement) -> _Use:
        """Each region ends with a barrier, after which a loop may test its condition and start again."""
        for n, region in enumerate(op.regions):
            if self.place(op.statements(n), self._own(op)):
                region.block.add_op(loop.BarrierOp.of())
        return self._own(op)
