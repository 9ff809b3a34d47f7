"""The geometry that convolutions and pools share."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from onnx_strata.dialects import index
from onnx_strata.dialects.expr import Dim, Expr, to_dim
from onnx_strata.dialects.types import spell_shape
from onnx_strata.passes.formulas.language import ceildiv, equal, maximum, minimum, require, size


def _require_geometry(
    rank: int,
    kernel: Sequence[Dim],
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Sequence[int],
    auto_pad: str,
) -> None:
    lengths = {len(kernel), len(strides), len(dilations), len(pads) / 2}
    require(lengths == {rank}, f"the kernel, strides, dilations and pads must fit {rank} spatial axes")
    positive = all(index.largest(n) > 0 for n in (*kernel, *strides, *dilations))
    require(positive, "the kernel, strides and dilations must be positive")
    require_choice("auto_pad", auto_pad or "NOTSET", ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))


class Window:
    """A kernel sliding over the spatial axes `extents`. The keywords are ONNX's attributes."""

    def __init__(
        self,
        extents: Sequence[Dim],
        kernel_shape: Sequence[Dim],
        *,
        strides: Sequence[int] | None = None,
        dilations: Sequence[int] | None = None,
        pads: Sequence[int] | None = None,
        auto_pad: str = "NOTSET",
        ceil_mode: int = 0,
    ) -> None:
        rank = len(extents)
        self.extents, self.kernel = extents, kernel_shape
        self.strides, self.dilations = strides or [1] * rank, dilations or [1] * rank
        pads = pads if pads and auto_pad in ("NOTSET", "") else [0] * 2 * rank
        _require_geometry(rank, self.kernel, self.strides, self.dilations, pads, auto_pad)
        self.before: list[Dim] = list(pads[:rank])
        self.after: list[Dim] = list(pads[rank:])
        self.output: list[Dim] = []
        for d, (n, k, stride, dilation) in enumerate(zip(extents, self.kernel, self.strides, self.dilations)):
            span = (k - 1) * dilation + 1
            if auto_pad.startswith("SAME"):
                steps = ceildiv(n, stride)
                total = maximum((steps - 1) * stride + span - n, 0)
                self.before[d] = to_dim((total + (auto_pad == "SAME_LOWER")) // 2)
                self.after[d] = to_dim(total - self.before[d])
            else:
                room = n + self.before[d] + self.after[d] - span
                fits = index.lift(room) > (-stride if ceil_mode else -1)
                require(fits, f"a kernel of {spell_shape(self.kernel)} does not fit into {spell_shape(extents)}")
                steps = room // stride + 1
                if ceil_mode and auto_pad != "VALID":  # a window that would start in the trailing padding is left out
                    steps = maximum(steps, minimum(ceildiv(room, stride) + 1, ceildiv(n + self.before[d], stride)))
            self.output.append(to_dim(steps))

    def source(self, position: Sequence[Expr], tap: Sequence[Dim]) -> list[Expr]:
        """Where a tap of the kernel lies in the input, for one position of the output."""
        return [o * s + k * d - b for o, k, s, d, b in zip(position, tap, self.strides, self.dilations, self.before)]

    def taps(self, position: Sequence[Expr], padding: bool) -> Dim:
        """How many taps lie in the input or, with `padding`, in the input and its declared padding."""
        counts = []
        for d, start in enumerate(self.source(position, [0] * len(position))):
            lo, hi = (-self.before[d], self.extents[d] + self.after[d]) if padding else (0, self.extents[d])
            first, end = (ceildiv(edge - start, self.dilations[d]) for edge in (lo, hi))
            counts.append(minimum(end, self.kernel[d]) - maximum(first, 0))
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


class TransposedWindow:
    """A kernel that each element of `extents` lays on the output, whose first `before` positions are cut off."""

    def __init__(
        self,
        extents: Sequence[Dim],
        kernel_shape: Sequence[Dim],
        *,
        strides: Sequence[int] | None = None,
        dilations: Sequence[int] | None = None,
        pads: Sequence[int] | None = None,
        auto_pad: str = "NOTSET",
        output_padding: Sequence[int] | None = None,
        output_shape: Sequence[int] | None = None,
    ) -> None:
        rank = len(extents)
        strides, dilations, extra = strides or [1] * rank, dilations or [1] * rank, output_padding or [0] * rank
        pads = pads if pads and auto_pad in ("NOTSET", "") else [0] * 2 * rank
        _require_geometry(rank, kernel_shape, strides, dilations, pads, auto_pad)
        require(len(extra) == rank and min(extra) >= 0, f"output_padding must be {rank} numbers, none negative")
        require(not output_shape or len(output_shape) in (rank, rank + 2), f"output_shape must fit {rank} spatial axes")
        self.phases = list(map(Phases, kernel_shape, strides, dilations))
        self.before: list[Dim] = list(pads[:rank])
        self.output: list[Dim] = []
        for d, (n, k, stride, dilation) in enumerate(zip(extents, kernel_shape, strides, dilations)):
            whole = (n - 1) * stride + (k - 1) * dilation + 1 + extra[d]
            if output_shape or auto_pad.startswith("SAME"):
                self.output.append(output_shape[d - rank] if output_shape else to_dim(n * stride))
                self.before[d] = to_dim((maximum(whole - self.output[d], 0) + (auto_pad != "SAME_UPPER")) // 2)
            else:
                self.output.append(to_dim(whole - pads[d] - pads[rank + d]))


def require_choice(name: str, value: str, choices: Collection[str]) -> None:
    require(value in choices, f"{name} '{value}' is unknown; it must be one of {', '.join(choices)}")
