"""Loops, for formulas."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from xdsl.ir import Block

from onnx_strata.dialects import index, scalar
from onnx_strata.dialects.core import ReturnOp
from onnx_strata.dialects.diagnostics import CompileError, Status
from onnx_strata.dialects.dtypes import BOOL, I64
from onnx_strata.dialects.expr import Dim, Expr, to_dim
from onnx_strata.dialects.tensor import LoopOp
from onnx_strata.dialects.types import SequenceType, TensorType, dims_of
from onnx_strata.passes.formulas.builder import current
from onnx_strata.passes.formulas.containers import Listed
from onnx_strata.passes.formulas.counters import Counter, Place, count_runs
from onnx_strata.passes.formulas.intervals import ENDLESS
from onnx_strata.passes.formulas.joins import conformed, is_local, join, returned_parts
from onnx_strata.passes.formulas.language import (
    Tensor,
    Value,
    clamp,
    compute,
    equal,
    full,
    maximum,
    minimum,
    require,
    shape_tensor,
    undefined,
    update,
)
from onnx_strata.passes.formulas.values import argument, assemble

Body: TypeAlias = Callable[..., tuple[Sequence[Value], Sequence[Tensor]]]
"""Takes the step and the carried values. Gives those for the next step, and tensors to stack."""

_MOST_WIDENINGS = 8


class _Run(NamedTuple):
    """One tracing of a loop's body."""

    block: Block
    step: Expr
    given: Sequence[Value]
    carried: Sequence[Value]
    stacked: Sequence[Tensor]
    inner: set[Expr]
    """The symbols that have no value outside the loop."""


