"""What IR costs, at any level."""

from __future__ import annotations

from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp

from onnx_strata.dialects import loop
from onnx_strata.dialects.settings import Settings
from onnx_strata.dialects.storage import byte_size
from onnx_strata.dialects.text import levels_of
from onnx_strata.driver.pass_manager import PassManager
from onnx_strata.passes.finishing.place_weights import weight_bytes
from onnx_strata.passes.loop.memory.liveness import Liveness
from onnx_strata.passes.loop.plan_buffers import peak_of
from onnx_strata.passes.onnx.lower_to_tensor import LowerToTensor
from onnx_strata.passes.tensor.lower_to_loops import LowerToLoops


class Costs(NamedTuple):
    """At the largest shapes, with each call counted once."""

    kernels: int
    calls: int
    multiply_adds: int
    bytes_moved: int
    """The sizes of the buffers that each call is given."""
    peak_bytes: int
    weight_bytes: int


def costs_of(module: ModuleOp) -> Costs:
    """Above the loop level, those of the program that lowering a copy gives, with no other pass."""
    if "loop" not in (levels := levels_of(module)):
        module = module.clone()
        PassManager([LowerToTensor(), LowerToLoops()] if "onnx" in levels else [LowerToLoops()]).run(module)
    liveness, settings = Liveness(module), Settings.of(module)
    kernels = loop.kernels_by_name(module)
    calls = [kernels[step.callee] for step in liveness.steps if isinstance(step, loop.CallOp)]
    return Costs(
        len(set(calls)),
        len(calls),
        sum(kernel.macs for kernel in calls),
        sum(byte_size(parameter.type, settings) for kernel in calls for parameter in kernel.parameters),
        peak_of(module).live_bytes,
        weight_bytes(module),
    )
