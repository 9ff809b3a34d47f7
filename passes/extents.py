"""Guesses at run-time extents, for the choices that must be made once for all their values."""

from __future__ import annotations

import math

from onnx_strata.dialects import index
from onnx_strata.dialects.expr import Dim, substitute

USUAL_SHARE = 1 / 4
"""The share of their bounds that run-time extents are taken at."""


def at_share(extent: Dim, share: float) -> int:
    """The extent where the product of its symbols is that share of its bound, and each counter is 0."""
    share **= 1 / max(len(index.symbols([extent])), 1)
    values = {v: max(v.lo, math.ceil(v.hi * share)) * (v.op == "symbol") for v in index.lift(extent).vars}
    return index.largest(substitute([index.lift(extent)], {v: index.lift(int(n)) for v, n in values.items()})[0])


def factor_of(extent: Dim) -> int:
    """What the extent is always a multiple of."""
    return math.gcd(*index.terms(index.lift(extent)).values()) or 1


def likely_values(extent: Dim) -> list[int]:
    """From its bound down to about an eighth of that."""
    most, factor = int(min(index.largest(extent), 1 << 16)), factor_of(extent)
    if isinstance(extent, int):
        return [most]
    least = int(min(max(extent.lo, factor), most))
    return sorted({max(round(most / factor * 0.83**n) * factor, least) for n in range(12)}, reverse=True)