class _Loop:
    """Finds types that hold the carried values in every run, and emits the loop.

    With `conditional`, the first carried value says whether to go on.
    """

    def __init__(self, trips: Expr, initial: Sequence[Value], body: Body, conditional: bool, insertions: int) -> None:
        self.builder, self.initial, self.body = current(), initial, body
        self.trips, self.conditional, self.insertions = trips, conditional, insertions
        self.runs = trips.hi if trips.hi < ENDLESS else min(trips.hi, max(self.builder.interval(trips).hi, 0))
        """The most runs that the trips and the condition allow."""
        self.insertion_runs = trips.hi
        """Those that a sequence gets room for."""
        self.counters: dict[int, Counter] = {}
        """By their positions among the carried values."""
        self._start(trips.hi)

    def _start(self, bound: float) -> None:
        self.bound, self.needs_count = bound, False
        self.defined: dict[Expr, float] = {}
        """The extents that change from run to run, and by how much each was seen to grow."""
        self.types = [value.type for value in self.initial]

    def trace(self) -> _Run:
        builder, block = self.builder, Block()
        mark = builder.mark()
        step = builder.symbol(0, max(self.bound - 1, 0))
        with builder.inside(block, step):
            given = [argument(builder, own) for own in self.types]
            self._note_counters(given, self.runs - 1)
            carried, stacked = self.body(step, *given)
        return _Run(block, step, given, carried, stacked, builder.symbols_since(mark) | set(self.defined))

    def _note_counters(self, values: Sequence[Value], runs: float) -> None:
        if runs < ENDLESS:
            self.builder.ranges |= {values[n].value: each.up_to(int(runs)) for n, each in self.counters.items()}

    def counted(self) -> _Run:
        """The settled body. If something in it needs a bound, it is traced again with those that its counters give."""
        if not self.conditional:
            return self.settle()
        with self.builder.probe():
            run = self.settle()
        extents = [*dims_of(self.types), *_dims_in(run.block)]
        is_open = math.isinf(max([self.bound, *map(index.largest, extents)]))
        if not (is_open or self.needs_count):
            return run
        with self.builder.inside(run.block):
            count = count_runs(run.carried[0].item(), run.step, self._numbers(run))
        self.runs = min(self.runs, count.runs)
        self.insertion_runs = self.runs if count.is_reached else self.insertion_runs
        self.counters = {n: count.counters[x.value] for n, x in _scalars(run.given) if x.value in count.counters}
        if not is_open and self.runs == self.trips.hi:
            return run
        run.block.drop_all_references()
        self._start(self.runs)
        return self.settle()

    def _numbers(self, run: _Run) -> dict[Place, tuple[Expr, Expr]]:
        """The first and the next value of each carried scalar, and of each carried extent that changes."""
        numbers: dict[Place, tuple[Expr, Expr]] = {}
        for first, given, new in zip(self.initial, run.given, run.carried):
            if all(isinstance(x, Tensor) for x in (first, given, new)):
                extents = zip(*(map(index.lift, x.shape) for x in (given, first, new)))
                numbers |= {n: (start, following) for n, start, following in extents if n in self.defined}
        return numbers | {x.value: (self.initial[n].item(), run.carried[n].item()) for n, x in _scalars(run.given)}

    def settle(self) -> _Run:
        """Traces the body until the types that it gives are those that it takes."""
        for _ in range(_MOST_WIDENINGS):
            run, before = self.trace(), (self.types, self.bound)
            self.types = [self._widened(*each, run.inner) for each in zip(self.types, run.given, run.carried)]
            if run.stacked or any(is_local(n, {run.step}) and index.largest(n) >= ENDLESS for n in _dims_in(run.block)):
                self.bound = self._limit(self.trips.hi, self.runs, "the number of the loop's runs")
            if before == (self.types, self.bound):
                return run
            run.block.drop_all_references()
        raise CompileError("the shapes of the values that the loop carries do not settle")

    def _limit(self, own: float, found: float, what: str) -> float:
        self.needs_count = True
        limit = self.builder.limit(own, found=found)
        if math.isinf(limit) and self.builder.needs_bounds:
            causes = [self.trips, *(value.flat(0) for value in self.initial[: self.conditional])]
            raise self.builder.unbounded(causes, what)
        return limit

    def _widened(self, own: Any, given: Value, returned: Value, inner: set[Expr]) -> Any:
        joined = join(own, returned.type, inner, self._extent)
        grows = isinstance(joined, SequenceType) and returned is not given and not isinstance(returned, Listed)
        self.needs_count |= grows
        if isinstance(joined, SequenceType) and grows and self.insertion_runs < ENDLESS:
            start = max(value.type.capacity for value in self.initial if isinstance(value.type, SequenceType))
            inserted = self.insertions * int(self.insertion_runs)
            return SequenceType.of(joined.element, max(joined.capacity, start + inserted))
        return joined

    def _extent(self, old: Expr, new: Expr) -> Expr:
        """Steady growth is bounded by the number of runs, and any other by the options."""
        lo, hi, growth = old.lo if new.lo >= old.lo else 0, old.hi, max(new.hi - old.hi, 0)
        what = "a value that grows in the loop"
        if growth and old not in self.defined:
            hi = self._limit(old.hi + growth * self.trips.hi, old.hi + growth * self.runs, what)
        elif growth > self.defined.get(old, 0):
            hi, growth = self._limit(math.inf, math.inf, what), math.inf
        if old in self.defined and (lo, max(hi, old.hi)) == (old.lo, old.hi):
            return old
        symbol = self.builder.symbol(lo, max(hi, old.hi), [self.trips])
        self.defined[symbol] = max(growth, self.defined.get(old, 0))
        return symbol

    def emit(self) -> tuple[list[Value], list[Tensor]]:
        builder, run = self.builder, self.counted()
        conditional = self.conditional and run.carried[0].item() is not index.TRUE
        initial = [part for value, own in zip(self.initial, self.types) for part in conformed(value, own)]
        returned = returned_parts(run.block, run.carried, self.types)
        trips = self.trips
        if self.conditional and not conditional:  # only the first test can fail
            trips = scalar.select(self.initial[0].item(), trips, 0)
        exact = not conditional and not trips.reads and trips.hi <= self.bound
        stacks = [_Stack(x, to_dim(trips) if exact else self.bound, run.inner) for x in run.stacked]
        for stack in stacks:
            initial += stack.start()
            with builder.inside(run.block):
                returned += stack.push(run.step, [argument(builder, x.type) for x in initial[len(returned) :]])
        run.block.add_op(ReturnOp([part.value for part in returned]))
        done = builder.symbol(0, self.bound, [trips])
        defined = [symbol for symbol in self.defined if symbol in dims_of(self.types)]
        limit = trips if math.isinf(self.bound) else minimum(trips, int(self.bound))
        op = LoopOp.of(limit, run.step, done, [x.value for x in initial], run.block, conditional, defined)
        parts = map(Tensor, builder.emit(op).results)
        final = [assemble(own, parts) for own in self.types]
        self._note_counters(final, self.runs)
        if trips.hi > self.bound or trips.hi == scalar.INDEX_LIMIT:
            ended = (done >= trips) & (done < scalar.INDEX_LIMIT) | (~final[0].item() if conditional else False)
            require(ended, f"the loop runs more than {self.bound} times{builder.origin(self.bound)}", Status.BOUND)
        return final, [stack.finish(to_dim(trips) if exact else done, parts) for stack in stacks]


