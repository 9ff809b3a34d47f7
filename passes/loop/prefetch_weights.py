"""The `prefetch-weights` pass."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp

from onnx_strata.dialects import index, loop, scalar
from onnx_strata.dialects.dtypes import INDEX, STRING
from onnx_strata.dialects.expr import Dim, Expr, find
from onnx_strata.dialects.loop import ForOp, Statement
from onnx_strata.dialects.settings import Settings
from onnx_strata.dialects.types import TensorType
from onnx_strata.passes.base import Pass, insert_before
from onnx_strata.passes.loop.peel_borders import lowest
from onnx_strata.passes.loop.rewriting import counters_of
from onnx_strata.passes.register_tiles import at_share

_LINE = 64
_SMALLEST = 16 << 10
"""Bytes of weights below which a kernel is left alone."""
_MOST_LINES = 8
"""Per step."""


@dataclass(frozen=True)
class PrefetchWeights(Pass):
    """Fetches the next panel of weights, a little at each step, while the tiles of a product reuse the present one.

    After a kernel's last panel come the next kernel's weights. Weights that about fit the cache are left alone.
    """

    name = "prefetch-weights"
    levels = ("loop",)

    def run(self, module: ModuleOp) -> None:
        cache, statements = Settings.of(module).machine.cache, list(loop.descend(loop.program_of(module).statements()))
        sizes = {op.buffer: op.constant.array.nbytes for op in statements if isinstance(op, loop.WeightOp)}
        if not cache or sum(sizes.values()) <= 2 * cache:
            return
        given = {op.callee: op.buffers for op in statements if isinstance(op, loop.CallOp)}
        for kernel in loop.kernels_of(module):
            pairs = zip(kernel.parameters, given.get(kernel.symbol, ()))
            large = [p for p, buffer in pairs if sizes.get(buffer, 0) >= _SMALLEST and p.type.dtype is not STRING]
            if not any(isinstance(op, loop.PrefetchOp) for op in loop.descend(kernel.statements())):
                for parameter in large:
                    _Stream(parameter, cache).mark(kernel.statements())


class _Stream:
    """One buffer of weights, which a kernel goes through from first to last."""

    def __init__(self, parameter: loop.Parameter, cache: int) -> None:
        self.name, self.dtype = parameter.name, parameter.type.dtype
        self.line, self.room = (8 * size // self.dtype.bits for size in (_LINE, cache // 4))

    def _loads(self, statements: Sequence[Statement]) -> list[Expr]:
        return [load for load in find(loop.expressions_in(statements), "vload") if load.attr == self.name]

    def _range(self, statements: Sequence[Statement]) -> tuple[Expr, Expr] | None:
        """From the first element that they read, to past the last."""
        counters, loads = counters_of(statements), self._loads(statements)
        starts = [lowest(load.args[0], counters) for load in loads]
        ends = [lowest(-load.args[0] - load.dtype.lanes, counters) for load in loads]
        if any(each is None or each.reads for each in starts + ends):
            return None
        first, end = (min((e for e in each if e is not None), key=lambda e: e.lo) for each in (starts, ends))
        return (first, -end) if (first + end).op == "const" else None

    def mark(self, statements: Sequence[Statement]) -> bool:
        """Finds the blocks that read one panel several times. True if there are any."""
        readers = [op for op in statements if op.regions and self._loads([op])]
        whole = self._range(readers) if readers else None
        reused = whole is not None and self._reuses(readers)
        if not (reused and whole and int(whole[1] - whole[0]) <= self.room):
            blocks = [op.statements(n) for op in readers for n in range(len(op.regions))]
            if [block for block in blocks if self._readers(block) and self.mark(block)]:
                return True
        if reused and whole:
            self._install(readers, *whole)
        return reused

    def _reuses(self, readers: Sequence[Statement]) -> bool:
        starts = [found[0] for op in readers if (found := self._range([op]))]
        return len(set(starts)) < len(starts) or any(
            isinstance(op, ForOp)
            and not (op.unroll or op.kind == "threads")
            and index.largest(op.extent) > 1
            and all(op.var not in load.vars for load in self._loads([op]))
            for op in readers
        )

    def _readers(self, statements: Sequence[Statement]) -> list[tuple[ForOp, Dim]]:
        """The innermost loops that read it and are not unrolled, each with the steps that it takes in all."""
        found: list[tuple[ForOp, Dim]] = []
        for op in statements:
            if op.regions and self._loads([op]):
                inner = self._readers(op.statements())
                if isinstance(op, ForOp) and op.kind != "threads":
                    inner = [(each, (index.largest(n) if op.var in index.lift(n).vars else n)) for each, n in inner]
                    own = [] if op.unroll or op.extent == 1 else [(op, op.extent)]
                    inner = [(each, n * op.extent) for each, n in inner] or own
                elif len(op.regions) > 1:
                    inner += [(each, 0) for each, _ in self._readers(op.statements(1))]
                found += inner
        return found

    def _install(self, statements: Sequence[Statement], first: Expr, end: Expr) -> None:
        readers, size = self._readers(statements), int(end - first)
        steps = index.lift(sum(steps for _, steps in readers))
        # Extents are mostly well below their bounds, which leaves fewer steps to share the work.
        least, lines = (math.ceil(size / max(at_share(steps, share), 1) / self.line) for share in (1, 1 / 4))
        step = self._range(readers[0][0].statements()) if readers else None
        if step is None or least > _MOST_LINES or at_share(steps, 1) * int(step[1] - step[0]) < 2 * size:
            return
        lines = min(lines, least + 2)
        names = [f"{self.name}_ahead", f"{self.name}_pace"]
        ahead, pace = (scalar.load(name, (), INDEX) for name in names)
        wanted = scalar.apply("min", index.ceildiv(size, scalar.apply("max", steps, 1)), lines * self.line)
        for name, value in zip(names, (end, wanted)):
            declaration = loop.LocalOp.of(name, TensorType.of(INDEX, ()))
            insert_before(statements[0], declaration, loop.StoreOp.of(scalar.write(name, (), value)))
        for reader, _ in readers:
            fetches = [
                loop.PrefetchOp.of(scalar.load(self.name, [ahead + n * self.line], self.dtype)) for n in range(lines)
            ]
            insert_before(reader.statements()[0], *fetches, loop.StoreOp.of(scalar.write(names[0], (), ahead + pace)))
