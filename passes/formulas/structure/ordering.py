"""Operators that sort. A heap serves them all: it takes O(n log n) on any data, and needs no recursion."""

from __future__ import annotations

from collections.abc import Callable

from onnx_strata.dialects import index, scalar
from onnx_strata.dialects.diagnostics import Status
from onnx_strata.dialects.dtypes import BOOL, F32, I32, I64, INDEX, U8
from onnx_strata.dialects.expr import Dim, Expr
from onnx_strata.passes.formulas.builder import current
from onnx_strata.passes.formulas.language import (
    Tensor,
    cast,
    clamp,
    compute,
    equal,
    full,
    inserted,
    is_nan,
    maximum,
    minimum,
    replaced,
    require,
    size,
    unflatten,
    where,
)
from onnx_strata.passes.formulas.operands import axis_of, chosen, item_of, require_shape
from onnx_strata.passes.formulas.registry import lowers
from onnx_strata.passes.formulas.routine import Routine
from onnx_strata.passes.formulas.structure.indexing import scatter
from onnx_strata.passes.formulas.structure.selection import components, counted, true_positions


class Heap:
    """Positions in a routine's array, of which the first comes last in the order `before`.

    `before(a, b)` may add statements to the routine, so each call stands where its answer is used.
    """

    def __init__(self, r: Routine, capacity: Dim, before: Callable[[Expr, Expr], Expr]) -> None:
        self._r, self._before = r, before
        self.items = r.array(I32, [capacity])

    def __getitem__(self, slot: Dim) -> Expr:
        return cast(self.items[slot], INDEX)

    def sift(self, slot: Dim, item: Expr, count: Dim) -> None:
        """Puts an item into a slot, and sinks it to its place among the first `count`."""
        r = self._r
        item, hole, sinking = r.let(item), r.variable(slot), r.variable(True)
        with r.repeat(sinking.get & (2 * hole.get + 1 < count)):
            child = r.variable(2 * hole.get + 1)
            with r.when(child.get + 1 < count):
                child.set(child.get + where(self._before(r.let(self[child.get]), r.let(self[child.get + 1])), 1, 0))
            sinking.set(self._before(item, r.let(self[child.get])))
            with r.when(sinking.get):
                self.items[hole.get] = self.items[child.get]
                hole.set(child.get)
        self.items[hole.get] = item

    def arrange(self, count: Dim) -> None:
        """Makes a heap of the first `count` items."""
        parents = minimum(count, self.items.shape[0]) // 2
        for k in self._r.range(parents):
            self.sift(parents - 1 - k, self[parents - 1 - k], count)

    def pop(self, count: Dim) -> Expr:
        """Takes the first of `count` items out of the heap, and leaves it in the slot that becomes free."""
        top = self._r.let(self[0])
        self.sift(0, self[count - 1], count - 1)
        self.items[count - 1] = top
        return top

    def sort(self, count: Dim, among: Dim) -> None:
        """Leaves the `count` positions below `among` that come first, in order. It takes O(among log count)."""
        r = self._r
        for k in r.range(count):
            self.items[k] = k
        self.arrange(count)
        for k in r.range(where(index.lift(count) > 0, among - count, 0)):
            with r.when(self._before(count + k, r.let(self[0]))):
                self.sift(0, count + k, count)
        for k in r.range(count):
            self.pop(count - k)


def _less(a: Expr, b: Expr) -> Expr:
    """An order of all values: NaN is above every number."""
    a, b = (cast(a, U8), cast(b, U8)) if a.dtype is BOOL else (a, b)
    return (a < b) | (is_nan(b) & ~is_nan(a)) if a.dtype.is_float else a < b


def _ranking(value: Callable[[Expr], Expr], descending: bool) -> Callable[[Expr, Expr], Expr]:
    """Orders positions by their values, and those of equal values from the lowest."""

    def before(a: Expr, b: Expr) -> Expr:
        u, v = (value(b), value(a)) if descending else (value(a), value(b))
        return _less(u, v) | ((a < b) & ~_less(v, u))

    return before


@lowers("TopK")
def top_k(x: Tensor, k: Tensor | int, *, axis: int, largest: int = 1, sorted: int = 1) -> list[Tensor]:
    """The results are always in order, which `sorted` = 0 allows. NaN is above every number."""
    d = axis_of(axis, x.rank)
    n, asked = x.shape[d], item_of(k, INDEX)
    require((asked >= 0) & (asked <= n), f"k must be from 0 to {n}, the extent of axis {d}")
    count, r = current().extent(clamp(asked, 0, n)), Routine()
    y = r.array(I64, replaced(x.shape, d, count))
    for line in r.ranges(replaced(x.shape, d)):
        heap = Heap(r, count, _ranking(lambda i: x[inserted(line, d, i)], bool(largest)))
        heap.sort(count, n)
        for j in r.range(count):
            y[inserted(line, d, j)] = heap[j]
    (places,) = r.finish(y)
    return [compute(places.shape, lambda *i: x[replaced(i, d, places.at(*i))]), places]


