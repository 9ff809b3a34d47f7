"""Gathers the activations of a tile's rows into a patch, in the type and order that the dot product reads."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnx_strata.dialects import index, loop, scalar
from onnx_strata.dialects.dtypes import I32
from onnx_strata.dialects.expr import Dim, Expr, find, substitute
from onnx_strata.dialects.loop import ForOp, IfOp, Statement
from onnx_strata.dialects.settings import Settings
from onnx_strata.dialects.targets import Dot, Target
from onnx_strata.dialects.types import TensorType
from onnx_strata.passes.loop.merge_loops import joined
from onnx_strata.passes.loop.peel_borders import lowest
from onnx_strata.passes.loop.products import Product
from onnx_strata.passes.loop.rewriting import counted
from onnx_strata.passes.loop.tile import tiles, within_tile
from onnx_strata.passes.tensor.quantized.linear import split_offset

PATCH, _HELD = "patch", "held"
_MOST_UNROLLED = 16


def stored_form(product: Product, dot: Dot) -> tuple[Expr, Expr] | None:
    """(stored, offset) with x = stored + offset, where the dot product's type holds what is stored and the padding."""
    lowest_held, highest_held = dot.activations.limits
    for core, offset in (split_offset(product.x, lambda e: e.vars.isdisjoint(product.depth)), (product.x, None)):
        offset = scalar.zero(I32) if offset is None else offset
        parts = [core] if product.guard is index.TRUE else [core, -offset]
        low, high = min(part.lo for part in parts), max(part.hi for part in parts)
        if high - low <= highest_held - lowest_held:
            shift = max(lowest_held - low, 0) + min(highest_held - high, 0)
            return core + shift, offset - shift
    return None


def lies_in_place(product: Product, dot: Dot, stored: Expr, target: Target) -> bool:
    """Whether the dot product can read the input as it is. Only a large core has the registers for several runs."""
    *taps, run = product.depth
    whole = index.extent(run) % dot.depth == 0 and product.guard is index.TRUE and (not taps or target.cache > 0)
    return whole and not dot.reach and _is_run(scalar.cast(stored, dot.activations), run)


