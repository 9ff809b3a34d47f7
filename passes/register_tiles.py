"""Chooses how many rows and columns of a result to keep in registers. Packing and tiling both ask here."""

from __future__ import annotations

import math

from onnx_strata.dialects import index
from onnx_strata.dialects.expr import Dim
from onnx_strata.dialects.targets import Dot, Target

_LATENCY = 4
"""Cycles from one multiply-add to the next on the same register; two start per cycle, and two loads."""
_SCALAR_TILE = (4, 8)
"""For an unknown processor: a tile that C compilers turn into 128-bit vectors where the machine has them."""


def _step_cycles(rows: int, vectors: int) -> float:
    """The cost of one step of the reduction. Weights come from farther away than the broadcast operand."""
    return max(rows * vectors / 2, (rows + vectors) / 2, _LATENCY) + 0.3 * vectors + 0.1 * rows if rows * vectors else 0


def _pieces(total: int, tile: int) -> list[tuple[int, int]]:
    return [(tile, total // tile), (total % tile, 1)]


def product_tile(target: Target, rows: float, columns: float, width: int | None = None) -> tuple[int, int]:
    """(rows, columns) for an outer product, where each loaded vector serves every row. `width` fixes the columns."""
    height, across = int(min(rows, 1 << 16)), int(min(columns, 1 << 16))
    if target.portable:
        return min(height, _SCALAR_TILE[0]), width or min(across, _SCALAR_TILE[1] * (1 if height > 1 else 2))
    count = math.ceil(across / target.lanes)
    widths = [math.ceil(width / target.lanes)] if width else range(1, min(count, 8) + 1)
    tiles = [
        (r, v)
        for v in widths
        for r in range(1, min(height, 14) + 1)
        if r * v + min(r, 2) * v // 2 + 2 <= target.registers
    ]

    def cycles(tile: tuple[int, int]) -> float:
        return sum(m * n * _step_cycles(r, v) for r, m in _pieces(height, tile[0]) for v, n in _pieces(count, tile[1]))

    best = min(tiles or [(1, widths[0])], key=cycles)
    return best[0], width or best[1] * target.lanes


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
