"""The transposed algorithm, for a nest whose operands are contiguous along another axis than its results.

A square tile computes what it needs of those operands in vectors along that axis, and transposes it in registers.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from onnx_strata.dialects import index, loop, scalar
from onnx_strata.dialects.dtypes import F32, I32, DType
from onnx_strata.dialects.expr import Expr, find, substitute
from onnx_strata.dialects.loop import Statement
from onnx_strata.dialects.schedule import Schedule
from onnx_strata.passes.loop.building import counted, one_vector, unrolled
from onnx_strata.passes.loop.tiling.nests import Nest, Replacement
from onnx_strata.passes.loop.tiling.tiler import Span, cut
from onnx_strata.passes.loop.vectorize import VECTOR_TYPES

_MOST_PARTS = 2


class Crossing(NamedTuple):
    """The results are contiguous along the `column`, and what the `parts` of their formulas load along the `row`."""

    row: Expr
    column: Expr
    parts: Sequence[Expr]


def _stride(access: Expr, axis: Expr) -> object:
    return index.usual_stride(scalar.address(access), axis)


def crossing_of(nest: Nest) -> Crossing | None:
    if len(nest.axes) < 2 or any(op.regions for op in nest.body):
        return None
    results = [write for write in nest.writes if write.buffer in nest.bytes]
    column = next((axis for axis in nest.axes if all(_stride(write, axis) == 1 for write in results)), None)
    if column is None or not results:
        return None
    values = [write.args[0] for write in nest.writes]
    loads = [load for load in find(values, "load") if load.buffer in nest.bytes]
    strided = {load for load in loads if _stride(load, column) not in (0, 1)}
    for row in nest.axes:
        if any(_stride(load, row) == 1 for load in strided):
            crossing = {load for load in strided if _stride(load, row) == 1}
            along = {load for load in loads if _stride(load, row) in (0, 1)}
            parts = list(dict.fromkeys(_parts(values, crossing, along)))
            if 0 < len(parts) <= _MOST_PARTS:
                return Crossing(row, column, parts)
    return None


def _parts(values: Iterable[Expr], crossing: set[Expr], along: set[Expr]) -> Iterator[Expr]:
    """The largest expressions that have a `crossing` load, and only loads from `along`."""
    waiting, seen = list(values), set[Expr]()
    while waiting:
        if (expr := waiting.pop()) in seen or crossing.isdisjoint(loads := find([expr], "load")):
            continue
        seen.add(expr)
        if along.issuperset(loads) and expr.dtype in VECTOR_TYPES and not expr.dtype.is_storage_only:
            yield expr
        elif expr.op != "load":
            waiting += expr.args


def build_transposed(nest: Nest, schedule: Schedule) -> Replacement:
    crossing, lanes = crossing_of(nest), nest.settings.machine.lanes
    assert crossing is not None
    row, column, parts = crossing
    outer, inner = (row, column) if schedule.order[-1] == column.name else (column, row)

    def tile(spans: dict[Expr, Span]) -> list[Statement]:
        rows, columns, body = spans[row], spans[column], list[Statement]()
        for n, part in enumerate(parts):
            body += _turned(f"turned{n}", part, (row, rows), (column, columns), lanes)

        def element(r: Expr, c: Expr) -> list[Statement]:
            place = {row: rows.first + r, column: columns.first + c}
            for n, part in enumerate(parts):
                place[part] = scalar.cast(scalar.load(f"turned{n}", [r * lanes + c], _lane_type(part)), part.dtype)
            return loop.rewritten(nest.body, given=place)

        def one_row(r: Expr) -> list[Statement]:
            return one_vector(index.ZERO, columns.size, lanes, lambda c: element(r, c))

        return body + counted("u", rows.size, one_row)

    def line(span: Span) -> list[Statement]:
        return cut(inner.name, index.extent(inner), lanes, lanes, lambda other: tile({outer: span, inner: other}))

    tiles = cut(outer.name, index.extent(outer), lanes, lanes, line)
    return Replacement(loop.nest([axis for axis in nest.axes if axis not in (row, column)], tiles, "parallel"))


def _lane_type(part: Expr) -> DType:
    return F32 if part.dtype.is_float else I32


def _turned(name: str, part: Expr, rows: tuple[Expr, Span], columns: tuple[Expr, Span], lanes: int) -> list[Statement]:
    """Declares the local `name`, with the part's value for each row and column of a tile."""
    (row, down), (column, across), dtype = rows, columns, _lane_type(part)
    vector, half = dtype.vector(lanes), lanes // 2

    def one_column(c: Expr) -> list[Statement]:
        def element(r: Expr) -> list[Statement]:
            (value,) = substitute([scalar.cast(part, dtype)], {row: down.first + r, column: across.first + c})
            return [loop.store(name, [c * lanes + r], value)]

        return one_vector(index.ZERO, down.size, lanes, element)

    def stage(n: int, number: Expr) -> Expr:
        if n == 0:
            return scalar.vload(name, number * lanes, down.size, vector, number < across.size)
        return scalar.load(f"{name}_{n}", [number], vector)

    def zipped(n: int, u: Expr) -> list[Statement]:
        pair = [stage(n, u), stage(n, u + half)]
        low, high = (scalar.vector_op(op, pair, None, vector) for op in ("zip_low", "zip_high"))
        return [loop.store(f"{name}_{n + 1}", [2 * u], low), loop.store(f"{name}_{n + 1}", [2 * u + 1], high)]

    body, last = [loop.local(name, dtype, [lanes * lanes]), *counted("u", across.size, one_column)], half.bit_length()
    for n in range(last):
        body += [loop.local(f"{name}_{n + 1}", vector, [lanes]), *unrolled("u", half, lambda u: zipped(n, u))]
    return body + unrolled(
        "u", lanes, lambda u: [loop.StoreOp.of(scalar.vwrite(name, u * lanes, lanes, stage(last, u)))]
    )
