"""The `fuse-arithmetic` pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from onnx_strata.dialects.core import constant_of, name_of, nodes_of, operands_within, set_module_entry
from onnx_strata.dialects.onnx import OPSETS, OnnxOp, is_op, onnx_op, opsets_of
from onnx_strata.dialects.types import TensorType
from onnx_strata.passes.base import Pass, blocks_of, erase, erase_dead, insert_for, replace, replace_results
from onnx_strata.passes.formulas.numeric.extended import FUSED_DOMAIN

_CHAINS = ("AddAdd", "AddMul", "MulAdd", "MulMul", "SubMul", "MulSub")


@dataclass(frozen=True)
class FuseArithmetic(Pass):
    """Rewrites pairs of Add, Sub and Mul on floats into the fused operators of `onnx_extended.ortops.optim.cuda`.

    A chain of two becomes AddAdd, AddMul, MulAdd, MulMul, SubMul or MulSub, and two nodes with a common operand become
    AddSharedInput or MulSharedInput. `1 - x` becomes NegXplus1, and `x * Sigmoid(x)` MulSigmoid. Nothing is
    reassociated. It is meant for `--emit=onnx`; the default pipeline fuses more at the tensor level, and leaves it out.
    """

    name = "fuse-arithmetic"
    levels = ("onnx",)

    def run(self, module: ModuleOp) -> None:
        for block in blocks_of(module):
            for fuse in (_fuse_unary, _fuse_chain):
                for op in _arithmetic(block):
                    fuse(op)
            _fuse_shared_inputs(block)
        erase_dead(module)
        if any(isinstance(op, OnnxOp) and op.domain == FUSED_DOMAIN for op in module.walk()):
            opsets = {domain or "ai.onnx": version for domain, version in opsets_of(module).items()}
            set_module_entry(module, OPSETS, opsets | {FUSED_DOMAIN: opsets.get(FUSED_DOMAIN, 1)})


def _is_arithmetic(op: Operation | Block) -> bool:
    """Attributes are those of the old broadcasting rule, which the fused operators do not have."""
    if not isinstance(op, OnnxOp) or not is_op(op, "Add", "Sub", "Mul") or op.written:
        return False
    return isinstance(own := op.results[0].type, TensorType) and own.dtype.is_float


def _arithmetic(block: Block) -> list[OnnxOp]:
    return [op for op in block.ops if isinstance(op, OnnxOp) and _is_arithmetic(op)]


def _private_producer(value: SSAValue, user: OnnxOp) -> OnnxOp | None:
    """The node behind an operand, if nothing else needs it and absorbing it would not move it into a loop."""
    owner = value.owner
    return owner if isinstance(owner, OnnxOp) and owner.parent is user.parent and value.has_one_use() else None


def _replace(op: OnnxOp, op_type: str, operands: Sequence[SSAValue], absorbed: Sequence[OnnxOp], **flags: int) -> None:
    replace(op, onnx_op(op_type, FUSED_DOMAIN).make(operands, op.result_types, flags), absorbed)
    for each in absorbed:
        erase(each)


def _fuse_unary(op: OnnxOp) -> None:
    """1 - x  ->  NegXplus1(x);  x * Sigmoid(x)  ->  MulSigmoid(x)"""
    a, b = op.operands
    one = constant_of(a)
    if op.op_type == "Sub" and one is not None and (one == 1).all() and b.type == op.result_types[0]:
        _replace(op, "NegXplus1", [b], [])
        return
    for x, gate in ((a, b), (b, a)):
        inner = _private_producer(gate, op)
        if op.op_type == "Mul" and inner and is_op(inner, "Sigmoid") and inner.operands[0] is x:
            _replace(op, "MulSigmoid", [x], [inner])
            return


def _fuse_chain(op: OnnxOp) -> None:
    """(x + y) * z  ->  AddMul(x, y, z), and the like;  z - x * y  ->  MulSub(x, y, z) with `negative`"""
    for side, value in enumerate(op.operands):
        inner = _private_producer(value, op)
        if inner and _is_arithmetic(inner) and (chain := inner.op_type + op.op_type) in _CHAINS:
            flags = {"negative": 1} if side and op.op_type == "Sub" else {}
            _replace(op, chain, [*inner.operands, op.operands[1 - side]], [inner], **flags)
            return


def _fuse_shared_inputs(block: Block) -> None:
    """x + y, x + z  ->  AddSharedInput(x, y, z), where nothing reads the first sum before the second is computed."""
    unread: dict[SSAValue, OnnxOp] = {}
    for op in list(block.ops):
        for value in operands_within(op):
            unread.pop(value, None)
        if not isinstance(op, OnnxOp) or not _is_arithmetic(op) or op.op_type == "Sub":
            continue
        peers = (first for first in unread.values() if first.op_type == op.op_type)
        if first := next((first for first in peers if set(first.operands) & set(op.operands)), None):
            del unread[first.results[0]]
            _join(first, op)
        else:
            unread[op.results[0]] = op


def _join(first: OnnxOp, second: OnnxOp) -> None:
    pair = first, second
    shared = next(value for value in first.operands if value in second.operands)
    others = [op.operands[1] if op.operands[0] is shared else op.operands[0] for op in pair]
    types, names = [op.result_types[0] for op in pair], [name_of(op.results[0]) for op in pair]
    both = onnx_op(f"{first.op_type}SharedInput", FUSED_DOMAIN).make([shared, *others], types)
    insert_for(second, both, nodes_of(pair), names)
    for op, result in zip(pair, both.results):
        replace_results(op, [result])
