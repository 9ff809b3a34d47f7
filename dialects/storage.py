"""The bytes that tensors take in C, and the memory that a finished program says it has."""

from __future__ import annotations

import math
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp

from onnx_strata.dialects import loop
from onnx_strata.dialects.core import module_entry, set_module_entry
from onnx_strata.dialects.diagnostics import CompileError
from onnx_strata.dialects.dtypes import DType
from onnx_strata.dialects.settings import Settings
from onnx_strata.dialects.types import TensorType

WEIGHTS = "strata.weights"
"""The module's attribute that holds its `WeightStorage`."""
WEIGHTS_HEAD_SIZE = 64
"""The bytes of a file of weights that come before its first weight."""


def element_bits(dtype: DType, settings: Settings) -> int:
    return dtype.bits or 8 * (settings.max_string + 1)


def element_alignment(dtype: DType) -> int:
    """In bytes. A complex number is two floats."""
    return max(dtype.bits // (16 if dtype.kind == "complex" else 8), 1)


def byte_size(tensor: TensorType, settings: Settings) -> int:
    """The most bytes that a tensor of this type takes in C."""
    return math.ceil(tensor.capacity * element_bits(tensor.dtype, settings) / 8)


def arena_alignment(settings: Settings) -> int:
    return max(4 * settings.machine.lanes, 16)


def arena_places(module: ModuleOp) -> dict[loop.BufferOp, range]:
    """The bytes of each buffer that has an offset."""
    settings, buffers = Settings.of(module), loop.ops_in(loop.program_of(module).statements(), loop.BufferOp)
    return {op: range(op.offset, op.offset + byte_size(op.type, settings)) for op in buffers if op.offset is not None}


def arena_size(module: ModuleOp) -> int:
    """The bytes that the planned buffers span."""
    return max((place.stop for place in arena_places(module).values()), default=0)


class WeightStorage(NamedTuple):
    """Where the weights go: `mode` is one of those of `--weights`, and never `auto`."""

    mode: str
    text_copy: bool = False
    """Whether the C prefers a copy of the binary file as text."""

    @property
    def has_file(self) -> bool:
        return self.mode in ("incbin", "external")

    def store(self, module: ModuleOp) -> None:
        set_module_entry(module, WEIGHTS, self._asdict() if self.text_copy else {"mode": self.mode})

    @staticmethod
    def of(module: ModuleOp) -> WeightStorage:
        if "mode" not in (entries := module_entry(module, WEIGHTS)):
            raise CompileError("the weights have no place", help="run place-weights first")
        return WeightStorage(entries["mode"], bool(entries.get("text_copy")))
