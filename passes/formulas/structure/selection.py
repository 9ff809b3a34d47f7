"""Operators that keep the elements that meet a condition, so that the data decides their result's extent."""

from __future__ import annotations

from onnx_strata.dialects import scalar
from onnx_strata.dialects.dtypes import I32, I64
from onnx_strata.dialects.expr import Dim, Expr
from onnx_strata.dialects.scalar import all_of
from onnx_strata.passes.formulas.builder import current
from onnx_strata.passes.formulas.language import Tensor, clamp, elementwise, equal, primitive, reduce_axes, require
from onnx_strata.passes.formulas.operands import axis_of
from onnx_strata.passes.formulas.registry import lowers
from onnx_strata.passes.formulas.routine import Routine
from onnx_strata.passes.formulas.structure.movement import gather


def counted(count: Tensor, most: Dim) -> Dim:
    """The extent that a scalar holds, which the caller knows to be at most `most`."""
    known = count.known()
    return current().extent(clamp(count.index_at(), 0, most)) if known is None else int(known)


def largest_count(counts: Tensor, most: Dim) -> Dim:
    """The largest of some counts as an extent, which the caller knows to be at most `most`."""
    return clamp(reduce_axes("max", counts, range(counts.rank), keepdims=False).index_at(), 0, most)


def true_places(marks: Tensor) -> Tensor:
    """The indices of the true elements, in row-major order: one row for each axis, and one column for each element."""
    count = counted(reduce_axes("add", marks.astype(I32), range(marks.rank), keepdims=False), marks.size)
    r = Routine()
    y, found = r.array(I64, [marks.rank, count]), r.variable(0)
    for i in r.ranges(marks.shape):
        with r.when(marks.at(*i)):
            for d in range(marks.rank):
                y[d, found.get] = i[d]
            found.set(found.get + 1)
    return r.finish(y)[0]


def true_positions(marks: Tensor) -> Tensor:
    """`true_places` of a vector, as a vector."""
    places = true_places(marks)
    return places.reshape(places.shape[1])


def components(x: Expr) -> list[Expr]:
    """The two parts of a complex number, or any other element itself."""
    return [primitive("real")(x), primitive("imag")(x)] if x.dtype.kind == "complex" else [x]


@lowers("NonZero")
def non_zero(x: Tensor) -> Tensor:
    """A string counts as zero if it is empty."""
    return true_places(elementwise(lambda v: ~all_of(equal(c, scalar.zero(c.dtype)) for c in components(v)), x))


@lowers("Compress", widen=False)
def compress(x: Tensor, condition: Tensor, *, axis: int | None) -> Tensor:
    """As in NumPy, the condition may be longer than the axis if it is false there."""
    require(condition.rank == 1, f"the condition is {condition}, and must be a vector")
    x = x.reshape(x.size) if axis is None else x
    return gather(x, true_positions(condition), axis=axis_of(axis or 0, x.rank))
