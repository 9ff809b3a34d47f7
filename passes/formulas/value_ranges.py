"""Bounds of integers that are computed from data, such as the count of a mask's true elements."""

from __future__ import annotations

from xdsl.ir import SSAValue

from onnx_strata.dialects import index, scalar
from onnx_strata.dialects.expr import Expr, find, rewrite
from onnx_strata.dialects.tensor import ComputeOp

_DEEPEST = 8


def ranged(expr: Expr, depth: int = _DEEPEST) -> Expr:
    """An expression whose `lo` and `hi` hold for `expr`, and take in how the tensors that it reads were computed."""
    stand_ins = {}
    for n, load in enumerate(find([expr], "load") if depth else ()):
        if load.dtype.is_integer and (element := _element(load.tensor)) is not None:
            own = ranged(element, depth - 1)
            if own.lo > -scalar.INDEX_LIMIT and own.hi < scalar.INDEX_LIMIT:
                # A masked load gives zero.
                symbol = index.symbol(f"element.{depth}.{n}", min(own.lo, 0), max(own.hi, 0))
                stand_ins[load] = scalar.cast(symbol, load.dtype)
    return rewrite([expr], given=stand_ins)[0]


def _element(value: SSAValue) -> Expr | None:
    """The formula of every element, where there is one."""
    if not isinstance(op := value.owner, ComputeOp):
        return None
    write = op.writes[op.results.index(value)]
    return write.args[0] if write.destination is None else None
