"""A pass with a deliberate bug, which docs/verification.md tracks down with --check-each. Do not use it."""

from dataclasses import dataclass

from onnx_strata.plugin import Pass, erase_dead, insert_before, is_op, replace


@dataclass(frozen=True)
class ReluAfterPool(Pass):
    """Pool(Relu(x))  ->  Relu(Pool(x)), which has fewer elements to clamp. Wrong on purpose."""

    name = "relu-after-pool"
    levels = ("onnx",)

    def run(self, module):
        for pool in list(module.walk()):
            # The bug: Relu commutes with a maximum, but not with an average.
            if is_op(pool, "MaxPool", "AveragePool") and is_op(relu := pool.inputs[0].owner, "Relu"):
                insert_before(pool, early := pool.make(relu.inputs, pool.result_types, pool.written))
                replace(pool, relu.make(early.results, pool.result_types))
        erase_dead(module)
