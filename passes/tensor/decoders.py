"""Finds the ops that only decode constants, such as the widening of float16 weights or the scaling of int8 ones."""

from __future__ import annotations

from xdsl.ir import Operation

from onnx_strata.dialects.core import constant_of
from onnx_strata.dialects.expr import walk
from onnx_strata.dialects.tensor import ComputeOp
from onnx_strata.passes.base import erase_dead, insert_before

_CHEAP = {"cast", "bitcast", "add", "sub", "mul", "neg", "and", "or", "shl", "shr", "select", "load", "write"}


def sink_decoders(root: Operation) -> set[Operation]:
    """Gives the decoders, after copying each into the loops and branches whose reductions read it."""
    found: dict[Operation, None] = {}
    for op in root.walk():
        if _is_cheap(op) and all(constant_of(each) is not None or each.owner in found for each in op.operands):
            found[op] = None
    sunk: set[Operation] = set()
    for op in reversed(found):
        for use in list(op.results[0].uses):
            user = use.operation
            if user.parent is not op.parent and (user in sunk or (isinstance(user, ComputeOp) and user.reductions)):
                insert_before(user, copy := op.clone())
                user.operands[use.index] = copy.results[0]
                sunk.add(copy)
    if sunk:
        erase_dead(root)
    return {*found, *sunk}


def _is_cheap(op: Operation) -> bool:
    if not isinstance(op, ComputeOp) or not op.operands or len(op.results) > 1 or not op.is_plain():
        return False
    return all(expr.op in _CHEAP for expr in walk(op.held_writes, lambda expr: expr.reads))