class Patch:
    """Rows of `length` elements. Where the input holds just those, they are read in place and nothing is gathered.

    A row in place is a run of elements for each step of the axes `taps`.
    """

    def __init__(
        self, product: Product, dot: Dot, form: tuple[Expr, Expr], height: int, settings: Settings, in_place: bool
    ) -> None:
        self.product, self.dot, self.height, self.settings = product, dot, height, settings
        self.value, self.padding = (scalar.cast(each, dot.activations) for each in (form[0], -form[1]))
        self.used = int(index.size(map(index.extent, product.depth)))
        self.in_place, self.taps = in_place, product.depth[:-1] if in_place else []
        self.runs = int(index.size(map(index.extent, self.taps)))
        self.length = self.runs * int(index.ceildiv(self.used // self.runs, dot.depth)) * dot.depth
        lanes, room = settings.machine.lanes, settings.machine.registers // 2
        self.held = dot.lanes == 1 < lanes and dot.activations.bits == 8 and height * self.length <= room * 4 * lanes
        """Whether the rows are short enough to stay in vector registers while all the columns pass."""
        self.interleaved = 0 < dot.reach < height * self.length * dot.activations.bits // 8

    def position(self, row: Dim, k: Dim) -> Expr:
        depth, k = self.dot.depth, index.lift(k)
        return (k // depth * self.height + row) * depth + k % depth if self.interleaved else row * self.length + k

    def element(self, row: Dim, k: Dim, place: dict[Expr, Expr]) -> Expr:
        """The load of an activation. `place` gives the axes of that row."""
        if self.held:
            return scalar.load(_HELD, [self.position(row, k)], self.dot.activations)
        return self._stored(row, k, place)

    def _stored(self, row: Dim, k: Dim, place: dict[Expr, Expr]) -> Expr:
        if self.in_place:
            return substitute([self.value], place | {self.product.depth[-1]: index.lift(k)})[0]
        return scalar.load(PATCH, [self.position(row, k)], self.dot.activations)

    def hold(self, places: Sequence[dict[Expr, Expr]]) -> list[Statement]:
        """Loads the rows once. The C compiler does that by itself only if the result is `restrict`."""
        own = TensorType.of(self.dot.activations, [self.height * self.length])
        body: list[Statement] = [loop.LocalOp.of(_HELD, own)]
        for row, place in enumerate(places):
            source = vector_load(self._stored(row, 0, place), self.length)
            args = (source, self.position(row, 0), index.lift(self.length))
            body.append(loop.StoreOp.of(scalar.vector_op("vwrite", args, _HELD, source.dtype)))
        return body

    def prepare(self) -> list[Statement]:
        """Clears the ends of the rows, which meet weights of zero."""

        def row(r: Expr) -> list[Statement]:
            return counted("k", self.length - self.used, lambda k: [self._store(r, self.used + k, nothing)], "serial")

        nothing = scalar.zero(self.dot.activations)
        return counted("u", self.height, row, "serial") if self.length > self.used else []

    def gather(self, row: Dim, place: dict[Expr, Expr]) -> list[Statement]:
        """A row that touches no padding takes a path without tests."""
        value, padding, guard = substitute([self.value, self.padding, self.product.guard], place)
        axes = self.product.depth
        if guard is index.TRUE:
            return self._loops(row, axes, value, padding, guard)
        tested = self._loops(row, axes, value, padding, guard)
        margins = [lowest(test.args[0], set(axes)) if test.op == "nonneg" else None for test in scalar.conjuncts(guard)]
        inside = scalar.all_of(margin is not None and margin >= 0 for margin in margins)
        if inside is index.FALSE or self.settings.compact:
            return tested
        return [IfOp.of(inside, self._loops(row, axes, value, padding, index.TRUE), tested)]

    def _loops(self, row: Dim, axes: Sequence[Expr], value: Expr, padding: Expr, guard: Expr) -> list[Statement]:
        *outer, run = axes
        while outer and (values := joined(outer[-1], run, [value, guard])) is not None:
            value, guard = substitute([value, guard], values)
            run = values[run]
            outer.pop()
        start = index.flatten(outer, [index.extent(axis) for axis in outer]) * index.extent(run)
        if run in guard.vars:
            body = self._run(row, start, run, scalar.masked(value, guard, padding))
        else:
            body = self._run(row, start, run, value)
            body = body if guard is index.TRUE else [IfOp.of(guard, body, self._run(row, start, run, padding))]
        short = self.used <= _MOST_UNROLLED * (16 if self._moves(value, run) else self.settings.machine.lanes)
        return loop.nest(outer, body, "serial", short and guard is index.TRUE and self._unrolls)

    @property
    def _unrolls(self) -> bool:
        return not self.settings.compact and not self.settings.machine.portable

    def _moves(self, value: Expr, run: Expr) -> bool:
        return self.settings.machine.lanes > 1 and not self.interleaved and _is_run(value, run)

    def _store(self, row: Dim, k: Dim, value: Expr) -> Statement:
        return loop.StoreOp.of(scalar.write(PATCH, [self.position(row, k)], value))

    def _run(self, row: Dim, start: Expr, run: Expr, value: Expr) -> list[Statement]:
        """Stores `value` for each step of the innermost axis."""
        count, lanes = int(index.extent(run)), self.settings.machine.lanes

        def at(k: Expr) -> list[Statement]:
            return [self._store(row, start + k, substitute([value], {run: k})[0])]

        if self._moves(value, run):
            return _moved(PATCH, self.position(row, start), run, value)
        if lanes > 1 and count > 2:
            return _in_vectors(run, lanes, at)
        return unrolled(run.attr, count, 2 * self.dot.depth if self._unrolls else 1, at)


def copied_run(buffer: str, start: Dim, run: Expr, value: Expr, target: Target) -> list[Statement]:
    """buffer[start + run] = value, for each step of `run`."""

    def at(k: Expr) -> list[Statement]:
        return [loop.StoreOp.of(scalar.write(buffer, [start + k], substitute([value], {run: k})[0]))]

    if _is_run(value, run):
        return _moved(buffer, start, run, value)
    contiguous = all(index.stride(load.args[0], run) in (0, 1) for load in find([value], "load"))
    if contiguous and run.hi > 1:
        return _in_vectors(run, target.lanes, at)
    return unrolled(run.attr, int(index.extent(run)), 4, at)


def _moved(buffer: str, start: Dim, run: Expr, load: Expr) -> list[Statement]:
    source = vector_load(substitute([load], {run: index.ZERO})[0], count := int(index.extent(run)))
    args = (source, index.lift(start), index.lift(count))
    return [loop.StoreOp.of(scalar.vector_op("vwrite", args, buffer, source.dtype))]


def _in_vectors(run: Expr, lanes: int, body: Callable[[Expr], list[Statement]]) -> list[Statement]:
    return tiles(run, 4 * lanes, lanes, "v", lambda k, inner: within_tile(inner, body(k)))


def _is_run(value: Expr, axis: Expr) -> bool:
    return value.op == "load" and value.args[-1] is index.TRUE and index.stride(value.args[0], axis) == 1


def vector_load(first: Expr, count: int) -> Expr:
    """The element that `first` loads, and those after it."""
    return scalar.vector_op(
        "vload", (first.args[0], index.lift(count), index.TRUE), first.attr, first.dtype.vector(count)
    )


def unrolled(name: str, count: int, most: int, body: Callable[[Expr], list[Statement]]) -> list[Statement]:
    """Loops of `count` steps in all, with `most` steps to a turn, or up to twice as many if that is all of them."""
    size = (
        count if count <= 2 * most > 2 else next((n for n in (most, most - 1, most + 1) if n and count % n == 0), most)
    )

    def turn(start: Dim, steps: int) -> list[Statement]:
        if steps <= 1:
            return body(index.lift(start)) if steps else []
        step = index.var(f"{name}u", steps)
        return [ForOp.of(step, body(start + step), "serial", unroll=True)]

    return counted(name, count // size, lambda n: turn(n * size, size), "serial") + turn(
        count // size * size, count % size
    )
