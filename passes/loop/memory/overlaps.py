"""How far a buffer that a kernel starts may overlap one that it is the last to use.

A byte may belong to both if the kernel is done with it in the old buffer before it first touches it in the new one.
The loops are followed in the order that they run. Tests and masks count as passed, and an index that cannot be bounded
as reaching the whole buffer, so the accesses that are considered include all that happen.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from onnx_strata.dialects import index, loop, scalar
from onnx_strata.dialects.dtypes import DType
from onnx_strata.dialects.effects import Footprint
from onnx_strata.dialects.expr import Expr, accesses
from onnx_strata.dialects.settings import Settings
from onnx_strata.passes.loop.memory.ranges import Range, Ranges

_MOST_RUNS = 1 << 12
"""A loop nest with more iterations is followed in this many runs of them, each taken as happening at once."""


class Clash(NamedTuple):
    """One buffer must not start more than `low` and less than `high` bytes after another."""

    low: int
    high: int

    def mirrored(self) -> Clash:
        """The same, seen from the other buffer."""
        return Clash(-self.high, -self.low)

    def shared(self, base_size: int, size: int) -> int:
        """The most bytes that the two can have in common."""
        starts = (min(self.low, 0), max(self.high, 0))
        return max(0, *(min(base_size, start + size) - max(start, 0) for start in starts))


class Side(NamedTuple):
    """Some memory of `size` bytes, and the parameters through which a kernel is given it."""

    parameters: frozenset[str]
    size: int


class Overlaps:
    """Answers for the kernels of a module, as they are when first asked about."""

    def __init__(self, module: ModuleOp) -> None:
        self._kernels = loop.kernels_by_name(module)
        self._outlines: dict[str, list[_Outline]] = {}
        self._clashes: dict[tuple[str, Side, Side], Clash] = {}

    def side(self, call: loop.CallOp, buffers: Collection[str], size: int) -> Side:
        pairs = self._kernels[call.callee].arguments(call)
        return Side(frozenset(parameter.name for parameter, buffer in pairs if buffer in buffers), size)

    def clash(self, callee: str, old: Side, new: Side) -> Clash:
        """Where `new`, which holds nothing yet, must not start, from the start of `old`, which is not needed again."""
        if (callee, old, new) not in self._clashes:
            self._clashes[callee, old, new] = self._find(self._kernels[callee], old, new)
        return self._clashes[callee, old, new]

    def _find(self, kernel: loop.KernelOp, old: Side, new: Side) -> Clash:
        olds, news = ([p.type.dtype for p in kernel.parameters if p.name in side.parameters] for side in (old, new))
        if not all(_may_alias(a, b) for a in olds for b in news):
            return Clash(-new.size, old.size)
        if kernel.symbol not in self._outlines:
            self._outlines[kernel.symbol] = [_outline(op) for op in kernel.statements()]
        trace = _Tracer(old, new).block(self._outlines[kernel.symbol], Ranges({}), ())
        return Clash(int(trace.low), int(trace.high)) if trace.low < trace.high else Clash(0, 0)


def find_overlaps(module: ModuleOp, wanted: bool) -> Overlaps | None:
    """None keeps buffers apart. This is where all passes decide that, so that they agree."""
    return Overlaps(module) if wanted and Settings.of(module).threads == 1 else None


def _may_alias(a: DType, b: DType) -> bool:
    """C keeps two accesses in order only if they have the same type, or if one is to a character."""
    return a.bits >= 8 and b.bits >= 8 and (a is b or 8 in (a.bits, b.bits))


class _Outline(NamedTuple):
    """A statement, with its own accesses, and the outlines of the statements in it."""

    op: loop.Statement
    accesses: list[Expr]
    inner: list[_Outline]
    buffers: frozenset[str]
    """All that it or the statements in it access."""
    tangled: frozenset[tuple[str, Expr]]
    """The counters that an address in a buffer is not linear in, such as those that it divides."""


def _outline(op: loop.Statement) -> _Outline:
    own = accesses(op.expressions())
    inner = [_outline(each) for branch in op.branches() for each in branch]
    flat = [access for access in own if len(access.args) > 1]  # a single local has no address
    atoms = [(e.buffer, atom) for e in flat for atom in index.atoms(scalar.address(e)) if atom.op != "var"]
    return _Outline(
        op,
        own,
        inner,
        frozenset(e.buffer for e in own).union(*(each.buffers for each in inner)),
        frozenset((name, v) for name, atom in atoms for v in atom.vars).union(*(each.tangled for each in inner)),
    )


class _Trace(NamedTuple):
    """What a piece of a kernel does. Each field is a number, or an array with an entry per run of the loops around it.

    The piece touches the old buffer from byte `old_start` up to `old_end`, and the new one likewise. `low` and `high`
    are the `Clash` of the piece alone. An empty interval is from infinity to minus infinity.
    """

    old_start: Any = math.inf
    old_end: Any = -math.inf
    new_start: Any = math.inf
    new_end: Any = -math.inf
    low: Any = math.inf
    high: Any = -math.inf

    def then(self, later: _Trace) -> _Trace:
        return _Trace(
            np.minimum(self.old_start, later.old_start),
            np.maximum(self.old_end, later.old_end),
            np.minimum(self.new_start, later.new_start),
            np.maximum(self.new_end, later.new_end),
            np.minimum(np.minimum(self.low, later.low), later.old_start - self.new_end),
            np.maximum(np.maximum(self.high, later.high), later.old_end - self.new_start),
        )

    def in_any_order(self) -> _Trace:
        return self._replace(low=self.old_start - self.new_end, high=self.old_end - self.new_start)

    def in_turn(self, shape: tuple[int, ...]) -> _Trace:
        """The runs along the first axis of `shape`, one after another."""
        old_start, old_end, new_start, new_end, low, high = (np.broadcast_to(field, shape) for field in self)
        new_start, new_end = np.minimum.accumulate(new_start), np.maximum.accumulate(new_end)
        return _Trace(
            old_start.min(0),
            old_end.max(0),
            new_start[-1],
            new_end[-1],
            np.minimum(low.min(0), (old_start[1:] - new_end[:-1]).min(0)),
            np.maximum(high.max(0), (old_end[1:] - new_start[:-1]).max(0)),
        )


class _Tracer:
    """`shape` has the number of runs of each enclosing loop that has several, the innermost first."""

    def __init__(self, old: Side, new: Side) -> None:
        self.old, self.new, self.names = old, new, old.parameters | new.parameters

    def block(self, outlines: Sequence[_Outline], ranges: Ranges, shape: tuple[int, ...]) -> _Trace:
        return _sequence([self._statement(each, ranges, shape) for each in outlines if each.buffers & self.names])

    def _statement(self, outline: _Outline, ranges: Ranges, shape: tuple[int, ...]) -> _Trace:
        """The branches of an `if` count as running one after the other."""
        own = [self._access(access, ranges) for access in outline.accesses if access.buffer in self.names]
        if isinstance(outline.op, loop.ForOp):
            inner = self._loop(outline, outline.op.var, ranges, shape)
        else:
            inner = self.block(outline.inner, ranges, shape)
        if own or isinstance(outline.op, loop.WhileOp):
            return _sequence([*own, inner] if outline.inner else own).in_any_order()
        return inner

    def _loop(self, outline: _Outline, counter: Expr, ranges: Ranges, shape: tuple[int, ...]) -> _Trace:
        """Its steps are cut into runs of equal length. One run will do if their order cannot matter."""
        extent = ranges(index.lift(index.extent(counter))).hi
        if (trips := int(np.max(extent))) <= 0:
            return _Trace()
        both = outline.buffers & self.old.parameters and outline.buffers & self.new.parameters
        tangled = any((name, counter) in outline.tangled for name in self.names)
        length = -(-trips // (_MOST_RUNS // math.prod(shape))) if both or tangled else trips
        runs = -(-trips // length)
        inner = (runs, *shape) if runs > 1 else shape
        first = (np.arange(runs) * float(length)).reshape(runs, *[1] * len(shape)) if runs > 1 else 0.0
        last = np.maximum(np.minimum(first + length, extent) - 1, first)
        body = self.block(outline.inner, Ranges({**ranges.counters, counter: Range(first, last)}), inner)
        body = body.in_any_order() if length > 1 else body
        return body.in_turn(inner) if runs > 1 else body

    def _access(self, access: Expr, ranges: Ranges) -> _Trace:
        """What lies outside the buffer is masked, and so is left out."""
        side, width = self.old if access.buffer in self.old.parameters else self.new, access.dtype.element.bits // 8
        footprint = Footprint.of(access)
        (lo, hi), count = ranges(footprint.first), ranges(footprint.count).hi
        start, end = np.maximum(lo * width, 0), np.minimum((hi + count) * width, side.size)
        start, end = np.where(start < end, start, math.inf), np.where(start < end, end, -math.inf)
        return _Trace(old_start=start, old_end=end) if side is self.old else _Trace(new_start=start, new_end=end)


def _sequence(traces: Sequence[_Trace]) -> _Trace:
    return reduce(_Trace.then, traces) if traces else _Trace()
