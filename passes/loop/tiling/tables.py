"""Stores tied weights once: a lookup table is read from the panels of a product that has the same values."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from onnx_strata.dialects import loop, scalar
from onnx_strata.dialects.expr import Expr, find, rewrite
from onnx_strata.dialects.loop import CallOp, KernelOp, WeightOp

_WORTH_SHARING = 1 << 12
"""Elements."""


class Table(NamedTuple):
    """Values that can be read back from a product's panels."""

    values: Any
    """Columns by the depth."""
    element: Callable[[Expr, Expr, Expr], Expr]
    """The value at a column and a place in the depth, under a mask."""

    def is_held_by(self, weight: WeightOp) -> bool:
        array, values = weight.constant.array, self.values
        if (
            array.dtype != values.dtype
            or array.size != values.size
            or array.size < _WORTH_SHARING
            or array.dtype == object
        ):
            return False
        rows = array.reshape(values.shape)
        return all(np.ascontiguousarray(values[part]).tobytes() == rows[part].tobytes() for part in (0, slice(None)))


def only_looks_up(kernel: KernelOp, parameter: str) -> bool:
    """Whether data picks each element that it reads of that parameter. Such a kernel reads a small share of it."""
    accesses = [each for each in loop.accesses_in(kernel.statements()) if each.buffer == parameter]
    return bool(accesses) and all(each.op == "load" and scalar.address(each).reads for each in accesses)


def read_from_panels(
    kernel: KernelOp, call: CallOp, parameter: str, table: Table, panels: Mapping[str, WeightOp]
) -> None:
    """table[i * depth + k]  ->  the panels' element at column i and step k. `panels` go by the names in `table`."""
    depth, used = table.values.shape[1], dict[str, WeightOp]()

    def rule(expr: Expr) -> Expr | None:
        if expr.op != "load" or expr.buffer != parameter:
            return None
        address = scalar.address(expr)
        value = table.element(address // depth, address % depth, expr.args[-1])
        own = {load for load in find([value], "load") if load not in find(expr.args, "load")}
        used.update({f"{parameter}_{load.buffer}": panels[load.buffer] for load in own})
        moved = {load: scalar.moved(load, f"{parameter}_{load.buffer}", scalar.subscripts(load)) for load in own}
        return rewrite([value], given=moved)[0]

    kernel.set_statements(loop.rewritten(kernel.statements(), rule))
    pairs = [(each, buffer) for each, buffer in kernel.arguments(call) if each.name != parameter]
    pairs += [(loop.Parameter(name, weight.type), weight.buffer) for name, weight in used.items()]
    kernel.set_parameters(each for each, _ in pairs)
    call.redirect(call.callee, (buffer for _, buffer in pairs))
