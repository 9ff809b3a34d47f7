"""Questions about a compute op's axes, and the reshaping of them, for choosing layouts and strips."""

from __future__ import annotations

import math
from dataclasses import dataclass

from onnx_strata.dialects import index, scalar
from onnx_strata.dialects.core import constant_of
from onnx_strata.dialects.expr import Expr, find, rewrite, substitute, walk
from onnx_strata.dialects.tensor import ComputeOp, reduced_axes
from onnx_strata.dialects.types import tensor_type


def position_of(load: Expr) -> Expr:
    """The row-major position of the element that a load reads."""
    if "position" not in load.memo:
        load.memo["position"] = index.flatten(scalar.subscripts(load), tensor_type(load.tensor).shape)
    return load.memo["position"]


@dataclass
class Nest:
    """A compute op's axes and writes, apart from the op so that they can be rearranged."""

    axes: list[Expr]
    writes: list[Expr]

    @staticmethod
    def of(op: ComputeOp) -> Nest:
        return Nest(op.axes, op.writes)

    @property
    def reduced(self) -> list[Expr]:
        return reduced_axes(self.writes)

    @property
    def steps(self) -> float:
        """The most steps that its innermost loop takes in all."""
        return index.most_points([*self.axes, *self.reduced])

    def hot_loads(self) -> list[Expr]:
        """The loads of its innermost loops."""
        bodies = [total.args[0] for total in find(self.writes, "reduce")]
        return find(bodies or self.writes, "load")

    def guarded(self) -> set[Expr]:
        """The axes on which it depends whether a hot load happens."""
        return {axis for load in self.hot_loads() for axis in load.args[-1].vars}

    def reuse(self, load: Expr) -> float:
        """How often a hot load reads each element that it reads."""
        elements = min(index.most_points(self.axes_of(load)), tensor_type(load.tensor).capacity)
        return self.steps / max(elements, 1)

    def axes_of(self, load: Expr) -> list[Expr]:
        used = {axis for i in scalar.subscripts(load) for axis in i.vars}
        return [axis for axis in [*self.axes, *self.reduced] if axis in used]

    def can_pack(self, load: Expr) -> bool:
        """Whether it reads a constant that can be stored in the order of the axes, at about the same size."""
        indices = scalar.subscripts(load)
        if (array := constant_of(load.tensor)) is None or index.symbols(indices) or any(i.reads for i in indices):
            return False
        return index.most_points(self.axes_of(load)) <= 2 * array.size

    def split_divided_axes(self) -> None:
        """Makes addresses affine where that only takes cutting an axis in two: i = d * a + b for i // d and i % d."""
        while found := self._divided_axis():
            axis, outer, inner = found
            self.writes = substitute(self.writes, {axis: outer * index.extent(inner) + inner})
            self.axes = [part for each in self.axes for part in ((outer, inner) if each is axis else (each,))]

    def _divided_axis(self) -> tuple[Expr, Expr, Expr] | None:
        """A constant can be packed instead, so it counts only where it has a value for each block of a sum."""
        for load in self.hot_loads():
            is_constant = constant_of(load.tensor) is not None
            for expr in walk([position_of(load)]):
                if expr.op not in ("floordiv", "mod") or (axis := expr.args[0]).op != "var":
                    continue
                if is_constant and (axis in self.axes or self.can_pack(load)):
                    continue
                count = index.divide_exactly(index.extent(axis), expr.args[1])
                if count is not None and count != 1 and expr.args[1].lo > 0 and not expr.args[1].reads:
                    return axis, index.var(f"{axis.name}a", count), index.var(f"{axis.name}b", expr.args[1])
        return None

    def order_reductions(self, last: Expr | None) -> None:
        """Runs each reduction's axes in the order of memory, with `last` innermost."""

        def reorder(total: Expr) -> Expr | None:
            if total.op != "reduce":
                return None
            loads = sorted(find(total.args[:1], "load"), key=lambda load: constant_of(load.tensor) is not None)

            def distance(axis: Expr) -> float:
                stride = index.stride(position_of(loads[0]), axis) if loads else 0
                if axis is last:
                    return -1
                return 1 if stride is None else abs(index.largest(stride)) or math.inf

            return scalar.reduction(total.reducer, sorted(total.args[1:], key=distance, reverse=True), total.args[0])

        self.writes = rewrite(self.writes, reorder)