def _dims_in(block: Block) -> list[Dim]:
    return dims_of(own for op in block.walk() for own in op.result_types)


def _scalars(values: Sequence[Value]) -> list[tuple[int, Tensor]]:
    """The tensors that hold one real number, with their positions."""
    tensors = [(n, x) for n, x in enumerate(values) if isinstance(x, Tensor) and x.size == 1]
    return [(n, x) for n, x in tensors if x.dtype.is_integer or x.dtype.is_float]


class _Stack:
    """Gathers a tensor from each run. Where its shape is known only inside the loop, the shape is carried too."""

    def __init__(self, x: Tensor, rows: Any, inner: set[Expr]) -> None:
        self.x, self.local = x, [d for d, n in enumerate(x.shape) if is_local(n, inner)]
        self.rows = index.symbol("runs") if rows == math.inf else rows
        self.room = [index.largest(n) if d in self.local else n for d, n in enumerate(x.shape)]

    def start(self) -> list[Tensor]:
        buffer = undefined(TensorType.of(self.x.dtype, [self.rows, *self.room]))
        return [buffer, full([self.x.rank], 0, I64)] if self.local else [buffer]

    def push(self, step: Expr, held: Sequence[Tensor]) -> list[Tensor]:
        buffer = update(held[0], self.x.shape, lambda *i: ([step, *i], self.x.at(*i)))
        if not self.local:
            return [buffer]
        same = scalar.all_of(equal(held[1].at(d), self.x.shape[d]) for d in self.local)
        require(equal(step, 0) | same, "a scan output changes its shape from run to run")
        return [buffer, shape_tensor(self.x.shape)]

    def finish(self, count: Dim, parts: Any) -> Tensor:
        buffer, shape = next(parts), next(parts) if self.local else None
        extents = [clamp(shape.index_at(d), 0, n) if shape and d in self.local else n for d, n in enumerate(self.room)]
        return buffer if buffer.shape == (count, *extents) else compute([count, *extents], buffer.at)


def repeat(
    trips: Dim, carried: Sequence[Value], body: Body, condition: Expr | None = None, insertions: int = 0
) -> tuple[list[Value], list[Tensor]]:
    """Runs `body(step, *carried)` `trips` times. Gives the last carried values, and the stacks with a leading axis.

    With a `condition` for the first run, the body gives that for the next as a further first value, a bool of one
    element. `insertions` is how many tensors one run may add to a sequence.
    """
    limit = maximum(trips, 0)
    if condition is None:
        return _Loop(limit, carried, body, False, insertions).emit()

    def tested(step: Expr, _: Tensor, *values: Value) -> tuple[Sequence[Value], Sequence[Tensor]]:
        (going, *following), stacked = body(step, *values)
        return [full((), going.item(), BOOL), *following], stacked

    final, stacked = _Loop(limit, [full((), condition, BOOL), *carried], tested, True, insertions).emit()
    return final[1:], stacked
