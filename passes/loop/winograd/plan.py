"""Finds the windows in a product, and estimates which filters and tiles would compute it fastest."""

from __future__ import annotations

import itertools
import math
import operator
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from onnx_strata.dialects import index
from onnx_strata.dialects.dtypes import INDEX
from onnx_strata.dialects.expr import Dim, Expr, find, walk
from onnx_strata.dialects.settings import Settings
from onnx_strata.passes.loop.products import Product
from onnx_strata.passes.loop.winograd.transforms import PAIRS, Filter
from onnx_strata.passes.register_tiles import USUAL_SHARE, at_share, step_cycles, tiles_that_fit

_FAR, _NEAR = 4.5, 24
"""Bytes of weights that a core reads per cycle, from memory and from its cache."""
_TRANSFORM = 3.0
"""Cycles to take a vector to or from one point."""
_DIRECT = 0.55
"""Cycles for a multiply-add of vectors in the direct form."""
_WORTH_IT = 0.85
"""The share of the direct form's time that a plan must stay under."""
_SHARES = (USUAL_SHARE, 1)
"""The shares of their bounds at which run-time extents are tried."""


def find_windows(product: Product) -> list[tuple[Expr, Expr]]:
    """The windows of stride 1: each (row, tap) where the activations depend only on row + tap.

    Empty unless there are one or two, and the only other axis of the sum runs over contiguous channels.
    """
    *taps, channel = product.depth
    nodes = [expr for expr in walk([product.x, product.guard]) if expr.dtype is not INDEX]
    indices = [arg for expr in nodes for arg in expr.args if arg.dtype is INDEX]

    def strides(axis: Expr) -> list[Dim | None]:
        return [index.stride(each, axis) for each in indices]

    contiguous = all(index.stride(load.args[0], channel) == 1 for load in find([product.x], "load"))
    if product.groups or not contiguous or channel in product.guard.vars or any(None in strides(t) for t in taps):
        return []
    windows = [(row, tap) for tap in taps for row in product.rows if strides(row) == strides(tap)]
    matched = len({row for row, _ in windows}) == len({tap for _, tap in windows}) == len(windows) == len(taps)
    return windows if matched and len(windows) <= 2 else []


@dataclass(frozen=True)
class Plan:
    """A filter for each window, and how the patches that they cut the output into are grouped."""

    filters: Sequence[Filter]
    height: int
    width: int
    """The register tile: patches of the output by columns."""
    block: int
    """How many patches are transformed at a time."""
    cycles: Sequence[float]
    """At each of `_SHARES`."""


def patch_counts(product: Product, windows: Sequence[tuple[Expr, Expr]], filters: Sequence[Filter]) -> list[Dim]:
    """How many patches there are along each of the product's rows."""
    outputs = {row: each.outputs for (row, _), each in zip(windows, filters)}
    return [index.ceildiv(index.extent(row), outputs.get(row, 1)) for row in product.rows]


def _overlapped(arithmetic: float, reading: float) -> float:
    """The cycles for both, which mostly go on at the same time."""
    return max(arithmetic, reading) + 0.2 * min(arithmetic, reading)


def choose_plan(
    product: Product, windows: Sequence[tuple[Expr, Expr]], settings: Settings, resident: bool
) -> Plan | None:
    """The best plan, if it beats the direct product. With `resident`, weights stay in the cache from run to run."""
    weights, speed = index.most_points([product.column, *product.depth]), _NEAR if resident else _FAR
    target, rows = settings.machine, index.points(product.rows)
    direct = [_overlapped(weights * at_share(rows, n) / target.lanes * _DIRECT, 4 * weights / speed) for n in _SHARES]
    taps = [int(index.extent(tap)) for _, tap in windows]
    options = [[Filter(points - n + 1, n) for points in PAIRS if points > n > 2] for n in taps]
    plans = [p for filters in itertools.product(*options) for p in _plans(product, windows, filters, settings, speed)]

    def share(plan: Plan) -> float:
        return statistics.geometric_mean(map(operator.truediv, plan.cycles, direct))

    best = min(plans, key=share, default=None)
    return best if best is not None and share(best) < _WORTH_IT else None


def _plans(
    product: Product, windows: Sequence[tuple[Expr, Expr]], filters: Sequence[Filter], settings: Settings, speed: float
) -> Iterator[Plan]:
    """A plan for each register tile. `speed` is the bytes of weights per cycle when they are first read."""
    target = settings.machine
    counts = [at_share(index.size(patch_counts(product, windows, filters)), n) for n in _SHARES]
    points, channels = math.prod(each.points for each in filters), index.most_points(product.depth[-1:])
    vectors = math.ceil(index.most_points([product.column]) / target.lanes)
    transforms = points * (math.ceil(channels / target.lanes) + vectors) * _TRANSFORM
    for height, across in tiles_that_fit(target, counts[-1], range(1, min(vectors, 4) + 1)):
        panels = math.ceil(vectors / across)
        size = 4 * points * channels * panels * across * target.lanes
        # Weights that leave the cache are read again for each block, which is worth larger blocks.
        stay = size <= target.cache
        room = max((target.cache // 4 if stay else target.cache) // (4 * points * channels * height), 1)
        most = math.ceil(counts[-1] / height)
        blocks = math.ceil(most / room)
        block = math.ceil(most / blocks) * height

        def cycles(patches: int) -> float:
            reading = size / speed + (math.ceil(patches / block) - 1) * size / (_NEAR if stay else _FAR)
            tiles = points * panels * math.ceil(patches / height)
            products = tiles * (channels * step_cycles(height, across) + height * across)
            return _overlapped(products, reading) + patches * transforms

        # The cost is that of one thread, so that the filters, and with them the results, are the same for any number.
        shared = math.ceil(blocks / settings.threads) * settings.threads if stay else blocks
        yield Plan(filters, height, across * target.lanes, math.ceil(most / shared) * height, list(map(cycles, counts)))