def _sort_slices(x: Tensor, d: int) -> list[Tensor]:
    """The slices along an axis in lexicographic order, and for each slice the first one that equals it."""
    n, r = x.shape[d], Routine()
    others = replaced(x.shape, d)

    def compare(a: Expr, b: Expr) -> Expr:
        sign, k = r.variable(0), r.variable(0)
        with r.repeat(equal(sign.get, 0) & (k.get < size(others))):
            i = unflatten(k.get, others)
            for u, v in zip(*(components(x[inserted(i, d, which)]) for which in (a, b))):
                sign.set(where(equal(sign.get, 0), where(_less(u, v), -1, where(_less(v, u), 1, 0)), sign.get))
            k.set(k.get + 1)
        return sign.get

    heap = Heap(r, n, lambda a, b: compare(a, b) < where(a < b, 1, 0))
    heap.sort(n, n)
    leaders, leader = r.array(I32, [n]), r.variable(heap[0])
    for j in r.range(n):
        leader.set(where(equal(compare(leader.get, r.let(heap[j])), 0), leader.get, heap[j]))
        leaders[heap[j]] = leader.get
    return r.finish(heap.items, leaders)


@lowers("Unique")
def unique(x: Tensor, *, axis: int | None, sorted: int) -> list[Tensor]:
    """As in NumPy, all NaNs are one value, the last."""
    x = x.reshape(x.size) if axis is None else x
    d = axis_of(axis or 0, x.rank)
    n = x.shape[d]
    order, leaders = _sort_slices(x, d)
    order = order if sorted else compute([n], lambda j: cast(j, I32))
    starts = true_positions(compute([n], lambda j: equal(leaders[order.at(j)], order.at(j))))
    firsts = compute(starts.shape, lambda k: cast(order[starts.at(k)], I64))
    slots = scatter(full([n], 0, I64), compute(firsts.shape, lambda k: k), lambda k: [firsts.at(k)])
    inverse = compute([n], lambda j: slots[leaders.at(j)])
    counts = scatter(full(firsts.shape, 0, I64), full([n], 1, I64), lambda j: [inverse.at(j)], "add")
    y = compute(replaced(x.shape, d, *firsts.shape), lambda *i: x[replaced(i, d, firsts.at(i[d]))])
    return [y, firsts, inverse, counts]


def _corners(boxes: Tensor, center_point_box: int) -> list[Tensor]:
    """The lowest and the highest coordinate of each box, along its two axes."""

    def corner(formula: Callable[[Expr, Expr], Expr]) -> Tensor:
        return compute([*boxes.shape[:2], 2], lambda b, i, d: formula(boxes.at(b, i, d), boxes.at(b, i, d + 2)))

    if chosen("center_point_box", center_point_box, {0: False, 1: True}):
        return [corner(lambda centre, size: centre - size / 2), corner(lambda centre, size: centre + size / 2)]
    return [corner(minimum), corner(maximum)]


def _overlap(low: Tensor, high: Tensor, batch: Expr, i: Expr, j: Expr) -> Expr:
    """The intersection of two boxes over their union, or zero where they share no area."""

    def shared(a: Expr, b: Expr) -> Expr:
        first, second = (
            maximum(minimum(high[batch, a, d], high[batch, b, d]) - maximum(low[batch, a, d], low[batch, b, d]), 0)
            for d in (0, 1)
        )
        return first * second

    both = shared(i, j)
    return where(both > 0, both / (shared(i, i) + shared(j, j) - both), 0)


@lowers("NonMaxSuppression")
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None,
    iou: Tensor | None,
    floor: Tensor | None,
    *,
    center_point_box: int,
) -> Tensor:
    """A score must be above its threshold. Boxes leave the heap best first, and only until enough are kept."""
    require(scores.rank == 3, f"the scores are {scores}, and must have three axes")
    batches, classes, n = scores.shape
    require_shape(boxes, [batches, n, 4], "the boxes operand")
    quota = clamp(0 if most is None else item_of(most, INDEX), 0, n)
    allowed = scalar.zero(F32) if iou is None else iou.item()
    require((allowed >= 0) & (allowed <= 1), "iou_threshold must be from 0 to 1", Status.VALUE)
    (low, high), capacity = _corners(boxes, center_point_box), batches * classes * (n if quota.reads else quota)
    r = Routine()
    kept, total, count = r.array(I32, [capacity, 3]), r.array(I32, []), r.variable(0)
    for batch, kind in r.ranges([batches, classes]):
        better = _ranking(lambda i: scores[batch, kind, i], descending=True)
        heap, waiting, first = Heap(r, n, lambda a, b: better(b, a)), r.variable(0), r.let(count.get)
        for i in r.range(n):
            with r.when(index.TRUE if floor is None else scores.at(batch, kind, i) > floor.item()):
                heap.items[waiting.get] = i
                waiting.set(waiting.get + 1)
        heap.arrange(waiting.get)
        with r.repeat((waiting.get > 0) & (count.get - first < quota)):
            box, rival = heap.pop(waiting.get), r.variable(first)
            waiting.set(waiting.get - 1)
            with r.repeat((rival.get < count.get) & ~(_overlap(low, high, batch, box, kept[rival.get, 2]) > allowed)):
                rival.set(rival.get + 1)
            with r.when(equal(rival.get, count.get)):
                for column, value in enumerate((batch, kind, box)):
                    kept[count.get, column] = value
                count.set(count.get + 1)
    total[()] = count.get
    rows, found = r.finish(kept, total)
    return compute([counted(found, capacity), 3], lambda k, column: cast(rows.at(k, column), I64))
