"""Tells when a program's weights are much larger than its model's, and what avoids that."""

from __future__ import annotations

from xdsl.dialects.builtin import ModuleOp

from onnx_strata.dialects import loop
from onnx_strata.dialects.core import ConstantOp
from onnx_strata.dialects.settings import Settings
from onnx_strata.dialects.storage import byte_size
from onnx_strata.passes.finishing.place_weights import used_weights, weight_bytes

_GROWTH, _WORTH_A_NOTE = 1.5, 500_000
"""A factor, and the bytes that must be added."""


def stored_bytes(module: ModuleOp) -> int:
    """Those of a model's constants, before any pass."""
    constants = {op.value.data for op in module.walk() if isinstance(op, ConstantOp)}
    return sum(each.array.size * each.dtype.bits // 8 for each in constants)


def growth_notes(module: ModuleOp, stored: int) -> list[str]:
    size, settings, kernels = weight_bytes(module), Settings.of(module), loop.kernels_by_name(module)
    if size < max(_GROWTH * stored, stored + _WORTH_A_NOTE):
        return []
    transformed = {
        buffer
        for call in loop.ops_in(loop.program_of(module).statements(), loop.CallOp)
        if any(each.get("algorithm") == "winograd" for each in kernels[call.callee].schedules)
        for buffer in call.buffers
    }
    winograd = sum(byte_size(each.type, settings) for each in used_weights(module) if each.buffer in transformed)
    grown = f"the model's {stored / 1e6:.1f} MB of weights have become {size / 1e6:.1f} MB"
    if 2 * winograd > size - stored:
        return [f"{grown}, mostly for Winograd's faster convolutions; --disable-pass=use-winograd avoids that"]
    if settings.machine.spends_memory:
        return [f"{grown}, as they are padded to whole vectors or worked out ahead; --target=generic avoids that"]
    return []
