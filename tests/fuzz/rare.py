"""Recipes for the families that few models use: signals, regions of images, losses and random numbers."""

import numpy as np

from fuzz.graphs import need
from fuzz.recipes import axes_of, axis_of, partner, recipe, weights, window


def between(g, shape, dtype, low, high):
    draw = g.numbers.integers if np.dtype(dtype).kind == "i" else g.numbers.uniform
    return g.operand(shape, dtype, lambda s, _: draw(low, high, s))


@recipe(1)
def sundry(g, x):
    kind = g.pick(*"Shrink ThresholdedRelu IsNaN IsInf CastLike Size EyeLike ConstantOfShape CenterCropPad".split())
    if kind == "CastLike":
        return g.op(kind, x, g.constant(0, "float32"), rounding=1)
    if kind == "ConstantOfShape":
        return g.op(kind, g.node("Shape", x))
    if kind == "CenterCropPad":
        need(x.filled)
        return g.op(kind, x, g.constant([g.pick(1, 4, 7)]), axes=[axis_of(g, x)])
    need(kind != "Shrink" or x.dtype == "float32")  # ONNX Runtime rounds doubles to floats
    named = {"Shrink": {"bias": 0.25, "lambd": 0.75, "rounding": 1}, "EyeLike": {"k": g.pick(-1, 0, 2)}}
    return g.op(kind, x, **named.get(kind, {}))


@recipe(1)
def statistics(g, x):
    need(x.dtype == "float32" and x.rank > 1 and x.filled)
    kind = g.pick("Det", "ReduceLogSum", "GlobalLpPool", "ReverseSequence")
    if kind == "Det":
        size = min(x.least(-1), x.least(-2), 4)
        square = g.op("Slice", x, starts=[0, 0], ends=[size, size], axes=[x.rank - 2, x.rank - 1])
        return g.op(kind, square, rounding=16, floor=x.scale**size)
    if kind == "ReduceLogSum":
        return g.op(kind, g.node("Exp", g.node("Tanh", x)), axes=axes_of(g, x), rounding=32, floor=1)
    if kind == "GlobalLpPool":
        return g.op(kind, x, p=g.pick(1, 2, 3), rounding=32)
    time = g.pick(0, 1)
    lengths = between(g, [x.shape[1 - time]], "int64", 1, x.least(time) + 1)
    return g.op(kind, x, lengths, time_axis=time, batch_axis=1 - time)


@recipe(1)
def spectrum(g, x):
    need(x.dtype == "float32" and x.rank in (2, 3) and x.filled and max(x.arrays[0].shape) < 70)
    signal = x if x.rank == 3 and x.shape[2] == 2 else g.op("Unsqueeze", x, axes=[x.rank])
    onesided, error = g.pick(0, 1) * (signal is not x), {"rounding": 200, "floor": x.scale}  # ONNX Runtime's chirps
    if signal.rank == 3 and g.chance(0.5):
        size = g.constant(g.random.randint(1, x.least(1)))
        shape = g.node(g.pick("HannWindow", "HammingWindow", "BlackmanWindow"), size, periodic=1)
        return g.op("STFT", signal, g.constant(g.pick(1, 2, 3)), shape, size, onesided=onesided, **error)
    axis = g.random.randint(1, signal.rank - 2)
    named = {"inverse": g.pick(0, 1) * (not onesided), "dft_length": g.pick(None, None, 4, 6, 16)}
    return g.op("DFT", signal, axis=axis, onesided=onesided, **named, **error)


@recipe(1)
def regions(g, x):
    need(x.dtype == "float32" and x.rank == 4 and x.filled)
    kind, error = g.pick("RoiAlign", "AffineGrid", "MaxUnpool", "DeformConv"), {"rounding": 64, "floor": x.scale}
    if kind == "RoiAlign":
        corners = np.sort(g.numbers.uniform(0, min(x.least(2), x.least(3)), [3, 2, 2]), 1).reshape(3, 4)
        named = {"output_height": g.pick(1, 3), "output_width": 2, "sampling_ratio": g.pick(0, 2)}
        return g.op(kind, x, g.constant(corners, x.dtype), between(g, [3], "int64", 0, x.least(0)), **named, **error)
    if kind == "AffineGrid":
        need(min(x.least(2), x.least(3)) > 1)
        theta = g.operand([x.shape[0], 2, 3], x.dtype)
        return g.op(kind, theta, g.node("Shape", x), align_corners=g.pick(0, 1), rounding=16)
    if kind == "MaxUnpool":
        need(x.fixed(2) % 2 == x.fixed(3) % 2 == 0)
        named = {"kernel_shape": [2, 2], "strides": [2, 2]}
        return g.op(kind, *g.op("MaxPool", x, results=2, **named), **named)
    offsets = g.operand([x.shape[0], 18, *x.shape[2:]], x.dtype)
    return g.op(kind, x, weights(g, [3, x.fixed(1), 3, 3], x.dtype, 9 * x.fixed(1)), offsets, pads=[1] * 4, **error)


@recipe(1)
def columns(g, x):
    """Col2Im of windows as they lie on x."""
    need(x.dtype == "float32" and x.rank == 4)
    named, image = window(g, x), [x.fixed(2), x.fixed(3)]
    need("auto_pad" not in named)
    pooled = g.op("MaxPool", x, **named)
    block = named.pop("kernel_shape")
    flat = g.op("Reshape", g.node("Tile", pooled, g.constant([1, block[0] * block[1], 1, 1])), g.constant([0, 0, -1]))
    return g.op("Col2Im", flat, g.constant(image), g.constant(block), rounding=16, floor=x.scale, **named)


@recipe(1)
def suppress(g, x):
    need(x.dtype == "float32" and x.rank == 3 and x.filled and not x.error and x.arrays[0].size < 500)
    boxes = between(g, [x.shape[0], x.shape[2], 4], x.dtype, 1, 4)
    limits = g.constant([g.pick(1, 3, 99)]), g.constant([0.3], x.dtype), g.constant([g.pick(-9, 0.1)], x.dtype)
    return g.op("NonMaxSuppression", boxes, x, *limits[: g.pick(2, 3)], center_point_box=g.pick(0, 1))


@recipe(1)
def loss(g, x):
    need(x.dtype == "float32" and x.rank > 1 and x.filled)
    wanted = between(g, [x.shape[0], *x.shape[2:]], "int64", 0, classes := x.fixed(1))
    named = {"reduction": g.pick("none", "sum", "mean"), "ignore_index": g.pick(None, 0)}
    shares = [between(g, [classes], x.dtype, 0.5, 2)] * g.pick(0, 1)
    kind = g.pick("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
    return g.op(kind, x, wanted, *shares, rounding=32, floor=1 + x.scale, **named)


@recipe(1)
def noise(g, x):
    """Random numbers differ between implementations, so they decide only what is certain."""
    need(x.dtype == "float32")
    if g.chance(0.5):
        drawn = g.node("RandomUniformLike", x, low=1.0, high=2.0, seed=g.pick(None, 3.0))
    else:
        drawn = g.node("RandomNormalLike", x, mean=1.5, scale=0.0625)
    near = g.node("Less", g.node("Abs", g.node("Sub", drawn, g.constant(1.5, x.dtype))), g.constant(0.501, x.dtype))
    return g.op("Where", near, x, partner(g, x))


RECIPES = [sundry, sundry, statistics, spectrum, regions, regions, columns, suppress, loss, noise]
