"""The `merge-affine` pass."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from onnx_strata.dialects.core import nodes_of
from onnx_strata.dialects.onnx import OnnxOp, onnx_op
from onnx_strata.dialects.settings import Settings
from onnx_strata.passes.base import Pass, erase_dead, insert_for, replace
from onnx_strata.passes.onnx.affine import Affine, as_affine, constant_before


@dataclass(frozen=True)
class MergeAffine(Pass):
    """Turns each chain of Add, Sub, Mul, Div and BatchNormalization by constants into one Mul and one Add.

    It reassociates, so it does nothing under `--strict-float`.
    """

    name = "merge-affine"
    levels = ("onnx",)

    def run(self, module: ModuleOp) -> None:
        if Settings.of(module).strict_float:
            return
        chains: dict[SSAValue, tuple[Affine, list[Operation]]] = {}  # by their results
        for op in module.walk():
            if (step := as_affine(op)) is None:
                continue
            before = chains.get(step.source) if step.source.has_one_use() else None
            if before and (both := before[0].then(step)):
                del chains[step.source]
                before[1].append(op)
                chains[op.results[0]] = both, before[1]
            else:
                chains[op.results[0]] = step, [op]
        for affine, ops in reversed(chains.values()):  # last first, so that no chain's source is replaced before it
            _merge(affine, ops)
        erase_dead(module)


def _merge(affine: Affine, ops: list[Operation]) -> None:
    """x * a + b, where that takes fewer nodes than the chain."""
    steps = [("Add", affine.shift)] if affine.shift.any() else []
    if (affine.scale != 1).any() or not steps:
        steps.insert(0, ("Mul", affine.scale))
    last, value = ops[-1], affine.source
    assert isinstance(last, OnnxOp)
    if len(steps) >= len(ops) or last.opset() < 7:
        return
    for position, (op_type, array) in enumerate(steps):
        node = onnx_op(op_type).make([value, constant_before(last, array, value)], [value.type])
        if position == len(steps) - 1:
            replace(last, node, ops)
        else:
            insert_for(last, node, nodes_of(ops))
        value = node.results[0]
