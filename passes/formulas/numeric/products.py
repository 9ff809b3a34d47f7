"""Matrix products."""

from __future__ import annotations

from onnx_strata.dialects.dtypes import F64
from onnx_strata.dialects.expr import Expr
from onnx_strata.passes.formulas.language import Tensor, broadcast_shapes, compute, equal, require, sum_over
from onnx_strata.passes.formulas.operands import require_all_below, require_shape
from onnx_strata.passes.formulas.registry import lowers


@lowers("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    """As `numpy.matmul`: leading axes broadcast, and a vector has no row or column axis."""
    require(a.rank > 0 and b.rank > 0, f"{a} and {b} must have at least one axis each")
    rows, columns, depth = a.shape[-2:-1], b.shape[-1:] if b.rank > 1 else (), a.shape[-1]
    require(equal(depth, b.shape[-1 - len(columns)]), f"the inner extents of {a} and {b} differ")
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])

    def element(*i: Expr) -> Expr:
        outer, row, column = i[: len(batch)], i[len(batch) : len(batch) + len(rows)], i[len(batch) + len(rows) :]

        def term(k: Expr) -> Expr:
            left = a.broadcast_at((*outer, *row, k), (*batch, *a.shape[-2:]))
            return left * b.broadcast_at((*outer, k, *column), (*batch, *b.shape[-2:]))

        return sum_over(depth, term)

    return compute((*batch, *rows, *columns), element)


@lowers("Gemm")
def gemm(
    a: Tensor, b: Tensor, c: Tensor | None, *, alpha: float, beta: float, transA: int, transB: int, broadcast: int = 1
) -> Tensor:
    """Y = alpha * A B + beta * C, with A and B optionally transposed. Since opset 29, A may have any rank."""
    require(b.rank == 2, f"{b} must be a matrix")
    product = matmul(a.T if transA and a.rank > 1 else a, b.T if transB else b)
    exact = a.dtype.is_float or all(factor % 1 == 0 and factor >= a.dtype.limits[0] for factor in (alpha, beta))
    wide = a.dtype if exact else F64
    y = product.astype(wide) * alpha
    if c is not None and beta != 0:
        y += (c.astype(wide) * beta).expand(y.shape)
    return y.astype(a.dtype)


@lowers("GroupedMatMul")
def grouped_matmul(x: Tensor, weights: Tensor, groups: Tensor, bias: Tensor | None, *, transB: int) -> Tensor:
    """Y[m, s] = X[m] W[g] + bias[g], where g = groups[m, s]. Only the chosen matrices are read."""
    require((x.rank, weights.rank, groups.rank) == (2, 3, 2), f"{x}, {weights} and {groups} must have ranks 2, 3 and 2")
    weights = weights.T if transB else weights
    count, depth, columns = weights.shape
    require_shape(x, [groups.shape[0], depth], "the input")
    require_all_below(groups, count, f"a group is outside [0, {count})")
    shape = [*groups.shape, columns]
    y = compute(shape, lambda m, s, n: sum_over(depth, lambda k: x.at(m, k) * weights[groups.at(m, s), k, n]))
    if bias is None:
        return y
    require_shape(bias, [count, columns], "the bias")
    return y + compute(shape, lambda m, s, n: bias[groups.at(m, s), n])
