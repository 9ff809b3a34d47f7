"""Winograd's filters of three taps in whole numbers, at the points 0, 1, -1, 2, -2 and infinity.

The fractions of the weights' transform are left out. The transform back makes up for them as far as whole factors can,
so that it gives a fixed multiple of each result. All that may wrap around in int32, as long as that multiple's power of
two times the result does not.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnx_strata.dialects.dtypes import I16, I32
from onnx_strata.dialects.expr import Expr
from onnx_strata.passes.loop.winograd.transforms import Filter

_MULTIPLES = {2: 2, 4: 24}
_INPUT_GAINS = {2: 2, 4: 10}
_WEIGHT_GAINS = {2: 3, 4: 7}
"""By the number of outputs: the most that a transform's factors add up to, without their signs."""


@dataclass(frozen=True)
class IntegerFilter(Filter):
    def weights(self) -> Any:
        points = [0, 1, -1, 2, -2][: self.points - 1]
        return np.vstack([np.vander(points, self.taps, increasing=True), np.eye(self.taps)[-1]])

    def spread(self, inputs: Sequence[Expr]) -> list[Expr]:
        if self.outputs == 2:
            a, b, c, d = inputs
            return [a - c, b + c, c - b, d - b]
        a, b, c, d, e, f = inputs
        even, odd = (c << 2) - e, (b << 2) - d
        far_even, far_odd = e - c, d - b
        first, last = ((a - c) << 2) + far_even, (f - d) - (far_odd << 2)
        return [first, even + odd, even - odd, far_even + (far_odd << 1), far_even - (far_odd << 1), last]

    def gather(self, products: Sequence[Expr]) -> list[Expr]:
        if self.outputs == 2:
            a, b, c, d = products
            return [(a << 1) + (b + c), (b - c) + (d << 1)]
        a, b, c, d, e, f = products
        even, odd, far_even, far_odd = (b + c) << 2, (b - c) << 2, d + e, d - e
        return [a * 6 + even + far_even, odd + (far_odd << 1), even + (far_even << 2), odd + (far_odd << 3) + f * 24]


def _multiple(filters: Sequence[Filter]) -> tuple[int, int]:
    """As an odd factor and a count of bits."""
    multiple = math.prod(_MULTIPLES[each.outputs] for each in filters)
    bits = (multiple & -multiple).bit_length() - 1
    return multiple >> bits, bits


def exact_quotient(total: Expr, filters: Sequence[Filter]) -> Expr:
    """The result, from its multiple. An odd factor has an inverse among the integers that wrap around."""
    odd, bits = _multiple(filters)
    inverse = np.uint32(pow(odd, -1, 1 << 32)).view(np.int32)
    return total * int(inverse) >> bits


def fits(filters: Sequence[Filter], inputs: tuple[int, int], weights: Any) -> bool:
    """For inputs within these bounds, and weights as columns by the depth."""
    (low, high), weights = inputs, weights.astype(np.int64)
    factors = max(-low, high) * math.prod(_INPUT_GAINS[each.outputs] for each in filters)
    transformed = np.abs(weights).max() * math.prod(_WEIGHT_GAINS[each.outputs] for each in filters)
    rises, falls = weights.clip(0).sum(-1), -weights.clip(None, 0).sum(-1)
    result = max((high * rises - low * falls).max(), (high * falls - low * rises).max())
    return bool(max(factors, transformed) <= I16.limits[1] and result << _multiple(filters)[1] <= I32.limits[1])
