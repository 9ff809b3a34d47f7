"""Triangles, diagonals and determinants of matrices."""

from __future__ import annotations

from onnx_strata.dialects import dtypes, scalar
from onnx_strata.dialects.dtypes import INDEX
from onnx_strata.dialects.expr import Dim, Expr
from onnx_strata.dialects.scalar import const
from onnx_strata.passes.formulas.language import Tensor, compute, equal, require, where
from onnx_strata.passes.formulas.operands import dims, item_of
from onnx_strata.passes.formulas.registry import lowers, lowers_contrib
from onnx_strata.passes.formulas.routine import Array, Routine


@lowers("Trilu", widen=False)
@lowers_contrib("Trilu", widen=False)
def trilu(x: Tensor, k: Tensor | None, *, upper: int = 1) -> Tensor:
    require(x.rank >= 2, f"{x} must have at least two axes")
    diagonal = 0 if k is None else item_of(k, INDEX)

    def element(*i: Expr) -> Expr:
        offset = i[-1] - i[-2]
        return where(offset >= diagonal if upper else offset <= diagonal, x.at(*i), scalar.zero(x.dtype))

    return compute(x.shape, element)


@lowers("EyeLike", widen=False)
def eye_like(x: Tensor, *, dtype: int | None, k: int) -> Tensor:
    require(x.rank == 2, f"{x} must be a matrix")
    own, (diagonal,) = x.dtype if dtype is None else dtypes.from_onnx(dtype), dims([k])
    return compute(x.shape, lambda i, j: where(equal(j - i, diagonal), const(1, own), scalar.zero(own)))


def _pivot(r: Routine, a: Array, k: Expr, n: Dim) -> Expr:
    """Swaps the row below k with the largest entry in column k into row k, and gives whether any rows moved."""
    best = r.variable(k)
    for i in r.range(n - k):
        with r.when(~(abs(a[k + i, k]) <= abs(a[best.get, k]))):
            best.set(k + i)
    for j in r.range(n - k):
        held = r.let(a[k, k + j])
        a[k, k + j] = a[best.get, k + j]
        a[best.get, k + j] = held
    return best.get > k


@lowers("Det")
def det(x: Tensor) -> Tensor:
    """Gaussian elimination with partial pivoting."""
    require(x.rank >= 2 and equal(*x.shape[-2:]), f"{x} must hold square matrices")
    n, r = x.shape[-1], Routine()
    a, y = r.array(x.dtype, [n, n]), r.array(x.dtype, x.shape[:-2])
    for batch in r.ranges(y.shape):
        for place in r.ranges([n, n]):
            a[place] = x[[*batch, *place]]
        product = r.variable(const(1, x.dtype))
        for k in r.range(n):
            swapped = _pivot(r, a, k, n)
            product.set(where(swapped, -product.get, product.get) * a[k, k])
            for i in r.range(n - k - 1):
                factor = r.let(where(equal(a[k, k], 0), 0, a[k + 1 + i, k] / a[k, k]))
                for j in r.range(n - k - 1):
                    a[k + 1 + i, k + 1 + j] -= factor * a[k, k + 1 + j]
        y[batch] = product.get
    return r.finish(y)[0]
