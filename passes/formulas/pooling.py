"""Pools."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from onnx_strata.dialects import scalar
from onnx_strata.dialects.expr import Expr
from onnx_strata.passes.formulas.language import (
    Tensor,
    cast,
    compute,
    mean,
    reduce_axes,
    reduce_over,
    where,
    within,
)
from onnx_strata.passes.formulas.registry import lowers
from onnx_strata.passes.formulas.window import Window


def pool(op: str, x: Tensor, window: Window, finish: Callable[[Expr, Sequence[Expr]], Expr] | None = None) -> Tensor:
    """Combines with `op` the part of each window that lies in the input; `finish(total, position)` follows."""

    def element(n: Expr, c: Expr, *position: Expr) -> Expr:
        def term(*tap: Expr) -> Expr:
            source = window.source(position, tap)
            return where(within(source, x.shape[2:]), x[n, c, *source], scalar.identity(op, x.dtype))

        total = reduce_over(op, window.kernel, term)
        return finish(total, position) if finish else total

    return compute((*x.shape[:2], *window.output), element)


@lowers("MaxPool")
def max_pool(x: Tensor, *, storage_order: int = 0, **geometry: Any) -> Tensor:
    return pool("max", x, Window(x.shape[2:], **geometry))


@lowers("AveragePool")
def average_pool(x: Tensor, *, count_include_pad: int = 0, **geometry: Any) -> Tensor:
    window = Window(x.shape[2:], **geometry)
    return pool("add", x, window, lambda total, at: total / cast(window.taps(at, bool(count_include_pad)), x.dtype))


@lowers("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return mean(x, range(2, x.rank))


@lowers("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return reduce_axes("max", x, range(2, x.rank))
