"""Packs weights so that a tile reads its own from end to end."""

from __future__ import annotations

from typing import Any

import numpy as np

from onnx_strata.dialects import dtypes, index, scalar
from onnx_strata.dialects.expr import Dim, Expr
from onnx_strata.passes.loop.tiling.tiler import Span

PANELS = "panels"


class Panels:
    """Weights in panels of `width` columns. Within a panel, each step of the depth has all its columns together.

    `weights` is an array of batch by columns by steps, and then by the weights that one step takes from a column, if
    they are several. The last panel is filled up with zeros to a `multiple` of columns.
    """

    def __init__(self, weights: Any, width: int, multiple: int, name: str = PANELS) -> None:
        self.name, self.multiple, self.dtype = name, multiple, dtypes.from_numpy(weights.dtype)
        weights = weights.reshape(*weights.shape[:3], -1)
        batch, columns, self.steps, self.per_step = weights.shape
        self.columns = self.padded(columns)
        self.array = np.zeros((batch, self.columns, self.steps * self.per_step), weights.dtype)
        for first in range(0, columns, width):
            panel = weights[:, first : first + width].swapaxes(1, 2)
            place = self.array[:, first : first + width].reshape(batch, self.steps, -1, self.per_step)
            place[:, :, : panel.shape[2]] = panel

    def padded(self, columns: Dim) -> int:
        return int(index.ceildiv(columns, self.multiple)) * self.multiple

    def load(self, batch: Dim, panel: Span, step: Dim, column: Dim, mask: Expr = index.TRUE) -> Expr:
        """The first weight of one step and one column within a panel."""
        position = (batch * self.columns + panel.first) * self.steps + step * self.padded(panel.size) + column
        return scalar.load(self.name, [position * self.per_step], self.dtype, mask)
