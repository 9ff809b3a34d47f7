"""Finds a softmax of quantised values, and gives it as a ratio of integers."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from onnx_strata.dialects import scalar
from onnx_strata.dialects.dtypes import F32, I32, I64
from onnx_strata.dialects.expr import Expr, substitute
from onnx_strata.dialects.tensor import ComputeOp
from onnx_strata.passes.tensor.quantized.linear import linear
from onnx_strata.passes.tensor.quantized.tables import look_up
from onnx_strata.passes.tensor.quantized.workspace import Workspace

_UNIT = 1 << 30
"""exp(0), in the table."""
_RELATIVE_ERROR = 2.0**-18


def _behind(load: Expr, op: str) -> Expr | None:
    """The formula of the loaded element, if its outermost operation is `op`."""
    producer = load.attr.owner if load.op == "load" else None
    if not isinstance(producer, ComputeOp) or len(producer.results) > 1 or not producer.is_plain():
        return None
    (write,) = producer.writes
    places = {axis: i for axis, i in zip(scalar.subscripts(write), scalar.subscripts(load)) if axis.op == "var"}
    (formula,) = substitute(write.args[:1], places)
    return formula if formula.op == op else None


def integer_softmax(ratio: Expr, inlined: Callable[[Expr], Expr], space: Workspace) -> Expr | None:
    """For exp(x - max(x)) / sum(exp(x - max(x))), as the formulas write it.

    The sum holds exp(0), so a table of exp that is exact only to a fixed place is exact enough for every row.
    """
    if ratio.op != "div" or (power := _behind(ratio.args[0], "exp")) is None:
        return None
    shifted, total = _behind(power.args[0], "sub"), _behind(ratio.args[1], "reduce")
    if shifted is None or total is None or total.attr != "add" or total.args[0].attr is not ratio.args[0].attr:
        return None
    peak, row = _behind(shifted.args[1], "reduce"), total.args[0]
    if peak is None or peak.attr != "max" or peak.args[1:] != total.args[1:]:
        return None
    if peak.args[0].attr is not shifted.args[0].attr or peak.args[0].args != row.args:
        return None
    form = linear(inlined(shifted.args[0]))
    if form is None or form.single is None or form.single[1].op != "const" or not form.single[1].lo > 0:
        return None
    (x, scale), own = form.single, scalar.subscripts(ratio.args[0])
    if x.dtype is not I32 or x.hi - x.lo >= 1 << 16 or shifted.args[0].args != ratio.args[0].args:
        return None
    along_row = {i: k for i, k in zip(own, scalar.subscripts(row)) if i is not k}
    (each,) = substitute([x], along_row)
    greatest = space.stored(scalar.reduction("max", total.args[1:], each))
    values = np.rint(np.exp(-scale.attr * np.arange(x.hi - x.lo + 1)) * _UNIT).astype(np.int64)
    looked_up = scalar.cast(look_up(values, greatest - x, values * _RELATIVE_ERROR + 1, I32, space), I64)
    added = space.stored(scalar.reduction("add", total.args[1:], substitute([looked_up], along_row)[0]))
    share = scalar.apply("min", scalar.apply("max", looked_up, 0), _UNIT)
    return scalar.cast(share, F32) / scalar.cast(scalar.apply("max", added, 1), F32)
