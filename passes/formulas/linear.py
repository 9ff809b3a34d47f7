"""Matrix products."""

from __future__ import annotations

from onnx_strata.dialects.dtypes import F64
from onnx_strata.dialects.expr import Expr
from onnx_strata.passes.formulas.language import (
    Tensor,
    broadcast_shapes,
    cast,
    compute,
    elementwise,
    equal,
    require,
    sum_over,
)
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
        return sum_over(
            depth,
            lambda k: (
                a.broadcast_at((*outer, *row, k), (*batch, *a.shape[-2:]))
                * b.broadcast_at((*outer, k, *column), (*batch, *b.shape[-2:]))
            ),
        )

    return compute((*batch, *rows, *columns), element)


def _scaled(x: Tensor, factor: float) -> Tensor:
    exact = x.dtype.is_float or factor == int(factor)
    return x * factor if exact else elementwise(lambda v: cast(cast(v, F64) * factor, v.dtype), x)


@lowers("Gemm")
def gemm(
    a: Tensor, b: Tensor, c: Tensor | None, *, alpha: float, beta: float, transA: int, transB: int, broadcast: int = 1
) -> Tensor:
    """Y = alpha * A B + beta * C, with A and B optionally transposed."""
    require(a.rank == b.rank == 2, f"{a} and {b} must be matrices")
    product = _scaled(matmul(a.T if transA else a, b.T if transB else b), alpha)
    if c is None or beta == 0:
        return product
    return product + _scaled(c, beta).expand(product.shape)
