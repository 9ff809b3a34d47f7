"""The `prefetch-weights` pass."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp

from onnx_strata.dialects import index, loop, scalar
from onnx_strata.dialects.dtypes import STRING
from onnx_strata.dialects.effects import Effects
from onnx_strata.dialects.expr import Dim, Expr, find, substitute
from onnx_strata.dialects.loop import ForOp, IfOp, Statement
from onnx_strata.dialects.settings import Settings
from onnx_strata.dialects.targets import CACHE_LINE
from onnx_strata.passes.base import Pass, insert_before
from onnx_strata.passes.extents import USUAL_SHARE, at_share
from onnx_strata.passes.loop.building import unrolled
from onnx_strata.passes.loop.rewriting import counters_of, lowest
from onnx_strata.passes.loop.scheduling.costs import prefetch_distance
from onnx_strata.passes.loop.tiling.nests import Program

_MOST_LINES = 8
"""The most cache lines that one step may have to fetch."""
_STREAM_BYTES, _STREAM_LINES, _STREAM_CACHES = 4096, 32, 8
"""A stream is fetched a page ahead, where a step has up to so many lines, and the weights would fill so many caches."""


@dataclass(frozen=True)
class PrefetchWeights(Pass):
    """Fetches the next panel of weights, a little at each step, while the tiles of a product reuse the present one.

    After a kernel's last panel come the next kernel's weights. The schedule says which kernels do, and how far ahead.
    Weights that are read once, in a model that is far larger than the cache, are fetched a page ahead as they are read.
    """

    name = "prefetch-weights"
    levels = ("loop",)

    def run(self, module: ModuleOp) -> None:
        program, target = Program(module), Settings.of(module).machine
        usual = prefetch_distance(target, program.weight_bytes)
        for kernel in program.kernels:
            distance = max((each.get("prefetch", 0) for each in kernel.schedules), default=usual)
            if not (distance and target.caches) or loop.ops_in(kernel.statements(), loop.PrefetchOp):
                continue
            for parameter, buffer in (
                pair for call in program.calls[kernel.symbol][:1] for pair in kernel.arguments(call)
            ):
                size = program.weights[buffer].constant.array.nbytes if buffer in program.weights else 0
                if size >= target.first_cache // 2 and parameter.type.dtype is not STRING:
                    stream = _Stream(parameter, target.last_cache, distance)
                    if program.weight_bytes > _STREAM_CACHES * target.last_cache:
                        stream.fetch_ahead(kernel.statements(), {})
                    stream.prefetch_in(kernel.statements())


def _smallest_case(condition: Expr) -> dict[Expr, Expr]:
    """For a condition that picks few rows, such as `n * m <= 4`, each symbol as 1."""
    ones = dict.fromkeys(index.symbols([condition]), index.lift(1))
    return ones if condition.op == "nonneg" and substitute([condition], ones)[0] is index.TRUE else {}


class _Panel(NamedTuple):
    """Consecutive weights. Where they start may depend on the loops around them."""

    first: Expr
    size: int


def _pitch(panel: _Panel, reader: Statement) -> int:
    """From a panel to the next that is read, which is not the one behind it where the depth goes in blocks."""
    outer = reader.parent_op()
    stride = index.stride(panel.first, outer.var) if isinstance(outer, ForOp) and outer.kind != "threads" else None
    return max(stride, panel.size) if isinstance(stride, int) else panel.size


class _Stream:
    """One buffer of weights, which a kernel goes through from first to last. All sizes are in its elements."""

    def __init__(self, parameter: loop.Parameter, cache: int, distance: int) -> None:
        self.name, self.dtype, self.distance = parameter.name, parameter.type.dtype, distance
        self.line = 8 * CACHE_LINE // self.dtype.bits
        self.largest_panel = 8 * (cache // 4) // self.dtype.bits
        self.streamed: set[Statement] = set()

    def _loads(self, statements: Sequence[Statement]) -> list[Expr]:
        loads = find(loop.expressions_in(statements), "vload")
        return [load for load in loads if load.buffer == self.name and load.dtype.lanes > 1]

    def _panel(self, statements: Sequence[Statement]) -> _Panel | None:
        """The weights that the statements read, if there is a fixed number of them."""
        counters, loads = counters_of(statements), self._loads(statements)
        starts = [lowest(scalar.address(load), counters) for load in loads]
        negated_ends = [lowest(-scalar.address(load) - load.dtype.lanes, counters) for load in loads]
        known = [each for each in starts + negated_ends if each is not None and not each.reads]
        if not loads or len(known) < 2 * len(loads):
            return None
        first, negated_end = (min(half, key=lambda e: e.lo) for half in (known[: len(loads)], known[len(loads) :]))
        size = -negated_end - first
        return _Panel(first, int(size)) if size.op == "const" else None

    def fetch_ahead(self, statements: Sequence[Statement], sizes: Mapping[Expr, Expr]) -> None:
        """In each innermost loop whose weights are read only once, if the symbols have these `sizes`."""
        readers = [op for op in statements if op.regions and self._loads([op])]
        starts = [panel.first if (panel := self._panel([op])) else None for op in readers]
        reads: Counter[Expr | None] = Counter()
        for op, start in zip(readers, starts):
            count = op.extent if isinstance(op, ForOp) and self._repeats(op) else 1
            reads[start] += index.largest(substitute([index.lift(count)], sizes)[0])
        for op in (op for op, start in zip(readers, starts) if reads[start] <= 1):
            if isinstance(op, IfOp):
                self.fetch_ahead(op.statements(), {**sizes, **_smallest_case(op.condition)})
                self.fetch_ahead(op.statements(1) if len(op.regions) > 1 else [], sizes)
            elif self._innermost(op.statements()):
                self.fetch_ahead(op.statements(), sizes)
            elif isinstance(op, ForOp) and not (op.unroll or self._repeats(op)):
                self._fetch_step(op)

    def _repeats(self, op: ForOp) -> bool:
        """Whether all its steps read the same weights."""
        return not (op.unroll or op.kind == "threads") and all(op.var not in load.vars for load in self._loads([op]))

    def _fetch_step(self, op: ForOp) -> None:
        step = self._panel(op.statements())
        if step is not None and self.line // 2 <= step.size <= _STREAM_LINES * self.line:
            first = step.first + _STREAM_BYTES // CACHE_LINE * self.line

            def line(n: Expr) -> list[Statement]:
                return [loop.PrefetchOp.of(scalar.load(self.name, [first + n * self.line], self.dtype))]

            insert_before(op.statements()[0], *unrolled("line", math.ceil(step.size / self.line), line))
            self.streamed.add(op)

    def prefetch_in(self, statements: Sequence[Statement]) -> bool:
        """Finds the outermost blocks that read a panel of a fitting size several times. True if there are any.

        A panel that is too large is taken where no smaller one is reused.
        """
        readers = [op for op in statements if op.regions and self._loads([op])]
        panel = self._panel(readers)
        if panel is not None and (decoded := self._decoded_by(readers, statements)):
            users = [op for op in statements if op.regions and op not in readers and decoded._loads([op])]
            self._insert_prefetches(users, panel, decoded)
            return True
        if panel is not None and not self._read_again(readers):
            panel = None
        if panel is None or panel.size > self.largest_panel:
            inside = [self.prefetch_in(block) for op in readers for block in op.branches() if self._innermost(block)]
            if any(inside):
                return True
        if panel is not None:
            self._insert_prefetches(readers, panel, self)
        return panel is not None

    def _decoded_by(self, readers: Sequence[Statement], statements: Sequence[Statement]) -> _Stream | None:
        """The buffer that the readers decode the weights into, if that is all that they do, and others read it."""
        written, decoded = Effects.of(readers).writes, copy(self)
        decoded.name = min(written, default="")
        return decoded if len(written) == 1 and decoded._loads([op for op in statements if op not in readers]) else None

    def _read_again(self, readers: Sequence[Statement]) -> bool:
        """Whether two of them start at the same weight, or one is a loop whose steps all read the same weights."""
        starts = [panel.first for op in readers if (panel := self._panel([op]))]
        return len(set(starts)) < len(starts) or any(
            isinstance(op, ForOp) and index.largest(op.extent) > 1 and self._repeats(op) for op in readers
        )

    def _innermost(self, statements: Sequence[Statement]) -> list[tuple[ForOp, Dim]]:
        """The innermost loops that read weights and are not unrolled, each with the steps that it takes in all."""
        found: list[tuple[ForOp, Dim]] = []
        for op in statements:
            if not op.regions or not self._loads([op]):
                continue
            inner = self._innermost(op.statements())
            if isinstance(op, ForOp) and op.kind != "threads":
                inner = [(each, (index.largest(n) if op.var in index.lift(n).vars else n)) for each, n in inner]
                own = [] if op.unroll or op.extent == 1 else [(op, op.extent)]
                inner = [(each, n * op.extent) for each, n in inner] or own
            elif len(op.regions) > 1:  # only one branch of an `if` runs, so the second's steps do not count
                inner += [(each, 0) for each, _ in self._innermost(op.statements(1))]
            found += inner
        return found

    def _insert_prefetches(self, readers: Sequence[Statement], panel: _Panel, read: _Stream) -> None:
        """ahead = the panel's end;  then in each innermost step of the readers:  prefetch w[ahead]; ahead += pace"""
        if not (innermost := [each for each in read._innermost(readers) if each[0] not in self.streamed]):
            return
        steps = index.lift(sum(steps for _, steps in innermost))
        per_step = read._panel(innermost[0][0].statements())
        if per_step is None or at_share(steps, 1) * per_step.size < 2 * panel.size:
            return
        # Extents are mostly well below their bounds, which leaves fewer steps to share the work.
        least, usual = (math.ceil(panel.size / max(at_share(steps, n), 1) / self.line) for n in (1, USUAL_SHARE))
        if least > _MOST_LINES:
            return
        lines = min(usual, least + 2)
        wanted = scalar.minimum(index.ceildiv(panel.size, scalar.maximum(steps, 1)), lines * self.line)
        start, ahead = loop.variable(f"{self.name}_ahead", panel.first + self.distance * _pitch(panel, readers[0]))
        setting, pace = loop.variable(f"{self.name}_pace", wanted)
        insert_before(readers[0], *start, *setting)
        for reader, _ in innermost:
            wanted_lines = [scalar.load(self.name, [ahead + n * self.line], self.dtype) for n in range(lines)]
            advance = loop.store(ahead.buffer, (), ahead + pace)
            insert_before(reader.statements()[0], *map(loop.PrefetchOp.of, wanted_lines), advance)
