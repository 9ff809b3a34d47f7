"""Convolutions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnx_strata.dialects.expr import Expr
from onnx_strata.passes.formulas.language import Tensor, compute, equal, require, require_shape, sum_over, where, within
from onnx_strata.passes.formulas.registry import lowers
from onnx_strata.passes.formulas.window import Window


@lowers("Conv")
def conv(
    x: Tensor,
    w: Tensor,
    b: Tensor | None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    **geometry: Any,
) -> Tensor:
    require(x.rank == w.rank >= 3, f"input {x} and weight {w} must have the same rank, at least 3")
    filters, depth, *kernel = w.shape
    fits = equal(x.shape[1], depth * group) & equal(filters % max(group, 1), 0)
    require(fits, f"input {x} and weight {w} do not fit together in {group} group{'s' * (group != 1)}")
    require_shape(w, (filters, depth, *(kernel_shape or kernel)), "the weight")
    window = Window(x.shape[2:], kernel, **geometry)

    def element(n: Expr, m: Expr, *position: Expr) -> Expr:
        def term(c: Expr, *tap: Expr) -> Expr:
            source = window.source(position, tap)
            channel = m // (filters // group) * depth + c
            return where(within(source, x.shape[2:]), x[n, channel, *source] * w.at(m, c, *tap), 0)

        total = sum_over((depth, *kernel), term)
        return total if b is None else total + b.at(m)

    if b is not None:
        require_shape(b, [filters], "the bias")
    return compute((x.shape[0], filters, *window.output), element)
