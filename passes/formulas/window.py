"""The geometry that convolutions and pools share."""

from __future__ import annotations

from collections.abc import Sequence

from onnx_strata.dialects import index
from onnx_strata.dialects.expr import Dim, Expr, to_dim
from onnx_strata.dialects.types import spell_shape
from onnx_strata.passes.formulas.language import ceildiv, maximum, minimum, require, size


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
        lengths = {len(self.kernel), len(self.strides), len(self.dilations), len(pads) / 2}
        require(lengths == {rank}, f"the kernel, strides, dilations and pads must fit {rank} spatial axes")
        positive = all(index.largest(n) > 0 for n in (*self.kernel, *self.strides, *self.dilations))
        require(positive, "the kernel, strides and dilations must be positive")
        require(auto_pad in ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"), f"auto_pad '{auto_pad}' is unknown")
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
