"""Tells the states that grow, such as a key-value cache, from other tensors. No pass should copy one."""

from __future__ import annotations

from xdsl.ir import Block, SSAValue

from onnx_strata.dialects.core import GraphOp
from onnx_strata.dialects.tensor import ComputeOp, formula_of


def is_cache(value: SSAValue) -> bool:
    """Whether it is a state that has been written into."""
    root = value
    while isinstance(op := root.owner, ComputeOp) and (start := op.destination(op.results.index(root))):
        root = start
    graph = root.owner.parent_op() if isinstance(root.owner, Block) and root is not value else None
    return isinstance(graph, GraphOp) and root in graph.state_arguments


def views_cache(value: SSAValue) -> bool:
    """Whether it is a cache, or only moves the elements of one."""
    while (write := formula_of(value)) is not None:
        if write.args[0].op != "load":
            return False
        value = write.args[0].tensor
    return is_cache(value)
