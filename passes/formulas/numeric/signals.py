"""Fourier transforms and mel filters. A signal's last axis holds its real part and, if it has one, its imaginary part.

The window functions need no formula: their schemas have function bodies.
"""

from __future__ import annotations

import math

from onnx_strata.dialects import dtypes, index
from onnx_strata.dialects.diagnostics import Status
from onnx_strata.dialects.dtypes import F64, DType
from onnx_strata.dialects.expr import Dim, Expr, to_dim
from onnx_strata.passes.formulas.builder import current
from onnx_strata.passes.formulas.language import (
    Formula,
    Tensor,
    cast,
    clamp,
    compute,
    constant,
    cos,
    equal,
    expm1,
    floor,
    log1p,
    maximum,
    require,
    sum_over,
    update,
    where,
)
from onnx_strata.passes.formulas.operands import dims, item_of, one_axis, require_shape
from onnx_strata.passes.formulas.registry import lowers

_SHORT = 64
"""A factor up to this length is not split again: the further kernels would cost more than they save."""
_LARGEST_TABLE = 512
"""The table of a transform of this length takes 1 MB for a real signal's one-sided spectrum."""


def _rotations(length: Dim, sign: int, dtype: DType) -> Tensor:
    """[m, p, q] is what part p of a number gives to part q of its product with exp(sign * 2 pi i * m / length)."""

    def element(m: Expr, p: Expr, q: Expr) -> Expr:
        quarters = (4 * sign * m + (p - q) * length) % (4 * length)
        value = cos(cast(quarters, F64) * (math.pi / 2) / cast(length, F64))
        return cast(where(equal(quarters % (2 * length), length), 0, value), dtype)  # cos(pi / 2) would not be zero

    return compute((length, 2, 2), element)


