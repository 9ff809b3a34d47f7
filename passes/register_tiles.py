"""Chooses how many rows and columns of a result to keep in registers. Packing and tiling both ask here."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from onnx_strata.dialects import index
from onnx_strata.dialects.expr import Dim, substitute
from onnx_strata.dialects.targets import Dot, Target

_LATENCY = 4
"""Cycles from one multiply-add to the next on the same register; two start per cycle, and two loads."""
_PER_WEIGHT = 1.8
"""Cycles for a vector to come from the second-level cache."""
_PER_COPY = 0.01
"""The share of time that is worth giving up for one less shape of tile, which is code to build and to fetch."""
_FAR_ROWS = 0.15
"""The share of time that is lost when a tile's rows are not neighbours."""
USUAL_SHARE = 1 / 4
"""The share of their bounds that run-time extents are taken at, where a choice must be made for all of them."""
PORTABLE_LANES = 8
_SCALAR_TILE = (4, PORTABLE_LANES)
"""For an unknown processor: a tile that C compilers turn into 128-bit vectors where the machine has them."""


def step_cycles(rows: int, vectors: int) -> float:
    """The cost of one step of the reduction. Weights come from farther away than the broadcast operand."""
    if not rows or not vectors:
        return 0
    multiplying, loading = rows * vectors / 2, (rows + vectors) / 2
    return max(multiplying, loading, _LATENCY) + 0.3 * vectors + 0.1 * rows


def tiles_that_fit(target: Target, rows: int, widths: Sequence[int]) -> list[tuple[int, int]]:
    """Each (rows, vectors) whose sums fit the registers beside the operands."""
    tiles = [(r, v) for v in widths for r in range(1, min(rows, 14) + 1)]
    if target.by_element:  # compilers load a few rows ahead
        return [(r, v) for r, v in tiles if r * v + v + min(r, 4) <= target.registers]
    return [(r, v) for r, v in tiles if r * v + min(r, 2) * v // 2 + 2 <= target.registers]


def at_share(extent: Dim, share: float) -> int:
    """The extent where the product of its symbols is that share of its bound, and each counter is 0."""
    share **= 1 / max(len(index.symbols([extent])), 1)
    values = {v: max(v.lo, math.ceil(v.hi * share)) * (v.op == "symbol") for v in index.lift(extent).vars}
    return index.largest(substitute([index.lift(extent)], {v: index.lift(n) for v, n in values.items()})[0])


def _factor(extent: Dim) -> int:
    """What the extent is always a multiple of."""
    return math.gcd(*index.terms(index.lift(extent)).values()) or 1


def smaller_heights(height: int, rows: Dim) -> list[int]:
    """The tiles for the rows that are left over, where their number is not known until run time."""
    unit = math.gcd(height, _factor(rows))
    middle = -(-height // (3 * unit)) * unit
    return sorted({middle, unit} - {height}, reverse=True)


def _pieces(total: int, *tiles: int) -> list[tuple[int, int]]:
    """(size, count) for each size of tile in turn, and then one tile for what is left."""
    pieces = []
    for tile in tiles:
        pieces.append((tile, total // tile))
        total %= tile
    return [*pieces, (total, 1)] if total else pieces


def _likely(rows: Dim) -> list[int]:
    """Some values that an extent may take, from its bound down to about an eighth of that."""
    most, factor = int(min(index.largest(rows), 1 << 16)), _factor(rows)
    if isinstance(rows, int):
        return [most]
    least = min(max(rows.lo, factor), most)
    return sorted({max(round(most / factor * 0.83**n) * factor, least) for n in range(12)}, reverse=True)


class ProductTile(NamedTuple):
    along: int
    """Which of the axes that were offered its rows run along."""
    height: int
    width: int


def product_tile(target: Target, axes: Sequence[Dim], columns: float, width: int | None = None) -> ProductTile:
    """The tile for an outer product, where each loaded vector serves every row. `width` fixes the columns.

    `axes` are the extents of those that the rows can run along, the nearest in memory first.
    """
    axes, across = axes or [1], int(min(columns, 1 << 16))
    if target.portable:
        height = min(index.largest(axes[0]), _SCALAR_TILE[0])
        return ProductTile(0, height, width or min(across, _SCALAR_TILE[1] * (1 if height > 1 else 2)))
    count = math.ceil(across / target.lanes)
    widths = [math.ceil(width / target.lanes)] if width else range(1, min(count, 8) + 1)
    _, along, height, vectors = min(
        (_cycles(target, rows, count, *tile) * (1 + _FAR_ROWS * (n > 0)), n, *tile)
        for n, rows in enumerate(axes)
        for tile in tiles_that_fit(target, _likely(rows)[0], widths) or [(1, widths[0])]
    )
    return ProductTile(along, height, width or vectors * target.lanes)


@lru_cache(maxsize=1 << 12)
def _cycles(target: Target, rows: Dim, count: int, height: int, vectors: int) -> float:
    """Per row and step of the reduction, for `count` vectors of columns."""
    heights = [height, *([] if isinstance(rows, int) else smaller_heights(height, rows))]
    cuts, panels = [(total, _pieces(total, *heights)) for total in _likely(rows)], _pieces(count, vectors)
    nearest = _PER_WEIGHT if target.cache else 0

    def step(r: int, v: int) -> float:
        if target.by_element:  # instructions, for cores that start up to four multiply-adds a cycle
            return max(r * v, 4 * _LATENCY) + r + v
        return max(step_cycles(r, v), nearest * v)

    time = statistics.geometric_mean(
        sum(m * n * step(r, v) for r, m in cut for v, n in panels) / max(total, 1) or 1 for total, cut in cuts
    )
    return time * (1 + _PER_COPY * len(cuts[0][1]) * len(panels) * bool(target.cache))


def stencil_tile(target: Target, rows: float, columns: float) -> tuple[int, int]:
    """(rows, columns) where every multiply-add loads its own operand.

    A large core needs enough sums to hide their latency. A small one takes as many as its registers hold.
    """
    if target.portable:
        return 1, int(min(columns, 2 * _SCALAR_TILE[1]))
    sums = 8 if target.cache else 5
    most = int(min(rows, sums))
    height = next((r for r in range(most, most // 2, -1) if rows % r == 0), most)
    return height, min(max(sums // height, 1), 4, math.ceil(min(columns, 1 << 16) / target.lanes)) * target.lanes


def dot_tile(dot: Dot, rows: Dim, columns: int) -> tuple[int, int]:
    """(rows, columns) for a dot product. A height that leaves no rows over is worth a slightly smaller tile."""
    needed = math.ceil(columns / dot.lanes)
    registers = min(needed, dot.tile[1])
    most = int(max(min(index.largest(rows), dot.tile[0], dot.sums // registers), 1))
    fitting = (n for n in range(most, (2 * most - 1) // 3, -1) if isinstance(rows, int) and rows % n == 0)
    height = next(fitting, most)
    if height == index.largest(rows):  # few rows leave room for more columns
        registers = min(needed, max(registers, min(dot.sums // height, 4 if dot.lanes == 1 else 8)))
    return height, registers * dot.lanes


def line_height(dot: Dot, line: int, most: int, columns: int) -> int | None:
    """A height of up to `most` rows that divides a line of an image, if one has enough sums to hide their latency."""
    enough = min(2 * _LATENCY, dot.sums * 2 // 3) * dot.lanes
    return next((n for n in range(most, 0, -1) if line % n == 0 and n * columns >= enough), None)
