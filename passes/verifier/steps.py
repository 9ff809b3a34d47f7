"""Looks for two threads of one kernel that touch the same byte, where one of them writes it.

The addresses are computed for a sample of the loops' steps: the first and the last ones, where shares meet. So what is
found is a race, but not every race is found. What depends on data is left out.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from onnx_strata.dialects import index, loop
from onnx_strata.dialects.effects import Effects, Footprint
from onnx_strata.dialects.evaluation import Evaluator
from onnx_strata.dialects.expr import WRITES, Expr, accesses
from onnx_strata.dialects.settings import Settings
from onnx_strata.dialects.storage import element_bits
from onnx_strata.passes.verifier.faults import fault

_POINTS = 256
"""Once the loops around a statement are sampled at this many points, further ones get just their two ends."""
_MOST_POINTS = 1 << 14
"""Beyond this many, they get just their last step."""
_LARGEST_SYMBOL = 1 << 12


def verify_steps(kernel: loop.KernelOp, call: loop.CallOp, settings: Settings) -> None:
    """`call` is one of the kernel's, for the names in the message."""
    statements, results = kernel.statements(), {each.name: each for each in kernel.parameters if each.written}
    buffers = {parameter.name: buffer for parameter, buffer in kernel.arguments(call)}
    if unshared := [name for name in _unshared_writes(statements) if name in results]:
        raise fault(
            f"a race: every thread writes '{buffers[unshared[0]]}' in @{kernel.symbol}",
            [call],
            help="put the kernel's stores in a threads loop, or run use-threads after the pass that made it",
        )
    if kernel.threads == 1:
        return
    symbols = index.symbols([*kernel.expressions(), *loop.expressions_in(statements)])
    start = _Points({s: np.array([int(min(s.hi, max(s.lo, _LARGEST_SYMBOL)))]) for s in symbols}, np.zeros(1, int))
    for name, parameter in results.items():
        touches = list(_touches(statements, parameter, start))
        (size,) = start.evaluate([index.lift(parameter.type.size)])
        if touches and (race := _find_race(touches, int(size[0]), element_bits(parameter.type.dtype, settings))):
            raise fault(
                f"a race: in @{kernel.symbol}, thread {race.writer} writes element {race.element} of "
                f"'{buffers[name]}', which thread {race.other} {'writes' if race.both_write else 'reads'} too",
                [call],
                note=f"the kernel calls it '{name}'",
                help="the steps of a threads loop, and of a parallel loop, must be independent",
            )


def _unshared_writes(statements: Sequence[loop.Statement]) -> Iterator[str]:
    """The buffers that are written outside any `threads` loop."""
    for op in statements:
        if not _is_threads(op):
            yield from sorted(Effects([op]).writes)
            for branch in op.branches():
                yield from _unshared_writes(branch)


def _is_threads(op: loop.Statement) -> bool:
    return isinstance(op, loop.ForOp) and op.kind == "threads"


class _Points(NamedTuple):
    """Some of the times that a statement runs: for each, the values of the symbols and counters, and its thread."""

    values: dict[Expr, Any]
    thread: Any

    def evaluate(self, exprs: Sequence[Expr]) -> list[Any]:
        """The expressions must not read memory."""
        return [np.broadcast_to(each, self.thread.shape) for each in Evaluator(self.values, {}.get)(exprs)]

    def chosen(self, which: Any) -> _Points:
        return _Points({name: each[which] for name, each in self.values.items()}, self.thread[which])

    def inside(self, op: loop.ForOp) -> _Points:
        """Each point at as many of the loop's first and last steps as there is room for."""
        (extent,) = self.evaluate([index.lift(op.extent)])
        count = 1 if extent.size > _MOST_POINTS else max(_POINTS // extent.size, 2)
        taken = np.clip(extent, 0, count)
        point, turn = np.nonzero(np.arange(count) < taken[:, None])
        step = np.where(turn < count // 2, turn, turn + (extent - taken)[point])
        outer = self.chosen(point)
        return _Points(outer.values | {op.var: step}, step if _is_threads(op) else outer.thread)


class _Touches(NamedTuple):
    """Arrays with an entry for each time that an access touches the elements from `start` up to `end`."""

    start: Any
    end: Any
    thread: Any
    written: Any


def _touches(statements: Sequence[loop.Statement], parameter: loop.Parameter, points: _Points) -> Iterator[_Touches]:
    if not points.thread.size:
        return
    for op in statements:
        if isinstance(op, loop.PrefetchOp | loop.WhileOp) or parameter.name not in Effects.of([op]).buffers:
            continue
        for access in accesses(op.expressions()):
            # A vector may read past the end of a thread's own scratch, and drop what it finds there.
            if access.buffer == parameter.name and (access.op in WRITES or not parameter.scratch):
                yield from _touches_of(access, points)
        if isinstance(op, loop.ForOp) and not index.lift(op.extent).reads:
            yield from _touches(op.statements(), parameter, points.inside(op))
        elif isinstance(op, loop.IfOp) and not op.condition.reads:
            (holds,) = points.evaluate([op.condition])
            for branch, taken in zip(op.branches(), (holds, ~holds)):
                yield from _touches(branch, parameter, points.chosen(taken))


def _touches_of(access: Expr, points: _Points) -> Iterator[_Touches]:
    footprint = Footprint.of(access)
    if not any(part.reads for part in footprint):
        first, count, mask = points.evaluate(footprint)
        done = mask & (count > 0)
        written = np.full(done.sum(), access.op in WRITES)
        yield _Touches(first[done], (first + count)[done], points.thread[done], written)


class _Race(NamedTuple):
    element: int
    writer: int
    other: int
    both_write: bool


def _find_race(touches: Sequence[_Touches], size: int, bits: int) -> _Race | None:
    """Compares each touch with the write that reaches furthest, of those that start before the touch ends."""
    first, last, thread, written = map(np.concatenate, zip(*touches))
    # A write outside the buffer shows that the program's checks rule out these values of the symbols.
    if not written.any() or first[written].min() < 0 or last[written].max() > size:
        return None
    start, end = first * bits // 8, -(-last * bits // 8)  # narrower elements are written by whole bytes
    writes = np.flatnonzero(written)[np.argsort(start[written], kind="stable")]
    reach = np.maximum.accumulate(end[writes])
    furthest = writes[np.searchsorted(reach, reach)]
    before = np.searchsorted(start[writes], end)
    rival = furthest[before - 1]
    racing = np.flatnonzero((before > 0) & (end[rival] > start) & (thread[rival] != thread))
    if not racing.size:
        return None
    touch, write = racing[0], rival[racing[0]]
    return _Race(int(max(first[touch], first[write])), int(thread[write]), int(thread[touch]), bool(written[touch]))
