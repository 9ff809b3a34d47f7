"""The `use-winograd` pass. The kernel that it builds is:

for each block of patches:
    factors[point, patch, channel] = the transform of each patch of the input
    for each panel of columns:
        products[point, patch, column] = the sum over channels of factors * transformed weights
        the result = the epilogue of each patch's products, transformed back
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from onnx_strata.dialects import index, loop, scalar
from onnx_strata.dialects.dtypes import F32
from onnx_strata.dialects.expr import Dim, Expr, substitute, to_dim
from onnx_strata.dialects.loop import ForOp, IfOp, Statement
from onnx_strata.dialects.settings import Settings
from onnx_strata.dialects.types import TensorType
from onnx_strata.passes.base import Pass
from onnx_strata.passes.loop.building import counted, one_vector
from onnx_strata.passes.loop.products import Product, Replacement, replace_products
from onnx_strata.passes.loop.winograd.plan import Plan, choose_plan, find_windows, patch_counts
from onnx_strata.passes.loop.winograd.transforms import Filter, transformed_weights

_WEIGHTS, _FACTORS, _PRODUCTS = "panels", "factors", "products"
_SKEW = 16
"""Elements between the planes of a scratch buffer, so that a patch's points fall into different sets of the cache."""


@dataclass(frozen=True)
class UseWinograd(Pass):
    """Computes a float convolution of stride 1 from up to four times fewer multiplications, where that is faster.

    A block of patches of the input is transformed, multiplied by transformed weights at each point, and transformed
    back. An `exact` kernel stays as it is, and `--strict-float`, `--ram-limit` and `--optimize=size` turn it off.
    """

    name = "use-winograd"
    levels = ("loop",)

    def run(self, module: ModuleOp) -> None:
        settings = Settings.of(module)
        target, stored = settings.machine, loop.ops_in(loop.program_of(module).statements(), loop.WeightOp)
        if settings.strict_float or settings.compact or settings.ram_limit is not None or not target.cache:
            return
        resident = sum(op.constant.array.nbytes for op in stored) <= target.cache

        def rule(product: Product) -> Replacement | None:
            windows = [] if product.exact else find_windows(product)
            if not windows or (plan := choose_plan(product, windows, settings, resident)) is None:
                return None
            weights = product.evaluate(product.weight, product.depth)[0]
            return _Kernel(product, windows, plan, target.lanes).build(weights) if np.isfinite(weights).all() else None

        replace_products(module, F32, rule)


class _Step(NamedTuple):
    """A linear map along one axis of a patch, from `before` elements to `after`."""

    apply: Callable[[Sequence[Expr]], list[Expr]]
    before: int
    after: int


def _transform(steps: Sequence[_Step], source: Callable[[list[Expr]], Expr]) -> tuple[list[Statement], str]:
    """Applies the steps to the axes in turn. `source` gives the element at a place, and the result is in a local."""
    shape, statements, name = [step.before for step in steps], list[Statement](), ""
    for axis, (apply, before, after) in enumerate(steps):
        shape[axis], name = after, f"stage{axis}"
        others = [index.var(f"q{n}", extent) for n, extent in enumerate(shape) if n != axis]
        places = [[*others[:axis], index.lift(n), *others[axis:]] for n in range(max(before, after))]
        body = [loop.local("line", F32, [before])]
        body += [loop.store("line", [n], source(places[n])) for n in range(before)]
        results = apply([scalar.load("line", [n], F32) for n in range(before)])
        body += [loop.store(name, place, value) for place, value in zip(places, results)]
        lines = loop.nest(
            others or [index.var("once", 1)], body, "serial", unroll=True
        )  # a loop is the scope of `line`
        statements += [loop.local(name, F32, shape), *lines]
        source = partial(scalar.load, name, dtype=F32)
    return statements, name


