"""The pass of docs/write-a-pass.md. Weight decay leaves channels that no later layer reads; this removes them."""

from dataclasses import dataclass

import numpy as np

from onnx_strata import plugin
from onnx_strata.plugin import ConstantOp, TensorType, constant_of, insert_before, is_op, tensor_type


@dataclass(frozen=True)
class DropDeadChannels(plugin.Pass):
    """Leaves no channel that is computed only for a Conv to weigh by at most `threshold` of its largest weight."""

    name = "drop-dead-channels"
    levels = ("onnx",)

    threshold: float = 1e-9

    def run(self, module):
        if plugin.Settings.of(module).strict_float:
            return
        for conv in list(module.walk()):
            if is_conv(conv) and conv.attr("group", 1) == 1 and (chain := producers(conv.inputs[0])):
                weights = abs(constant_of(conv.inputs[1])).swapaxes(0, 1)
                limit = self.threshold * weights.max()
                live = np.flatnonzero([channel.max() > limit for channel in weights])
                if 0 < len(live) < len(weights):
                    narrow(chain, conv, live)
        plugin.erase_dead(module)


def is_conv(op):
    return is_op(op, "Conv") and all(constant_of(operand) is not None for operand in op.operands[1:])


def producers(value):
    """The dense Conv that makes the value's channels, then the ops that only pass them on; or nothing."""
    chain = []
    while value.has_one_use() and (is_op(op := value.owner, "Relu") or is_conv(op)):
        chain.insert(0, op)
        if is_conv(op) and op.attr("group", 1) == 1:
            return chain
        if is_conv(op) and constant_of(op.inputs[1]).shape[:2] != (op.attr("group"), 1):
            break  # grouped, but not depthwise
        value = op.inputs[0]
    return []


def narrow(chain, conv, live):
    """Rebuilds the chain with only the live channels, and the Conv to read those."""

    def sliced(value, axis):
        insert_before(conv, constant := ConstantOp(constant_of(value).take(live, axis)))
        return constant.result

    value = chain[0].inputs[0]
    for op in chain:
        old = tensor_type(op.results[0])
        new = TensorType.of(old.dtype, [old.shape[0], len(live), *old.shape[2:]])
        attributes = op.written | ({"group": len(live)} if op.attr("group", 1) > 1 else {})
        inputs = [value, *(sliced(operand, 0) for operand in op.operands[1:])]
        insert_before(conv, narrowed := op.make(inputs, [new], attributes).tag(op.nodes))
        value = narrowed.results[0]
    inputs = [value, sliced(conv.inputs[1], 1), *conv.inputs[2:]]
    plugin.replace(conv, conv.make(inputs, conv.result_types, conv.written))
