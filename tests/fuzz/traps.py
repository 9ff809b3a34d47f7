"""Recipes that break the preconditions of optimisations: ties, exact quotients, masks, cancellation and overflow.

Several nodes that run as one are judged as a whole, which suits a result that is certain although a step on the way
to it is not, such as the place of a maximum.
"""

import numpy as np
from onnx import TensorProto

from fuzz.graphs import need
from fuzz.quantised import coding
from fuzz.recipes import axis_of, partner, recipe

RISING = "Tanh Exp Erf Sigmoid Sinh Atan Softsign Elu Mul Div".split()
MASKS = [-1e4, -65504, -1e9, -(2.0**30), -1e12]


def whole_numbers(g, x, most, dtype="float32"):
    return g.input(x.shape, dtype, lambda shape, _: g.numbers.integers(0, most + 1, shape))


def jump(g, y):
    """A reader that compares or rounds."""
    kind = g.pick("Floor", "Ceil", "Round", "Cast", "Equal", "Less", "GreaterOrEqual")
    if kind == "Cast":
        need(y.scale < 1e9)
        return g.op(kind, y, to=g.pick(TensorProto.INT32, TensorProto.INT64))
    if kind in ("Floor", "Ceil", "Round"):
        return g.op(kind, y)
    need(y.filled)
    return g.op(kind, y, g.constant(np.round(g.numbers.choice(y.arrays[0].ravel())), y.dtype))


@recipe(3)
def peaks(g, x):
    """The maximum of a rising function, among values that are equal or well apart."""
    need(x.rank and x.filled)
    x = g.input(x.shape, "float32", lambda shape, _: g.numbers.integers(-40, 41, shape) / 16)
    kind, axis = g.pick(*RISING), g.pick(axis_of(g, x), x.rank - 1)
    y = g.node(kind, x, *[g.constant(g.pick(0.1, 1.3, 7), "float32")] * (kind in ("Mul", "Div")))
    reader = g.pick("ArgMax", "ArgMin", "Hardmax", "Equal", "Sub")
    if reader in ("Equal", "Sub"):
        y = g.node(reader, y, g.node("ReduceMax", y, axes=[axis]))
        return g.op("Sign" if reader == "Sub" else "Identity", y)
    return g.op(reader, y, axis=axis)


@recipe(3)
def counting(g, x):
    """Arithmetic on whole numbers that ends in a jump."""
    y = whole_numbers(g, x, g.pick(1, 9, 255), dtype := g.pick("float32", "float32", "uint8"))
    y = y if dtype == "float32" else g.op("Cast", y, to=TensorProto.FLOAT)
    divisor = g.pick(3, 6, 7, 10, 25, 49, 220, 255)
    if y.rank > 1 and g.chance(0.6):
        y = _summed(g, y, divisor)
    elif g.chance(0.7):
        y = g.op("Mul", y, whole_numbers(g, x, divisor), rounding=1)
    for kind in g.random.sample(["Div", *g.random.choices(["Add", "Sub", "Mul"], k=2)], 3):
        y = g.op(kind, y, g.constant(divisor if kind == "Div" else g.pick(1, 2, 3, divisor), "float32"), rounding=1)
    if g.chance(0.2):
        limits = {"min": 0.0, "max": 255.0} if g.opset < 11 else {"min": np.float32(0), "max": np.float32(255)}
        return g.op("Cast", g.op("Clip", g.op("Round", y), **limits), to=TensorProto.UINT8)
    return jump(g, y)