class _Kernel:
    def __init__(self, product: Product, windows: Sequence[tuple[Expr, Expr]], plan: Plan, lanes: int) -> None:
        self.product, self.windows, self.plan, self.lanes = product, windows, plan, lanes
        self.filters: Sequence[Filter] = plan.filters
        self.counts = patch_counts(product, windows, plan.filters)
        self.channels, self.columns = (int(index.extent(axis)) for axis in (product.depth[-1], product.column))
        self.points = math.prod(each.points for each in plan.filters)
        self.planes = {_FACTORS: plan.block * self.channels + _SKEW, _PRODUCTS: plan.block * plan.width + _SKEW}
        """The elements that each scratch buffer has for each point."""

    def build(self, weights: Any) -> Replacement:
        plan, patches = self.plan, index.size(self.counts)
        panels = math.ceil(self.columns / plan.width)

        def block(number: Expr) -> list[Statement]:
            first = number * plan.block
            count = to_dim(scalar.minimum(patches - first, plan.block))
            tiles = index.ceildiv(count, plan.height)

            def panel(n: Expr) -> list[Statement]:
                body = counted("point", self.points, lambda point: self._multiply(n, point, tiles))
                return body + counted("patch", count, lambda t: self._gather(first, t, n * plan.width))

            # The last tile is filled up with the last patch.
            body = counted("patch", tiles * plan.height, lambda t: self._spread(first, t, count - 1))
            return body + counted("panel", panels, panel, "parallel")

        padded = np.pad(transformed_weights(weights, self.filters), [(0, -self.columns % plan.width), (0, 0), (0, 0)])
        packed = padded.reshape(panels, plan.width, self.points, self.channels).transpose(0, 2, 3, 1)
        return Replacement(
            counted("block", index.ceildiv(patches, plan.block), block, "parallel"),
            {_WEIGHTS: np.ascontiguousarray(packed)},
            {name: TensorType.of(F32, [self.points, size]) for name, size in self.planes.items()},
        )

    def _corner(self, patch: Expr) -> dict[Expr, Expr]:
        """The rows at which a patch starts."""
        corner = dict(zip(self.product.rows, index.unflatten(patch, self.counts)))
        return corner | {row: corner[row] * each.outputs for (row, _), each in zip(self.windows, self.filters)}

    def _point(self, place: Sequence[Expr]) -> Expr:
        return index.flatten(place, [each.points for each in self.filters])

    def _vectors(self, count: Dim, body: Callable[[Expr], list[Statement]]) -> list[Statement]:
        vectors = index.ceildiv(count, self.lanes)
        return counted("v", vectors, lambda n: one_vector(n, count, self.lanes, body))

    def _spread(self, first: Expr, slot: Expr, last: Dim) -> list[Statement]:
        """Transforms the input of the patch in one `slot` of the block that starts with patch `first`."""
        product, corner = self.product, self._corner(first + scalar.minimum(slot, last))

        def channel(c: Expr) -> list[Statement]:
            def source(place: list[Expr]) -> Expr:
                values, inside = corner | {product.depth[-1]: c}, index.TRUE
                for (row, tap), step in zip(self.windows, place):
                    values |= {row: corner[row] + step, tap: index.ZERO}
                    inside &= values[row] < index.extent(row) + index.extent(tap) - 1
                x, guard = substitute([product.x, product.guard], values)
                return scalar.masked(x, inside & guard, scalar.zero(F32))

            statements, result = _transform([_Step(f.spread, f.points, f.points) for f in self.filters], source)
            place = [index.var(f"q{n}", each.points) for n, each in enumerate(self.filters)]
            position = self._point(place) * self.planes[_FACTORS] + slot * self.channels + c
            kept = loop.store(_FACTORS, [position], scalar.load(result, place, F32))
            return statements + loop.nest(place, [kept], "serial", unroll=True)

        return self._vectors(self.channels, channel)

    def _multiply(self, panel: Expr, point: Expr, tiles: Dim) -> list[Statement]:
        """The matrix product at one point, in register tiles."""
        height, width = self.plan.height, self.plan.width
        row, vector = index.var("u", height), index.var("v", width // self.lanes)
        lane, k, total = index.var("l", self.lanes), index.var("k", self.channels), scalar.load("acc", (), F32)

        def tile(n: Expr) -> list[Statement]:
            slot, column = n * height + row, vector * self.lanes + lane
            x = scalar.load(_FACTORS, [point * self.planes[_FACTORS] + slot * self.channels + k], F32)
            w = scalar.load(_WEIGHTS, [((panel * self.points + point) * self.channels + k) * width + column], F32)
            body = [
                loop.local("acc", F32),
                loop.store("acc", (), scalar.zero(F32)),
                ForOp.of(k, [loop.store("acc", (), total + x * w)], "reduce"),
                loop.store(_PRODUCTS, [point * self.planes[_PRODUCTS] + slot * width + column], total),
            ]
            return loop.nest([row, vector], [ForOp.of(lane, body, "vector")], "jam")

        return counted("tile", tiles, tile)

    def _gather(self, first: Expr, slot: Expr, left: Expr) -> list[Statement]:
        """Transforms a patch's products back for the panel that starts at column `left`, and runs the epilogue."""
        product, corner = self.product, self._corner(first + slot)

        def column(c: Expr) -> list[Statement]:
            def source(place: list[Expr]) -> Expr:
                position = self._point(place) * self.planes[_PRODUCTS] + slot * self.plan.width + c
                return scalar.load(_PRODUCTS, [position], F32)

            statements, result = _transform([_Step(f.gather, f.points, f.outputs) for f in self.filters], source)
            place = [index.var(f"q{n}", each.outputs) for n, each in enumerate(self.filters)]
            rows = {row: corner[row] + step for (row, _), step in zip(self.windows, place)}
            ending = product.finish(corner | rows | {product.column: left + c}, scalar.load(result, place, F32))
            inside = scalar.all_of(position < index.extent(row) for row, position in rows.items())
            return statements + loop.nest(place, [IfOp.of(inside, ending)], "serial", unroll=True)

        return self._vectors(to_dim(scalar.minimum(self.columns - left, self.plan.width)), column)
