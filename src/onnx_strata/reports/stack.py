"""Estimates the stack of an optimised build. Only the C compiler knows it exactly, and `Session.measure` finds that."""

from __future__ import annotations

import math

from xdsl.dialects.builtin import ModuleOp

from onnx_strata.dialects import loop
from onnx_strata.dialects.settings import Settings

_KERNEL_WORDS = 48
"""Saved and spilt scalar registers."""
_ENTRY_WORDS = 24


def _word(settings: Settings) -> int:
    platform = settings.machine.platform
    return platform.pointer_bits // 8 if platform else 8


def kernel_stack(kernel: loop.KernelOp, settings: Settings) -> int:
    """Its local arrays as if none were in registers, and room to spill the scalar and vector registers."""
    target, arrays = settings.machine, [op for op in loop.descend(kernel.statements()) if isinstance(op, loop.LocalOp)]
    vectors = 4 * target.lanes * target.registers * (target.lanes > 1)
    return sum(map(_local_bytes, arrays)) + vectors + _KERNEL_WORDS * _word(settings)


def _local_bytes(op: loop.LocalOp) -> int:
    dtype = op.type.dtype
    return math.prod(max(int(n), 1) for n in op.type.shape) * dtype.lanes * max(dtype.bits // 8, 1)


def stack_estimate(module: ModuleOp) -> int:
    """The entry function and its deepest kernel, which calls no other. The C library's functions are left out."""
    settings = Settings.of(module)
    deepest = max((kernel_stack(kernel, settings) for kernel in loop.kernels_of(module)), default=0)
    return _ENTRY_WORDS * _word(settings) + deepest