def _summed(g, x, unit):
    """A product or a convolution with hand-made weights."""
    need(x.filled)

    def weights(*shape):
        return g.constant(g.numbers.integers(0, 2, shape) * g.pick(1, unit), "float32")

    named = {"rounding": 24, "floor": x.scale}
    if x.rank not in (3, 4) or g.chance(0.3):
        return g.op("MatMul", x, weights(x.fixed(-1), g.pick(1, 8, 20)), **named)
    size = g.pick(3, 3, 5)
    w = weights(g.pick(1, 8, 16), x.fixed(1), *[size] * (x.rank - 2))
    return g.op("Conv", x, w, pads=[size // 2] * 2 * (x.rank - 2), **named)


@recipe(2)
def masked(g, x):
    """(1 - mask) * -large + bias, where the bias must survive wherever the mask is 1."""
    need(x.dtype == "float32")
    y = g.op("Sub", g.constant(1, x.dtype), whole_numbers(g, x, 1), rounding=1)
    y = g.op("Mul", y, g.constant(g.pick(*MASKS), x.dtype), rounding=1)
    return g.op("Add", y, partner(g, x), rounding=1)


@recipe(2)
def masked_softmax(g, x):
    """With a temperature, and with rows that are masked whole."""
    need(x.rank and x.filled and x.dtype == "float32" and x.scale < 8)
    keep = g.input([*x.shape[:-1], g.pick(1, x.shape[-1])], bool)
    y = g.node("Where", keep, x, g.constant(g.pick(*MASKS), x.dtype))
    y = g.node(g.pick("Mul", "Div"), y, g.constant(g.pick(0.7, 1.3), x.dtype))
    return g.op(
        g.pick("Softmax", "Softmax", "Softmax", "Hardmax") if not x.error else "Softmax",
        y,
        axis=x.rank - 1,
        rounding=32,
        floor=1,
    )


@recipe(2)
def half_overflow(g, x):
    """float16 values that pass 65,504 between two nodes."""
    need(x.rank and x.filled)
    x = g.input(x.shape, "float16", lambda shape, _: g.numbers.integers(-20, 21, shape) * 20)
    if g.chance(0.5):
        y = g.node("Add", x, g.constant(-65504, x.dtype))
        return g.op("Softmax", y, axis=x.rank - 1, rounding=2, floor=1)
    mean = g.node("ReduceMean", g.node("Mul", x, x), axes=[x.rank - 1])
    return g.op("Div", x, g.node("Sqrt", g.node("Add", mean, g.constant(1, x.dtype))), rounding=2, floor=1)


@recipe(2)
def far_scales(g, x):
    """Quantised operands, one of which is a mask with a huge scale, or both of which saturate the result."""
    need(x.filled)
    dtype = np.dtype(g.pick("int8", "uint8"))
    (scale, zero), after = coding(g, dtype), coding(g, dtype)
    far = g.constant(g.pick(1e4, 4e6, 1e12, 1e30), "float32"), g.constant(np.iinfo(dtype).max - g.pick(0, 100), dtype)
    mask = g.input(x.shape, dtype, lambda s, _: far[1].arrays[0] - g.numbers.choice(np.array([0, 0, 1, 99], dtype), s))
    y = g.node("DequantizeLinear", mask, *far)
    if g.chance(0.7):
        y = g.node(g.pick("Add", "Sub"), g.node("DequantizeLinear", g.input(x.shape, dtype), scale, zero), y)
    return g.op("QuantizeLinear", y, *after, off_by=1)


def long_product(g, _):
    """Terms of one sign, which a running total rounds away. The sum in doubles is the expected value."""
    depth, columns = g.random.randint(70_000, 100_000), g.pick(1, 3, 8)
    x = g.input([1, depth], "float32", lambda shape, _: np.full(shape, g.random.uniform(0.1, 1)))
    w = g.constant(np.ones([depth, columns]), "float32")
    y = g.op("MatMul", x, w, rounding=100)
    y.arrays = [np.float32(each.astype(float) @ w.arrays[0]) for each in x.arrays]
    return y


@recipe(2)
def shared_rows(g, x):
    """A row-wise chain with several results, in which one operand is read by several nests and then dies."""
    x, axes = g.input([g.pick(2, 3, 3, 4, 5), 4], "float32"), [1]
    x = g.op(
        "MatMul", x, g.constant(g.draw([4, g.pick(32, 128, 128)], x.dtype) / 4, x.dtype), rounding=16, floor=x.scale
    )
    peak = g.op("ReduceMax", g.pick(x, g.input([x.shape[0], 16], x.dtype)), axes=axes)
    low = g.op("ReduceMin", g.op("Sub", x, peak, rounding=1), axes=axes)
    y = g.op("Mul", x, g.pick(peak, peak, low), rounding=1)
    for _ in range(g.pick(1, 10, 30)):  # the heavier it is, the more there is to gain by sharing each row
        y = g.node("Tanh", y)
    y = g.op("Neg", y, rounding=32, floor=1)
    return [low, g.op("MatMul", y, g.constant(g.draw([x.fixed(-1), 2], x.dtype), x.dtype), rounding=16, floor=1)]


RECIPES = [peaks, peaks, counting, counting, counting, masked, masked_softmax, half_overflow, far_scales, shared_rows]