def _direct(x: Tensor, sign: int, bins: Dim, window: Tensor | None = None) -> Tensor:
    """The first `bins` sums of the definition, along the last axis but one."""
    *rows, length, parts = x.shape
    rotations = _rotations(length, sign, x.dtype)

    def factor(j: Expr, p: Expr, column: Expr) -> Expr:
        value = rotations.at(j * (column // 2) % length, p, column % 2)
        return value if window is None else value * window.at(j)

    factors: Formula = factor
    if isinstance(length, int) and length <= _LARGEST_TABLE:
        table = compute((length, parts, 2 * bins), factor)
        factors = (table if table.known() is None else constant(table.known())).at

    def element(*i: Expr) -> Expr:
        return sum_over((length, parts), lambda j, p: x.at(*i[:-1], j, p) * factors(j, p, i[-1]))

    return compute((*rows, 2 * bins), element).reshape(*rows, bins, 2)


def _fourier(x: Tensor, sign: int, bins: Dim) -> Tensor:
    """As `_direct`. A transform of length a * b is b of length a, a rotation, and a of length b (Cooley-Tukey)."""
    *rows, length, parts = x.shape
    if not isinstance(length, int) or not isinstance(bins, int):
        return _direct(x, sign, bins)
    a = max(divisor for divisor in range(1, math.isqrt(length) + 1) if length % divisor == 0)
    b, needed = length // a, math.ceil(bins / a)
    if a == 1 or int(parts) * (bins - a) <= 2 + 2 * needed:  # splitting would save no multiplications
        return _direct(x, sign, bins)
    transform, rotations = _direct if b <= _SHORT else _fourier, _rotations(length, sign, x.dtype)
    first = transform(compute((*rows, b, a, parts), lambda *i: x.at(*i[:-3], i[-2] * b + i[-3], i[-1])), sign, a)

    def rotated(*i: Expr) -> Expr:
        *row, k, j, q = i
        return first.at(*row, j, k, 0) * rotations.at(j * k, 0, q) + first.at(*row, j, k, 1) * rotations.at(j * k, 1, q)

    def in_order(*i: Expr) -> tuple[list[Expr], Expr]:
        *row, low, high, q = i
        return [*row, high * a + low, q], second.at(*i)

    second = transform(compute((*rows, a, b, 2), rotated), sign, needed)
    spectrum = update((*rows, needed * a, 2), second.shape, in_order)
    return compute((*rows, bins, 2), spectrum.at)


def _is_complex(x: Tensor) -> bool:
    require(x.rank >= 2 and int(x.shape[-1]) in (1, 2), f"the last axis of {x} must hold one part or two")
    return x.shape[-1] == 2


def _positive(operand: Tensor | Dim, name: str) -> Dim:
    (value,) = dims(operand) if isinstance(operand, Tensor) else [operand]
    require(value > 0, f"{name} must be positive")
    return value


@lowers("DFT", since=17)
def dft(x: Tensor, dft_length: Tensor | None, axis: Tensor | int = -2, *, inverse: int, onesided: int) -> Tensor:
    d, to_real = one_axis(axis, x.rank), bool(inverse and onesided)
    require(d != x.rank - 1, "the last axis holds the parts of a number, and cannot be transformed")
    require(_is_complex(x) == to_real or not onesided, "onesided needs a real input, or with inverse a complex one")
    order = [*(each for each in range(x.rank - 1) if each != d), d, x.rank - 1]
    x = x.transpose(order)
    *rows, given, parts = x.shape
    length = current().extent(_positive(dft_length or (2 * given - 2 if to_real else given), "the length"))

    def element(*i: Expr) -> Expr:
        *row, j, p = i
        mirrored = x[*row, length - j, p]
        return where(2 * j > length, where(equal(p, 0), mirrored, -mirrored), x[i]) if to_real else x[i]

    bins = to_dim(length // 2 + 1) if onesided and not inverse else length
    y = _fourier(compute((*rows, length, parts), element), 1 if inverse else -1, bins)
    if inverse:
        y = compute((*rows, length, 1 if to_real else 2), y.at) / cast(length, x.dtype)
    return y.transpose([order.index(each) for each in range(x.rank)])


@lowers("STFT", since=17)
def stft(x: Tensor, frame_step: Tensor, window: Tensor | None, frame_length: Tensor | None, *, onesided: int) -> Tensor:
    x = x.reshape(*x.shape, 1) if x.rank == 2 else x  # as PyTorch exports a real signal
    require(not (_is_complex(x) and onesided), "a complex signal has no one-sided spectrum: set onesided to 0")
    batch, samples, parts = x.shape
    step, length = _positive(frame_step, "frame_step"), _positive(frame_length or samples, "frame_length")
    if window is not None:
        require_shape(window, [length if frame_length else _positive(window.size, "the window's length")], "the window")
        length = window.size
    require(length <= samples, f"a frame of {length} samples does not fit into {x}")
    step = to_dim(maximum(step, 1))  # tells the bounds what has just been checked
    length = current().extent(clamp(length, 1, samples)) if index.lift(length).reads else length
    shape = (batch, (samples - length) // step + 1, length, parts)
    frames = compute(shape, lambda n, frame, j, p: x.at(n, frame * step + j, p))
    bins = to_dim(length // 2 + 1) if onesided else length
    if isinstance(length, int) and length <= _LARGEST_TABLE:
        return _direct(frames, -1, bins, window)
    return _fourier(frames if window is None else frames * window.along(2, 4), -1, bins)


@lowers("MelWeightMatrix", since=17)
def mel_weight_matrix(
    num_mel_bins: Tensor, dft_length: Tensor, sample_rate: Tensor, lower: Tensor, upper: Tensor, *, output_datatype: int
) -> Tensor:
    """Triangles whose corners are whole bins, spaced as in ONNX's reference and in ONNX Runtime."""
    (bands,), length, rate = dims(num_mel_bins), _positive(dft_length, "dft_length"), item_of(sample_rate, F64)
    hertz = [item_of(edge, F64) for edge in (lower, upper)]
    low, high = (log1p(edge / 700) for edge in hertz)  # the mel scale, but for a factor that cancels

    def bin_of(frequency: Expr) -> Expr:
        return floor(cast(length + 1, F64) * frequency / rate)

    ordered = (rate > 0) & (hertz[0] >= 0) & (hertz[0] <= hertz[1]) & (bin_of(hertz[1]) <= cast(length // 2 + 1, F64))
    require(ordered, "the edges must be in order, between zero and half the sample rate", Status.VALUE)

    def element(j: Expr, band: Expr) -> Expr:
        left, peak, right = (corners.at(band, side) for side in range(3))
        at = cast(j, F64)
        slope = where(at < peak, (at - left) / (peak - left), (right - at) / (right - peak))
        return where(equal(at, peak), 1, where((at > left) & (at < right), slope, 0))

    step = (high - low) / cast(bands + 2, F64)
    corners = compute((bands, 3), lambda band, side: bin_of(700 * expm1(low + cast(band + side, F64) * step)))
    return compute((length // 2 + 1, bands), element).astype(dtypes.from_onnx(output_datatype))
