"""The geometry that convolutions and pools share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from onnx_strata.dialects import index
from onnx_strata.dialects.expr import Dim, Expr, to_dim
from onnx_strata.dialects.types import spell_shape
from onnx_strata.passes.formulas.language import ceildiv, equal, maximum, minimum, require, size
from onnx_strata.passes.formulas.operands import require_choice


class _Geometry:
    """A kernel over the spatial axes `extents`. The keywords are ONNX's attributes."""

    def __init__(
        self,
        extents: Sequence[Dim],
        kernel_shape: Sequence[Dim],
        *,
        strides: Sequence[int] = (),
        dilations: Sequence[int] = (),
        pads: Sequence[int] = (),
        auto_pad: str = "NOTSET",
    ) -> None:
        rank = len(extents)
        self.extents, self.kernel, self.auto_pad = extents, kernel_shape, auto_pad or "NOTSET"
        require_choice("auto_pad", self.auto_pad, ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))
        self.strides, self.dilations = strides or [1] * rank, dilations or [1] * rank
        pads = pads if pads and self.auto_pad == "NOTSET" else [0] * 2 * rank
        lengths = {len(self.kernel), len(self.strides), len(self.dilations), len(pads) / 2}
        require(lengths == {rank}, f"the kernel, strides, dilations and pads must fit {rank} spatial axes")
        positive = all(index.largest(n) > 0 for n in (*self.kernel, *self.strides, *self.dilations))
        require(positive, "the kernel, strides and dilations must be positive")
        self.spans = [(k - 1) * dilation + 1 for k, dilation in zip(self.kernel, self.dilations)]
        self.before: list[Dim] = list(pads[:rank])
        self.after: list[Dim] = list(pads[rank:])
        self.output: list[Dim] = []

    @property
    def phases(self) -> list[Phases]:
        return list(map(Phases, self.kernel, self.strides, self.dilations))


class Window(_Geometry):
    """A kernel that slides over the input, and gives one element of the output at each step."""

    def __init__(self, extents: Sequence[Dim], kernel_shape: Sequence[Dim], *, ceil_mode: int = 0, **geometry: Any):
        super().__init__(extents, kernel_shape, **geometry)
        for d, (n, span, stride) in enumerate(zip(extents, self.spans, self.strides)):
            if self.auto_pad.startswith("SAME"):
                steps = ceildiv(n, stride)
                total = maximum((steps - 1) * stride + span - n, 0)
                self.before[d] = to_dim((total + (self.auto_pad == "SAME_LOWER")) // 2)
                self.after[d] = to_dim(total - self.before[d])
            else:
                room = n + self.before[d] + self.after[d] - span
                fits = room > (-stride if ceil_mode else -1)
                require(fits, f"a kernel of {spell_shape(self.kernel)} does not fit into {spell_shape(extents)}")
                steps = room // stride + 1
                if ceil_mode and self.auto_pad != "VALID":  # a window may not start in the trailing padding
                    steps = maximum(steps, minimum(ceildiv(room, stride) + 1, ceildiv(n + self.before[d], stride)))
            self.output.append(to_dim(steps))

    def source(self, position: Sequence[Expr], tap: Sequence[Dim]) -> list[Expr]:
        """Where a tap of the kernel lies in the input, for one position of the output."""
        return [o * s + k * d - b for o, k, s, d, b in zip(position, tap, self.strides, self.dilations, self.before)]

    def taps(self, position: Sequence[Expr], padding: bool) -> Dim:
        """How many taps lie in the input or, with `padding`, in the input and its declared padding; at least 1."""
        counts = []
        for d, start in enumerate(self.source(position, [0] * len(position))):
            lo, hi = (-self.before[d], self.extents[d] + self.after[d]) if padding else (0, self.extents[d])
            first, end = (ceildiv(edge - start, self.dilations[d]) for edge in (lo, hi))
            count = minimum(end, self.kernel[d]) - maximum(first, 0)
            may_miss = self.dilations[d] > 1 or not all(
                index.proves(index.lift(self.kernel[d] - 1 - pad)) for pad in (self.before[d], self.after[d])
            )
            counts.append(maximum(count, 1) if may_miss else count)
        return size(counts)


class Phases:
    """A strided kernel along one axis, seen from the long side, where tap k of step i meets i * stride + k * dilation.

    Taps that are `period` apart form a phase. A position meets the taps of one phase only, at steps `spacing` apart.
    """

    def __init__(self, kernel: Dim, stride: int, dilation: int) -> None:
        self.gap = math.gcd(stride, dilation)
        self.period, self.spacing = stride // self.gap, dilation // self.gap
        self.count, self.taps = to_dim(minimum(self.period, kernel)), ceildiv(kernel, self.period)

    def locate(self, position: Expr) -> tuple[Expr, Expr, Expr]:
        """The phase that meets a position, the step at which its first tap does, and whether any does."""
        at = position // self.gap
        phase = at * pow(self.spacing, -1, self.period) % self.period
        step = at // self.period - phase * self.spacing // self.period
        return phase, step, equal(position % self.gap, 0) & (phase < self.count)


class TransposedWindow(_Geometry):
    """A kernel that each element of `extents` lays on the output, whose first `before` positions are cut off."""

    def __init__(
        self,
        extents: Sequence[Dim],
        kernel_shape: Sequence[Dim],
        *,
        output_padding: Sequence[int] = (),
        output_shape: Sequence[int] = (),
        **geometry: Any,
    ) -> None:
        super().__init__(extents, kernel_shape, **geometry)
        rank = len(extents)
        extra = output_padding or [0] * rank
        require(len(extra) == rank and min(extra) >= 0, f"output_padding must be {rank} numbers, none negative")
        require(len(output_shape) in (0, rank, rank + 2), f"output_shape must fit {rank} spatial axes")
        for d, (n, span, stride) in enumerate(zip(extents, self.spans, self.strides)):
            whole = (n - 1) * stride + span + extra[d]
            if output_shape or self.auto_pad.startswith("SAME"):
                self.output.append(output_shape[d - rank] if output_shape else to_dim(n * stride))
                self.before[d] = to_dim((maximum(whole - self.output[d], 0) + (self.auto_pad != "SAME_UPPER")) // 2)
            else:
                self.output.append(to_dim(whole - self.before[d] - self.after[d]))
