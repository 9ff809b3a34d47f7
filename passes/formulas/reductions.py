"""Reductions along axes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from onnx_strata.passes.formulas.language import Tensor, axes_of, mean, reduce_axes
from onnx_strata.passes.formulas.registry import lowers

Reducer = Callable[[Tensor, Sequence[int], bool], Tensor]


def reduction(op_type: str, reducer: Reducer) -> None:
    def apply(
        x: Tensor, axes: Tensor | Sequence[int] | None, *, keepdims: int, noop_with_empty_axes: int = 0
    ) -> Tensor:
        chosen = [] if axes is None else axes_of(axes, x.rank)
        return reducer(x, chosen if chosen or noop_with_empty_axes else range(x.rank), bool(keepdims))

    lowers(op_type)(apply)


reduction("ReduceSum", partial(reduce_axes, "add"))
reduction("ReduceProd", partial(reduce_axes, "mul"))
reduction("ReduceMax", partial(reduce_axes, "max"))
reduction("ReduceMin", partial(reduce_axes, "min"))
reduction("ReduceMean", mean)
