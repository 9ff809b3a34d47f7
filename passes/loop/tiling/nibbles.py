"""The packed algorithm: a product of floats and 4-bit weights with a scale per block, which vectors decode.

A 32-bit lane holds eight weights of one column. A few rows multiply them as they are decoded, and scale each block's
sum. More rows share one panel at a time, decoded into the arena.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from onnx_strata.dialects import index, loop, scalar
from onnx_strata.dialects.dtypes import F32, I8, I32
from onnx_strata.dialects.expr import Expr, substitute
from onnx_strata.dialects.loop import IfOp, Statement
from onnx_strata.dialects.schedule import Schedule
from onnx_strata.dialects.types import TensorType
from onnx_strata.passes.loop.building import counted
from onnx_strata.passes.loop.tiling.nests import Nest, Replacement
from onnx_strata.passes.loop.tiling.panels import Panels
from onnx_strata.passes.loop.tiling.tiler import Span, Tile, in_registers, tiled

_DECODED = "decoded"
_PER_WORD = 8
_BLOCKS = (256, 128, 64, 32, 16, 8)
"""The numbers of weights that may share a scale."""
_AT_ONCE = 1 << 20
"""Weights that are evaluated together."""


class Nibbles(NamedTuple):
    """weight = (code - zero) * scale, where the code is in [0, 16) and runs over the steps of a block."""

    block: Expr
    step: Expr
    code: Expr
    zeros: Any
    scales: Any
    """Both are arrays of columns by blocks."""


def as_nibbles(nest: Nest) -> Nibbles | None:
    """Finds the largest blocks within which the weight is f32(code + offset) * scale with one offset and scale."""
    product = nest.product
    if product is None or product.batch or product.guard is not index.TRUE or product.weight.op != "mul":
        return None
    converted, factor = sorted(product.weight.args, key=lambda factor: not _is_integer(factor))
    depth = int(index.points(product.depth))
    for size in (size for size in _BLOCKS if depth % size == 0 < depth and _is_integer(converted)):
        block, step = index.var("block", depth // size), index.var("step", size)
        place = index.at_step(block * size + step, product.depth)
        integer, scale = substitute([scalar.cast(converted.args[0], I32), factor], place)
        code, offset = scalar.split_offset(integer, lambda expr: all(v.name != "step" for v in expr.vars))
        if step in scale.vars:
            continue
        low, high = nest.value_range(code)
        least = -8 if low < 0 else 0
        if least <= low < high - 3 and high < least + 16:
            zeros, scales = (nest.evaluate(each, [product.column], [block]) for each in (-offset - least, scale))
            is_ordinary = np.isfinite(scales).all() and np.abs(zeros).max() <= I8.limits[1]
            return Nibbles(block, step, code - least, zeros.astype(np.int8), scales) if is_ordinary else None
    return None


def _is_integer(factor: Expr) -> bool:
    """Whether it is a float32 made from an integer that int32 holds."""
    source = factor.args[0].dtype if factor.op == "cast" and factor.dtype is F32 else F32
    return source is I32 or (source.is_integer and source.bits < 32)


def build_packed(nest: Nest, schedule: Schedule) -> Replacement:
    """Where the number of rows is not known until run time, the kernel has both forms."""
    weights = as_nibbles(nest)
    assert nest.product and weights
    kernel, product, lanes = _Kernel(nest, weights, schedule), nest.product, nest.settings.machine.lanes
    few = index.lift(index.points(product.rows)) <= schedule.decode_rows
    forms = []
    if few is not index.FALSE:
        forms.append(tiled(product, replace(schedule, tile=schedule.decode_tile), lanes, kernel.decoding_tile))
    if few is not index.TRUE:
        forms.append(tiled(product, schedule, lanes, kernel.decoded_tile, {product.column.name: kernel.decode}))
    constants = {panels.name: panels.array for panels in (kernel.codes, kernel.scales, kernel.zeros) if panels}
    decoded = TensorType.of(F32, [index.points(product.depth), schedule.tile[1]])
    return Replacement(forms[0] if len(forms) == 1 else [IfOp.of(few, *forms)], constants, {_DECODED: decoded})


def _accumulated(name: str, steps: list[Statement]) -> list[Statement]:
    return [*loop.variable(name, scalar.zero(F32))[0], *steps]


def _added(name: str, term: Expr) -> list[Statement]:
    return [loop.store(name, (), scalar.load(name, (), F32) + term)]


class _Kernel:
    """The depth goes in `blocks` of `words` words of eight weights. Panels are as wide as the decoding tile."""

    def __init__(self, nest: Nest, weights: Nibbles, schedule: Schedule) -> None:
        assert nest.product is not None
        self.nest, self.product, self.lanes = nest, nest.product, nest.settings.machine.lanes
        self.blocks, self.words = int(index.extent(weights.block)), int(index.extent(weights.step)) // _PER_WORD
        self.width, self.decoded_width = schedule.decode_tile[1], schedule.tile[1]
        self.codes = Panels(self._words(weights)[None], self.width, self.width, "codes")
        self.scales = Panels(weights.scales[None], self.width, self.width, "scales")
        self.zero = int(weights.zeros.flat[0])
        differ = (weights.zeros != self.zero).any()
        self.zeros = Panels(weights.zeros[None], self.width, self.width, "zeros") if differ else None

    def _words(self, weights: Nibbles) -> Any:
        """As columns by words."""
        columns, words = int(index.extent(self.product.column)), []
        chunk = max(_AT_ONCE // int(index.points(self.product.depth)), 1)
        for left in range(0, columns, chunk):
            column = index.var("column", min(chunk, columns - left))
            (code,) = substitute([weights.code], {self.product.column: left + column})
            codes = self.nest.evaluate(code, [column], [weights.block, weights.step]).astype(np.uint32)
            shifted = codes.reshape(len(codes), -1, _PER_WORD) << np.arange(0, 32, 4, dtype=np.uint32)
            words.append(np.bitwise_or.reduce(shifted, -1))
        return np.concatenate(words).view(np.int32)

    def _load(self, panels: Panels, columns: Span, step: Expr, column: Expr) -> Expr:
        within = columns.first % self.width
        return panels.load(0, Span(columns.first - within, self.width), step, within + column)

    def _centred(self, columns: Span, block: Expr, word: Expr, nibble: int, column: Expr) -> Expr:
        """code - zero, exactly. The code stays where it is, as part of a float in which that place counts one."""
        bits = self._load(self.codes, columns, block * self.words + word, column) >> (nibble // 4 * 16)
        place = nibble % 4 * 4
        base = np.float32(2.0 ** (23 - place))
        raised = scalar.bitcast((bits & (15 << place)) | int(base.view(np.int32)), F32)
        if self.zeros is None:
            return raised - (float(base) + self.zero)
        return raised - (
            scalar.cast(scalar.cast(self._load(self.zeros, columns, block, column), I32), F32) + float(base)
        )

    def _step(self, block: Expr, word: Expr, nibble: int) -> Expr:
        return (block * self.words + word) * _PER_WORD + nibble

    def decoding_tile(self, tile: Tile) -> list[Statement]:
        """For each block:  part = the sum of x * (code - zero);  total += part * scale"""

        def element(row: Expr, column: Expr) -> list[Statement]:
            place = tile.place(row, column)

            def nibble(block: Expr, word: Expr, n: int) -> list[Statement]:
                (x,) = substitute(
                    [self.product.x], place | index.at_step(self._step(block, word, n), self.product.depth)
                )
                step = _added("part", x * self._centred(tile.columns, block, word, n, column))
                return counted("n", 1, lambda _: step, "reduce")  # so that the whole tile takes one nibble at a time

            def block(b: Expr) -> list[Statement]:
                steps = counted(
                    "k", self.words, lambda k: [s for n in range(_PER_WORD) for s in nibble(b, k, n)], "reduce"
                )
                scale = self._load(self.scales, tile.columns, b, column)
                return _accumulated("part", steps) + _added("sum", scalar.load("part", (), F32) * scale)

            body = _accumulated("sum", counted("b", self.blocks, block, "reduce"))
            return body + self.nest.finish(place, scalar.load("sum", (), F32))

        return in_registers(tile.rows.size, tile.columns.size, self.lanes, element)

    def decode(self, tile: Tile) -> list[Statement]:
        """decoded = (code - zero) * scale,  for one panel"""

        def nibble(block: Expr, word: Expr, n: int) -> list[Statement]:
            def element(_: Expr, column: Expr) -> list[Statement]:
                weight = self._centred(tile.columns, block, word, n, column)
                scale = self._load(self.scales, tile.columns, block, column)
                return [
                    loop.store(_DECODED, [self._step(block, word, n) * self.decoded_width + column], weight * scale)
                ]

            return in_registers(1, tile.columns.size, self.lanes, element)

        def block(b: Expr) -> list[Statement]:
            return counted("k", self.words, lambda k: [s for n in range(_PER_WORD) for s in nibble(b, k, n)])

        return counted("b", self.blocks, block)

    def decoded_tile(self, tile: Tile) -> list[Statement]:
        def element(row: Expr, column: Expr) -> list[Statement]:
            place, depth = tile.place(row, column), self.product.depth
            weight = scalar.load(_DECODED, [index.step_number(depth) * self.decoded_width + column], F32)
            steps = loop.nest(depth, _added("sum", substitute([self.product.x], place)[0] * weight), "reduce")
            return _accumulated("sum", steps) + self.nest.finish(place, scalar.load("sum", (), F32))

        return in_registers(tile.rows.size, tile.columns.size, self.lanes, element)
