"""The `unpack-nibbles` pass."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from onnx_strata.dialects import index, loop, scalar
from onnx_strata.dialects.dtypes import F32, I8, I32
from onnx_strata.dialects.expr import Dim, Expr, substitute, to_dim
from onnx_strata.dialects.loop import ForOp, IfOp, Statement
from onnx_strata.dialects.settings import Settings
from onnx_strata.dialects.types import TensorType
from onnx_strata.passes.base import Pass
from onnx_strata.passes.loop.building import counted, unrolled
from onnx_strata.passes.loop.products import Product, Replacement, replace_products
from onnx_strata.passes.register_tiles import product_tile, smaller_heights

_CODES, _SCALES, _ZEROS, _DECODED = "codes", "scales", "zeros", "decoded"
_PER_WORD = 8
_BLOCKS = (256, 128, 64, 32, 16, 8)
"""The numbers of weights that may share a scale."""
_FEW_ROWS = 16
"""Up to this many, decoding the weights for each tile costs less than storing them."""
_AT_ONCE = 1 << 20
"""Weights that are evaluated together."""


@dataclass(frozen=True)
class UnpackNibbles(Pass):
    """Rewrites each product of floats and 4-bit weights with a scale per block, so that vectors decode the weights.

    A 32-bit lane holds eight weights of one column. A few rows multiply them as they are decoded, and scale each
    block's sum, which `--strict-float` forbids. More rows share one panel at a time, decoded into the arena.
    """

    name = "unpack-nibbles"
    levels = ("loop",)

    def run(self, module: ModuleOp) -> None:
        settings = Settings.of(module)

        def rule(product: Product) -> Replacement | None:
            weights = _as_nibbles(product)
            return None if weights is None else _Kernel(product, weights, settings).replacement()

        if settings.machine.lanes > 1 and not settings.strict_float:
            replace_products(module, F32, rule)


class _Nibbles(NamedTuple):
    """weight = (code - zero) * scale. The arrays run over columns and blocks, and `words` then over a block."""

    words: Any
    zeros: Any
    scales: Any


def _as_nibbles(product: Product) -> _Nibbles | None:
    """Finds the largest blocks within which the weight is f32(code + offset) * scale with one offset and scale."""
    if product.groups or product.guard is not index.TRUE or product.weight.op != "mul":
        return None
    converted, factor = sorted(product.weight.args, key=lambda factor: not _is_integer(factor))
    if not _is_integer(converted):
        return None
    depth = int(index.points(product.depth))
    for size in (size for size in _BLOCKS if depth % size == 0 < depth):
        block, step = index.var("block", depth // size), index.var("step", size)
        place = index.at_step(block * size + step, product.depth)
        integer, scale = substitute([scalar.cast(converted.args[0], I32), factor], place)
        code, offset = scalar.split_offset(integer, lambda expr: all(v.attr != "step" for v in expr.vars))
        if step in scale.vars or (packed := _packed(product, code, block, step)) is None:
            continue
        words, least = packed
        zeros, scales = -product.evaluate(offset, [block])[0] - least, product.evaluate(scale, [block])[0]
        ordinary = np.isfinite(scales).all() and np.abs(zeros).max() <= I8.limits[1]
        return _Nibbles(words, zeros.astype(np.int8), scales) if ordinary else None
    return None


def _is_integer(factor: Expr) -> bool:
    """Whether it is a float made from an integer that int32 holds."""
    source = factor.args[0].dtype if factor.op == "cast" else F32
    return source is I32 or (source.is_integer and source.bits < 32)


def _packed(product: Product, code: Expr, block: Expr, step: Expr) -> tuple[Any, int] | None:
    """The words, and the code that 0 stands for in them. None unless the codes need four bits."""
    columns, blocks, size = (int(index.extent(axis)) for axis in (product.column, block, step))
    chunk, words, low, high = max(_AT_ONCE // (blocks * size), 1), [], 0, 0
    shifts = np.arange(0, 32, 4, dtype=np.uint32)
    for left in range(0, columns, chunk):
        column = index.var("column", min(chunk, columns - left))
        (some,) = substitute([code], {product.column: left + column})
        codes = replace(product, column=column).evaluate(some, [block, step])
        low, high = min(low, int(codes.min())), max(high, int(codes.max()))
        if low < -8 or high >= (8 if low < 0 else 16):
            return None
        nibbles = (codes & 15).astype(np.uint32).reshape(-1, blocks, size // _PER_WORD, _PER_WORD)
        words.append(np.bitwise_or.reduce(nibbles << shifts, -1))
    signs = np.uint32(0x88888888 if low < 0 else 0)
    return ((np.concatenate(words) ^ signs).view(np.int32), -8 if low < 0 else 0) if high - low > 3 else None


def _held(name: str, position: Expr) -> Expr:
    return scalar.load(name, [position], F32)


def _added(name: str, position: Expr, term: Expr) -> list[Statement]:
    return [loop.store(name, [position], _held(name, position) + term)]


def _cleared(name: str, count: int) -> list[Statement]:
    """Declares a local array of zeros."""
    return [loop.local(name, F32, [count]), *unrolled("v", count, lambda n: [loop.store(name, [n], scalar.zero(F32))])]


class _Columns(NamedTuple):
    """Vectors of one panel, from its vector `first` on. `lane` runs through each."""

    panel: Dim
    first: Dim
    vectors: int
    lane: Expr


def _each_sum(columns: _Columns, height: int, body: Callable[[Expr, Expr, Expr], list[Statement]]) -> list[Statement]:
    """`body` is given the row within the tile, the vector, and the number of their sum."""
    count = columns.vectors
    return unrolled("u", height, lambda r: unrolled("v", count, lambda v: body(r, v, r * count + v)))


class _Kernel:
    """The columns go in panels of `vectors` vectors, and the depth in `blocks` of `words` words of eight weights."""

    def __init__(self, product: Product, weights: _Nibbles, settings: Settings) -> None:
        self.product, self.weights, self.target = product, weights, settings.machine
        self.columns, self.blocks, self.words = weights.words.shape
        self.depth, self.lanes = self.blocks * self.words * _PER_WORD, self.target.lanes
        self.rows = index.points(product.rows)
        self.vectors = min(4, int(index.ceildiv(self.columns, self.lanes)))
        fitting = self.target.cache // 2 // (4 * self.lanes * self.depth)
        self.decoded = min(self.vectors, 4 if fitting >= 4 and self.target.registers > 16 else 2)
        """The vectors that are decoded together."""
        self.stores = self.target.cache > 0 and settings.ram_limit is None
        """Whether there is room for decoded weights in the arena."""
        self.constants = {_CODES: self._in_panels(weights.words), _SCALES: self._in_panels(weights.scales)}
        if (weights.zeros != weights.zeros.flat[0]).any():
            self.constants[_ZEROS] = self._in_panels(weights.zeros)

    def _in_panels(self, array: Any) -> Any:
        """From columns by steps, to panels by steps by the columns of a panel."""
        width = self.vectors * self.lanes
        padded = np.pad(array.reshape(self.columns, -1), [(0, -self.columns % width), (0, 0)])
        return np.ascontiguousarray(padded.reshape(-1, width, padded.shape[1]).swapaxes(1, 2))

    def replacement(self) -> Replacement:
        """Where the number of rows is not known until run time, the kernel has both forms."""
        few = index.lift(self.rows) <= _FEW_ROWS if self.stores else index.TRUE
        for_few = [] if few is index.FALSE else self._each_columns(self.vectors, self._in_registers)
        for_many = [] if few is index.TRUE else self._each_columns(self.decoded, self._through_arena)
        body: list[Statement] = for_few + for_many if few.op == "const" else [IfOp.of(few, for_few, for_many)]
        return Replacement(
            body, self.constants, {_DECODED: TensorType.of(F32, [self.depth, self.decoded * self.lanes])}
        )

    def _each_columns(self, most: int, body: Callable[[_Columns], list[Statement]]) -> list[Statement]:
        """In sets of `most` vectors, then the whole vectors that are left, and then the part of one."""

        def sets(number: int, start: int, count: int, lanes: int) -> list[Statement]:
            def one(n: Expr) -> list[Statement]:
                first = start + n * count
                return body(_Columns(first // self.vectors, first % self.vectors, count, index.var("l", lanes)))

            return counted("panel", number, one, "parallel")

        whole, odd = divmod(self.columns, self.lanes)
        full, rest = divmod(whole, most)
        return (
            sets(full, 0, most, self.lanes)
            + sets(min(rest, 1), full * most, rest, self.lanes)
            + sets(min(odd, 1), whole, 1, odd)
        )

    def _constant(self, name: str, columns: _Columns, step: Expr, v: Expr) -> Expr:
        _, steps, width = self.constants[name].shape
        position = (columns.panel * steps + step) * width + (columns.first + v) * self.lanes + columns.lane
        return scalar.load(name, [position], {_CODES: I32, _SCALES: F32, _ZEROS: I8}[name])

    def _centred(self, columns: _Columns, block: Expr, word: Expr, nibble: int, v: Expr) -> Expr:
        """code - zero, exactly. The code stays where it is, as part of a float in which that place counts one."""
        bits = self._constant(_CODES, columns, block * self.words + word, v) >> (nibble // 4 * 16)
        place = nibble % 4 * 4
        base = np.float32(2.0 ** (23 - place))
        raised = scalar.bitcast((bits & (15 << place)) | int(base.view(np.int32)), F32)
        if _ZEROS not in self.constants:
            return raised - (float(base) + int(self.weights.zeros.flat[0]))
        return raised - (scalar.cast(scalar.cast(self._constant(_ZEROS, columns, block, v), I32), F32) + float(base))

    def _each_weight(
        self, columns: _Columns, block: Expr, body: Callable[[Expr, Expr, Expr], list[Statement]]
    ) -> list[Statement]:
        """`body` is given the step of the depth, the vector, and code - zero."""

        def nibble(word: Expr, n: int) -> list[Statement]:
            k = (block * self.words + word) * _PER_WORD + n
            return unrolled("v", columns.vectors, lambda v: body(k, v, self._centred(columns, block, word, n, v)))

        return counted("k", self.words, lambda word: [s for n in range(_PER_WORD) for s in nibble(word, n)])

    def _x(self, row: Expr, k: Expr) -> Expr:
        place = index.at_step(row, self.product.rows) | index.at_step(k, self.product.depth)
        return substitute([self.product.x], place)[0]

    def _finish(self, columns: _Columns, top: Expr, height: int) -> list[Statement]:
        def element(r: Expr, v: Expr, n: Expr) -> list[Statement]:
            column = (columns.panel * self.vectors + columns.first + v) * self.lanes + columns.lane
            place = index.at_step(top + r, self.product.rows) | {self.product.column: column}
            return self.product.finish(place, _held("sums", n))

        return _each_sum(columns, height, element)

    def _each_strip(self, tallest: int, body: Callable[[Expr, int], list[Statement]]) -> list[Statement]:
        """`body` is given the first row and the number of rows."""

        def strips(start: Dim, count: Dim, height: int) -> list[Statement]:
            return counted("row", count, lambda n: body(start + n * height, height))

        smaller = [self.rows % tallest] if isinstance(self.rows, int) else smaller_heights(tallest, self.rows)
        statements, left = [], self.rows
        for height in filter(None, [tallest, *smaller]):
            statements += strips(self.rows - left, to_dim(left // height), height)
            left = to_dim(left % height)
        return statements

    def _in_registers(self, columns: _Columns) -> list[Statement]:
        """For each strip and block:  part = the sum of x * (code - zero);  sums += part * scale"""

        def one_block(top: Expr, height: int, block: Expr) -> list[Statement]:
            def multiplied(k: Expr, v: Expr, weight: Expr) -> list[Statement]:
                return unrolled(
                    "u", height, lambda r: _added("part", r * columns.vectors + v, self._x(top + r, k) * weight)
                )

            def scaled(_: Expr, v: Expr, n: Expr) -> list[Statement]:
                return _added("sums", n, _held("part", n) * self._constant(_SCALES, columns, block, v))

            body = _cleared("part", height * columns.vectors) + self._each_weight(columns, block, multiplied)
            return body + _each_sum(columns, height, scaled)

        def tile(top: Expr, height: int) -> list[Statement]:
            body = _cleared("sums", height * columns.vectors)
            body += counted("b", self.blocks, lambda block: one_block(top, height, block))
            return [ForOp.of(columns.lane, body + self._finish(columns, top, height), "vector")]

        return self._each_strip(self.target.registers // 2 // self.vectors if self.vectors > 2 else 4, tile)

    def _through_arena(self, columns: _Columns) -> list[Statement]:
        """decoded = (code - zero) * scale;  then for each strip:  sums = the sum of x * decoded"""

        def position(k: Expr, v: Expr) -> Expr:
            return (k * columns.vectors + v) * self.lanes + columns.lane

        def decode(block: Expr) -> list[Statement]:
            def store(k: Expr, v: Expr, centred: Expr) -> list[Statement]:
                scale = self._constant(_SCALES, columns, block, v)
                return [loop.store(_DECODED, [position(k, v)], centred * scale)]

            return [ForOp.of(columns.lane, self._each_weight(columns, block, store), "vector")]

        def tile(top: Expr, height: int) -> list[Statement]:
            def step(k: Expr) -> list[Statement]:
                def multiplied(r: Expr, v: Expr, n: Expr) -> list[Statement]:
                    return _added("sums", n, self._x(top + r, k) * _held(_DECODED, position(k, v)))

                return _each_sum(columns, height, multiplied)

            body = _cleared("sums", height * columns.vectors) + counted("k", self.depth, step)
            return [ForOp.of(columns.lane, body + self._finish(columns, top, height), "vector")]

        width = columns.vectors * self.lanes
        tallest = product_tile(self.target, [self.rows], width, width).height
        return counted("b", self.blocks, decode) + self._each_strip(tallest, tile)
