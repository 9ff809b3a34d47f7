"""The `mark-moves` pass."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp

from onnx_strata.dialects import loop
from onnx_strata.passes.base import Pass

_LANE_BITS = 32


@dataclass(frozen=True)
class MarkMoves(Pass):
    """Marks each store of narrow elements just as they were loaded as a `move`, which is a `memcpy` in C.

    A vector holds them in lanes of 32 bits, so a move spares widening them, and may have any length.
    """

    name = "mark-moves"
    levels = ("loop",)

    def run(self, module: ModuleOp) -> None:
        for op in module.walk():
            if isinstance(op, loop.StoreOp) and op.is_copy and op.write.dtype.bits < _LANE_BITS:
                op.mark_as_move()
