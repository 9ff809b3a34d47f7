"""The `fuse-log-sum-exp` pass."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp

from onnx_strata.dialects.core import constant_of
from onnx_strata.dialects.onnx import OnnxOp, is_op, onnx_op
from onnx_strata.dialects.settings import Settings
from onnx_strata.passes.base import Pass, erase_dead, replace


@dataclass(frozen=True)
class FuseLogSumExp(Pass):
    """Turns Log(ReduceSum(Exp(x - ReduceMax(x)))), the heart of a spelt-out LogSoftmax, into one ReduceLogSumExp.

    The sum is 1 plus the other terms, so adding them up rounds away the small log-probability of a confident class;
    ReduceLogSumExp keeps it. It changes rounding, so it does nothing under `--strict-float`.
    """

    name = "fuse-log-sum-exp"
    levels = ("onnx",)

    def run(self, module: ModuleOp) -> None:
        if Settings.of(module).strict_float:
            return
        for op in list(module.walk()):
            if isinstance(op, OnnxOp) and is_op(op, "Log"):
                _fuse(op)
        erase_dead(module)


def _producer(op: OnnxOp | None, position: int, op_type: str) -> OnnxOp | None:
    owner = op.operands[position].owner if op else None
    return owner if isinstance(owner, OnnxOp) and is_op(owner, op_type) else None


def _fuse(log: OnnxOp) -> None:
    """Log(ReduceSum(Exp(shifted)))  ->  ReduceLogSumExp(shifted),  where shifted = x - ReduceMax(x)"""
    total = _producer(log, 0, "ReduceSum")
    powers = _producer(total, 0, "Exp")
    shifted = _producer(powers, 0, "Sub")
    peak = _producer(shifted, 1, "ReduceMax")
    if not (total and powers and shifted and peak) or peak.operands[0] is not shifted.operands[0]:
        return
    operands, attributes = [*powers.operands, *total.operands[1:]], {name: total.attr(name) for name in total.written}
    if 13 <= total.opset() < 18:  # ReduceSum takes its axes as an operand, and ReduceLogSumExp does not yet
        axes = constant_of(operands.pop()) if len(operands) > 1 else None
        if axes is None or axes.size == 0:
            return
        attributes = {"axes": axes.ravel().tolist(), "keepdims": total.attr("keepdims", 1)}
    fused = onnx_op("ReduceLogSumExp").make(operands, log.result_types, attributes, opset=total.own_opset)
    replace(log, fused, [powers, total])
