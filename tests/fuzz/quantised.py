"""Chains of quantised layers.

A layer's scales divide its integer sum by an odd number. So no result is near a tie, every implementation must give the
same integers, and errors cannot pile up along a chain. A layer for which that cannot be had ends its chain.
"""

import math

import numpy as np
from onnx import TensorProto, helper

from fuzz.graphs import CONTRIB, need
from fuzz.recipes import SMOOTH, axis_of, filters, is_float, partner, recipe, width, window


def coding(g, dtype=None):
    """A scale and a zero point."""
    dtype = np.dtype(dtype or g.pick("int8", "int8", "uint8"))
    zero = g.pick(0, -128, g.random.randint(-40, 40)) + 128 * (dtype == "uint8")
    return g.constant(g.random.uniform(0.01, 0.05), "float32"), g.constant(zero, dtype)


def linear(g, q, code):
    if q.rank > 2 and g.chance(0.8):
        (named, shape), kind, axis = filters(g, q), "Conv", 0
    else:
        named, shape, kind, axis = {}, [q.fixed(-1), width(g)], "MatMul", 1
    count, form = shape[axis], g.pick("qdq", "qdq", "qdq", "operator", "integer")
    depth = math.prod(shape) // count
    reach = g.pick(7, 127) if form == "qdq" else 63  # without VNNI, ONNX Runtime's pairs of products saturate
    data = g.numbers.integers(-reach - 1, reach + 1, shape) * (g.numbers.random(shape) < 100 / depth)
    dtype = np.dtype("uint8" if q.dtype == "uint8" and g.chance(0.4) else "int8")
    each = [count] if g.opset >= 13 and form != "integer" and g.chance(0.6) else []
    offset = 128 * (dtype == "uint8")
    w, zero = g.constant(data + offset, dtype), g.constant(np.full(each, offset + g.pick(0, 0, 0, 1)), dtype)
    if form == "integer":
        return g.op(f"{kind}Integer", q, w, code[1], zero, **named), None
    after = coding(g, q.dtype if form == "operator" or g.chance(0.8) else None)
    divisor = min(int(reach * math.sqrt(min(depth, 100))), 400) // 2 * 2 + 1 + 2 * g.numbers.integers(0, 9, each)
    scale = g.constant(float(after[0].arrays[0]) / float(code[0].arrays[0]) / divisor, "float32")
    bias = [g.constant(g.numbers.integers(-2000, 2000, count), "int32")] * (kind == "Conv" and g.chance(0.7))
    if form == "operator":
        return g.op(f"QLinear{kind}", q, *code, w, scale, zero, *after, *bias, **named), after
    real = [
        g.node("DequantizeLinear", q, *code),
        g.node("DequantizeLinear", w, scale, zero, axis=axis if each else None),
    ]
    for b in bias:
        both = g.constant(scale.arrays[0] * code[0].arrays[0])
        real.append(g.node("DequantizeLinear", b, both, axis=0 if each else None))
    y = g.node(kind, *real, **named)
    return g.op("QuantizeLinear", g.node("Relu", y) if g.chance(0.3) else y, *after), after


def add(g, q, code):
    unit, other = float(code[0].arrays[0]) / g.pick(2, 3, 5), partner(g, q)
    theirs, after = ((g.constant(unit * n, "float32"), coding(g, q.dtype)[1]) for n in (g.pick(1, 4), g.pick(3, 7)))
    operands = g.node("DequantizeLinear", q, *code), g.node("DequantizeLinear", other, *theirs)
    return g.op("QuantizeLinear", g.node(g.pick("Add", "Add", "Sub"), *operands), *after), after


def move(g, q, code):
    kind, x = g.pick("MaxPool", "Transpose", "Concat", "Relu"), g.node("DequantizeLinear", q, *code)
    named = window(g, q) if kind == "MaxPool" else {"axis": axis_of(g, q)} if kind == "Concat" else {}
    return g.op("QuantizeLinear", g.node(kind, *[x] * (1 + (kind == "Concat")), **named), *code), code


def last(g, q, code):
    kind = g.pick("AveragePool", "GlobalAveragePool", "Softmax", "Mul", g.pick(*SMOOTH[:3]), "real")
    if kind == "real":
        return g.op("DequantizeLinear", q, *code, rounding=1), None
    need(q.rank > 2 or "Pool" not in kind)
    named = window(g, q, dilates=False) if kind == "AveragePool" else {}
    after = (g.constant(1 / 256, "float32"), g.constant(-128, "int8")) if kind == "Softmax" else coding(g)
    x = g.node("DequantizeLinear", q, *code)
    return g.op("QuantizeLinear", g.node(kind, *[x] * (1 + (kind == "Mul")), **named), *after, off_by=1), None


@recipe(2)
def four_bits(g, x):
    need(x.rank > 1 and x.dtype == "float32" and x.filled)
    depth, columns, block = x.fixed(-1), width(g), g.pick(16, 32, 32, 64)
    blocks, floor = -(-depth // block), x.scale
    scales = g.numbers.uniform(0.05, 0.2, [columns, blocks]).astype("float32") / math.sqrt(depth)
    if g.opset >= 21 and g.chance(0.5):
        data = helper.make_tensor("w", TensorProto.INT4, [depth, columns], g.numbers.integers(-8, 8, depth * columns))
        w = g.node("DequantizeLinear", g.node("Constant", value=data), g.constant(scales.T), axis=0, block_size=block)
        return g.op("MatMul", x, w, rounding=16, floor=floor)
    packed = [g.draw(shape, "uint8") for shape in ([columns, blocks, block // 2], [columns, -(-blocks // 2)])]
    operands = [g.constant(each) for each in (packed[0], scales, packed[1])][: g.pick(2, 3)]
    named = {"K": depth, "N": columns, "bits": 4, "block_size": block, "domain": CONTRIB}
    return g.op("MatMulNBits", x, *operands, rounding=16, floor=floor, **named)


@recipe(3)
def quantised(g, x):
    need(x.rank > 1 and x.filled)
    if x.dtype == "float32" and g.chance(0.2):
        need(not x.error)
        q, scale, zero = g.op("DynamicQuantizeLinear", x, results=3, rounding=1)
        y = g.node("MatMulInteger", q, g.constant(g.numbers.integers(-64, 64, [x.fixed(-1), width(g)]), "int8"), zero)
        return g.op("Mul", g.node("Cast", y, to=1), scale, rounding=2)
    if is_float(x):  # as a scale, a power of two divides exactly
        code = g.constant(2.0 ** math.ceil(math.log2((x.scale or 1) / 100)), "float32"), coding(g)[1]
        x = g.op("QuantizeLinear", x, *code)
    else:
        need(x.dtype in ("int8", "uint8"))
        code = coding(g, x.dtype)
    for _ in range(g.random.randint(1, 4)):
        if found := g.attempt(
            lambda g, q: list(g.pick(linear, linear, linear, linear, add, move, last)(g, q, code)), x
        ):
            x, code = found
            if not code:
                break
            g.pool.append(x)
    return x
