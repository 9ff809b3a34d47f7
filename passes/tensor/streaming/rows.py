"""A compute op as rows along one of its axes, and the rows of its operands that each of them reads."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from xdsl.ir import Operation, SSAValue

from onnx_strata.dialects import index, scalar
from onnx_strata.dialects.core import constant_of
from onnx_strata.dialects.expr import Expr, find, substitute, walk
from onnx_strata.dialects.tensor import ComputeOp
from onnx_strata.dialects.types import tensor_type
from onnx_strata.passes.tensor.axes import Nest

_MOST_PROBES = 512
"""An index that is not affine is bounded for this many blocks of rows."""


class Reach(NamedTuple):
    """When n rows are done, they have read below `end[n]`, and the others will read from `start[n]` on."""

    start: Any
    end: Any
    stride: float


@dataclass(eq=False)
class Stage:
    """An op whose rows are the steps of `axis`. They lie along dimension `dim` of its result, or else are reduced."""

    op: ComputeOp
    axis: Expr
    dim: int | None
    loads: dict[SSAValue, list[Expr]]
    _reaches: dict[tuple[SSAValue, int], Reach] = field(default_factory=dict)

    @property
    def result(self) -> SSAValue:
        return self.op.results[0]

    @property
    def rows(self) -> int:
        return index.largest(self.axis) + 1

    def follows(self, value: SSAValue, dim: int) -> bool:
        """Whether its rows move along this dimension of an operand."""
        positions = [scalar.subscripts(load)[dim] for load in self.loads[value]]
        if self.dim is None:
            return all(position is self.axis for position in positions)
        return all(self.axis in position.vars and not position.reads for position in positions)

    def reach(self, value: SSAValue, dim: int) -> Reach:
        if (value, dim) not in self._reaches:
            size = index.largest(tensor_type(value).shape[dim])
            ranges = [self._range(scalar.subscripts(load)[dim]) for load in self.loads[value]]
            low, high = np.min([low for low, _ in ranges], 0), np.max([high for _, high in ranges], 0)
            start = np.minimum.accumulate(np.append(low, size)[::-1])[::-1]
            end = np.maximum.accumulate(np.append(0, high + 1))
            stride = abs(high[-1] - high[0]) / max(self.rows - 1, 1)
            self._reaches[value, dim] = Reach(start.clip(0, size), end.clip(0, size), stride)
        return self._reaches[value, dim]

    def _range(self, position: Expr) -> tuple[Any, Any]:
        """The least and the greatest that an index is, for each row."""
        if isinstance(stride := index.stride(position, self.axis), int):
            rest, moved = position - stride * self.axis, stride * np.arange(self.rows)
            return moved + _finite(rest.lo), moved + _finite(rest.hi)
        block = -(-self.rows // _MOST_PROBES)
        within = index.var("row", block) if block > 1 else index.ZERO
        probes = [substitute([position], {self.axis: within + first})[0] for first in range(0, self.rows, block)]
        low, high = np.repeat([(_finite(probe.lo), _finite(probe.hi)) for probe in probes], block, 0)[: self.rows].T
        return low, high


def _finite(bound: Any) -> int:
    return int(min(max(bound, -scalar.INDEX_LIMIT), scalar.INDEX_LIMIT))


def stages_of(op: Operation, reassociates: bool) -> list[Stage]:
    """The ways to compute an op some rows at a time, outermost axis first.

    With `reassociates`, a reduction of floats may be taken in parts.
    """
    if not isinstance(op, ComputeOp) or len(op.results) != 1 or index.most_points(op.axes) == 0:
        return []
    nest, shape = Nest.of(op), tensor_type(op.results[0]).shape
    loads: dict[SSAValue, list[Expr]] = {}
    for load in find(nest.writes, "load"):
        loads.setdefault(load.tensor, []).append(load)
    # Strips along such an axis would read different weights in each step, which then could not be packed.
    packed = {v for load in nest.hot_loads() if constant_of(load.tensor) is not None for v in load.vars if nest.reduced}
    indices = scalar.subscripts(nest.writes[0])
    stages = []
    for axis in nest.axes:
        dims = [dim for dim, position in enumerate(indices) if axis in position.vars]
        if len(dims) == 1 and indices[dims[0]] is axis and shape[dims[0]] == index.extent(axis) and axis not in packed:
            stages.append(Stage(op, axis, dims[0], loads))
    if len(totals := find(nest.writes, "reduce")) == 1 and op.destination(0) is None:
        (total,) = totals
        rounds = total.dtype.is_float and total.reducer in ("add", "mul")
        if reassociates or not rounds:
            outside = {e.tensor for e in walk(nest.writes, lambda e: e is not total) if e.op == "load"}
            inside = {value: each for value, each in loads.items() if value not in outside}
            stages += [Stage(op, axis, None, inside) for axis in total.args[1:]]
    return [stage for stage in stages if stage.rows > 1]
