"""Copies runs of activations, by a block move, in vectors or in an unrolled loop."""

from __future__ import annotations

from onnx_strata.dialects import index, loop, scalar
from onnx_strata.dialects.expr import Dim, Expr, find, substitute
from onnx_strata.dialects.loop import Statement
from onnx_strata.dialects.targets import Matrix
from onnx_strata.passes.loop.building import Body, even_turn, partly_unrolled
from onnx_strata.passes.loop.tiling.tiler import Span, cut, in_registers


def is_run(value: Expr, axis: Expr) -> bool:
    """Whether it is a plain load of consecutive elements along the axis."""
    return value.op == "load" and value.args[-1] is index.TRUE and index.stride(scalar.address(value), axis) == 1


def vector_load(first: Expr, count: int) -> Expr:
    """The element that `first` loads, and those after it."""
    return scalar.vload(first.buffer, scalar.address(first), count, first.dtype.vector(count))


def matrix_step(matrix: Matrix, sums: Expr, x: Expr, w: Expr) -> Expr:
    """The sums after one instruction, on the activations and the weights that start with these loads."""
    if matrix.depth == 1:
        return sums + scalar.cast(x, sums.dtype) * scalar.cast(w, sums.dtype)
    count = matrix.columns * matrix.depth * matrix.weights.bits // w.dtype.bits
    operands = [vector_load(x, matrix.rows * matrix.depth), vector_load(w, count)]
    return scalar.vector_op("dot", [sums, *operands], matrix.signature, sums.dtype)


def block_move(buffer: str, start: Dim, first: Expr, count: int) -> list[Statement]:
    """Copies the element that `first` loads, and those after it."""
    if count == 1:
        return [loop.store(buffer, [start], first)]
    return [loop.StoreOp.of(scalar.vwrite(buffer, start, count, vector_load(first, count)))]


def in_vectors(run: Expr, lanes: int, body: Body) -> list[Statement]:
    def vectors(span: Span) -> list[Statement]:
        return in_registers(1, span.size, lanes, lambda _, k: body(span.first + k))

    return cut(run.name, index.extent(run), 4 * lanes, lanes, vectors)


def value_at(value: Expr, run: Expr, step: Dim) -> Expr:
    return substitute([value], {run: index.lift(step)})[0]


def copied_run(buffer: str, start: Dim, run: Expr, value: Expr, lanes: int) -> list[Statement]:
    """buffer[start + run] = value, for each step of `run`."""
    count = int(index.extent(run))

    def element(k: Expr) -> list[Statement]:
        return [loop.store(buffer, [start + k], value_at(value, run, k))]

    if is_run(value, run):
        return block_move(buffer, start, value_at(value, run, 0), count)
    if count > 2 and all(index.stride(scalar.address(load), run) in (0, 1) for load in find([value], "load")):
        return in_vectors(run, lanes, element)
    return partly_unrolled(run.name, count, even_turn(count, 4), element)
