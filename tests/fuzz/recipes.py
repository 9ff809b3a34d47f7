"""Ways to continue a graph from a value `x`, by family of operators. One that does not fit raises `Rejected`."""

import math

import numpy as np
from onnx import helper

from fuzz.graphs import need

RECIPES = []
TYPES = ["float32"] * 8 + "float16 float64 bool int8 uint8 int16 uint16 int32 int32 uint32 int64 int64 uint64".split()
SMOOTH = (
    "Sigmoid Tanh Exp Erf Sin Cos Atan Softplus Softsign Elu Selu Celu HardSigmoid HardSwish Gelu Mish LeakyRelu Sinh "
    "Cosh Asinh Tan Reciprocal"
).split()


def recipe(weight, text=False):
    """`weight` is how often it is picked, and `text` says that it takes strings too."""

    def register(function):
        def checked(g, x):
            need(text or not x.is_text)
            return function(g, x)

        RECIPES.extend([checked] * weight)
        return checked

    return register


def is_float(x):
    return x.dtype.kind == "f"


def axis_of(g, x):
    need(x.rank)
    return g.random.randrange(-x.rank if g.opset >= 11 else 0, x.rank)


def axes_of(g, x):
    need(x.rank)
    return g.random.sample(range(x.rank), g.random.randint(1, x.rank))


def partner(g, x, dtype=None):
    """A value that broadcasts to x: an earlier one, or a new one."""
    dtype = dtype or x.dtype
    fits = lambda y: y.rank <= x.rank and all(b in (1, a) for a, b in zip(x.shape[::-1], y.shape[::-1]))  # noqa: E731
    if (earlier := [y for y in g.pool if y.dtype == dtype and fits(y)]) and g.chance(0.5):
        return g.pick(*earlier)
    return g.operand([n if g.chance(0.6) else 1 for n in x.shape[g.random.randint(0, x.rank) :]], dtype)


def weights(g, shape, dtype, depth):
    return g.operand(shape, dtype, lambda s, t: g.draw(s, t) / (math.sqrt(depth or 1) if t.kind == "f" else 1))


def width(g):
    return g.pick(1, 2, 3, 5, 8, 12, 16, 17, 24, 32, 40, 64, 70)


@recipe(5)
def smooth(g, x):
    kind = g.pick(*SMOOTH, "Log", "Sqrt", "Pow", "Asin", "Acos", "Atanh", "Acosh")
    need(is_float(x) and x.scale < 30)
    rounding = 8 if x.dtype != "float64" else 1e6  # ONNX Runtime's constants are floats
    if kind in ("Log", "Sqrt", "Pow", "Acosh"):
        x = g.node("Add", g.node("Abs", x), g.constant(1.25, dtype := x.dtype))
        others = [g.constant(g.pick(2, 3, 0.5, -1, 1.7, 0, 1), dtype)] * (kind == "Pow")
        return g.op(kind, x, *others, rounding=rounding, floor=1)
    if kind in ("Asin", "Acos", "Atanh"):
        x = g.op("Mul", x, g.constant(0.9 / (x.scale + 0.1), x.dtype), rounding=1)
    alpha = g.pick(None, 0.3, 1.5) if kind in ("Elu", "Selu", "Celu", "HardSigmoid", "LeakyRelu") else None
    return g.op(kind, x, alpha=alpha, rounding=rounding, floor=1)


@recipe(4)
def piecewise(g, x):
    kind = g.pick(*"Relu Relu Relu Neg Abs Sign Floor Ceil Round Clip Clip Identity Dropout Not BitwiseNot".split())
    if kind == "Clip":
        bound = lambda n: g.pick(None, float(n) if g.opset < 11 else np.array(n).astype(x.dtype))  # noqa: E731
        return g.op(kind, x, min=bound(g.pick(-1, 0, 0.5)), max=bound(g.pick(1, 6)))
    return g.op(kind, x)


@recipe(9)
def arithmetic(g, x):
    y = partner(g, x)
    if x.dtype == bool:
        return g.op(g.pick("And", "Or", "Xor"), x, y)
    own = ("PRelu", "Sum", "Mean") if is_float(x) else ("BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitShift", "Mod")
    kind = g.pick("Add", "Add", "Add", "Sub", "Mul", "Mul", "Div", "Min", "Max", *own)
    if kind == "BitShift":
        by = g.operand(y.shape, x.dtype, lambda shape, _: g.numbers.integers(0, 8, shape))
        return g.op(kind, x, by, direction=g.pick("LEFT", "RIGHT"))
    if kind in ("Div", "Mod"):
        divisors = [2, 3, 7, 16] + [-2, -5] * (x.dtype.kind != "u")
        y = g.operand(y.shape, x.dtype, lambda shape, _: g.numbers.choice(divisors, shape))
        need(is_float(x) or x.scale < 2**53)  # ONNX Runtime's fmod goes through doubles
        return g.op(kind, x, y, fmod=g.pick(0, 1) if kind == "Mod" else None, rounding=1)
    operands = [x, y] if kind == "PRelu" or g.chance(0.6) else [y, x]
    operands += [partner(g, x)] if kind in ("Min", "Max", "Sum") and g.chance(0.3) else []
    return g.op(kind, *operands, rounding=kind not in ("Min", "Max"), floor=max(x.scale, y.scale))


@recipe(3, text=True)
def choose(g, x):
    test = g.op(g.pick("Less", "Greater", "Equal", "LessOrEqual", "GreaterOrEqual"), x, partner(g, x))
    return test if g.chance(0.25) else g.op("Where", test, *g.random.sample([x, partner(g, x)], 2))


@recipe(2)
def predicate(g, x):
    """Tests that are joined, masked and counted. Some always or never hold, which C compilers like to point out."""

    def number():
        return g.constant(g.pick(0, 1, 2, 5, 127), x.dtype)

    def test(y):
        return g.op(g.pick("Less", "Greater", "Equal"), *g.random.sample([y, number()], 2))

    if x.dtype.kind in "iu" and g.chance(0.5):
        x = g.op(g.pick("BitwiseAnd", "BitwiseOr", "BitwiseXor", "Sub"), x, g.pick(x, number(), number()))
    joined = g.op(g.pick("And", "Or", "Xor", "Equal"), test(x), g.op(g.pick("Not", "Identity"), test(x)))
    return joined if g.chance(0.5) else test(g.op("Cast", joined, to=helper.np_dtype_to_tensor_dtype(x.dtype)))


@recipe(3)
def cast(g, x):
    to = np.dtype(g.pick(*TYPES))
    if is_float(x) and to.kind in "iu":  # out of range, the result is undefined
        need(x.scale < np.iinfo(to).max and (to.kind == "i" or all((each >= 0).all() for each in x.arrays)))
    return g.op("Cast", x, to=helper.np_dtype_to_tensor_dtype(to), rounding=int(x.error > 0 or x.dtype == "float64"))


@recipe(5)
def reduce(g, x):
    kind = g.pick(*"Sum Sum Mean Mean Max Max Min Prod L1 L2 SumSquare LogSumExp".split())
    need(is_float(x) or (kind in ("Sum", "Max", "Min", "L1") and x.scale < 1e4))  # ONNX Runtime saturates
    axes = axes_of(g, x)
    count = max(math.prod(each.shape[a] for a in axes) for each in x.arrays)
    need(all(x.least(a) for a in axes) and (kind != "Prod" or count < 9))
    rounding = 0 if kind in ("Max", "Min") else 2 + math.sqrt(count)
    floor = max(x.scale, kind == "LogSumExp")
    y = g.op(f"Reduce{kind}", x, axes=axes, keepdims=(keep := g.pick(0, 1)), rounding=rounding, floor=floor)
    return g.op("Sub", x, y, rounding=1) if keep and g.chance(0.4) else y


@recipe(2)
def order(g, x):
    kind, axis = g.pick("ArgMax", "ArgMin", "TopK", "Hardmax", "CumSum"), axis_of(g, x)
    need(x.least(axis))
    if kind == "TopK":
        k = g.random.randint(1, x.least(axis))
        named = {"k": k} if g.opset < 10 else {"K": [k]}
        return g.op(kind, x, axis=axis, largest=g.pick(None, 0), results=2, **named)
    if kind == "CumSum":
        named = {"exclusive": g.pick(0, 1), "reverse": g.pick(0, 1)}
        return g.op(kind, x, g.constant(axis), rounding=8, floor=x.scale, **named)
    named = {} if kind == "Hardmax" else {"keepdims": g.pick(0, 1), "select_last_index": g.pick(None, 1)}
    return g.op(kind, x, axis=axis, **named)


@recipe(9)
def normalise(g, x):
    kind = g.pick(*"Softmax Softmax Softmax LogSoftmax Layer Layer Layer Batch Batch Instance Group RMS Lp LRN".split())
    need(is_float(x) and x.rank > 1 and x.filled)
    rounding = 8 if x.dtype != "float64" else 1e6
    new = lambda *shape: g.operand(list(shape), x.dtype)  # noqa: E731
    if kind.endswith("max"):
        return g.op(kind, x, axis=axis_of(g, x), rounding=rounding, floor=max(1, x.scale / 4))
    if kind == "LRN":
        return g.op(kind, x, size=g.pick(1, 3, 5), alpha=0.1, rounding=rounding * max(1, x.scale))
    if kind == "Lp":
        return g.op("LpNormalization", x, axis=axis_of(g, x), p=g.pick(1, 2), rounding=rounding)
    named = {"epsilon": 0.125, "rounding": rounding * 2, "floor": x.scale * 3}
    if kind in ("Layer", "RMS"):
        axis = g.pick(-1, -1, -2)
        rest = [new(*x.shape[axis:]) for _ in range(1 if kind == "RMS" else g.pick(1, 2))]
        return g.op(f"{kind}Normalization", x, *rest, axis=axis, **named)
    rest = [new(channels := x.fixed(1)), new(channels)]
    if kind == "Batch":
        rest += [new(channels), g.constant(g.numbers.random(channels) + 0.5, x.dtype)]
    if kind == "Group":
        need(g.opset >= 21)
        named["num_groups"] = g.pick(*(n for n in range(1, channels + 1) if channels % n == 0))
    return g.op(f"{kind}Normalization", x, *rest, **named)


@recipe(6)
def product(g, x):
    need(x.rank and x.dtype != bool and (is_float(x) or x.scale < 1000))
    depth, columns, kind = int(np.max(x.shape[-1])), width(g), g.pick("MatMul", "MatMul", "Gemm", "self", "Einsum")
    named = {"rounding": 4 + math.sqrt(depth) / 2, "floor": x.scale}
    if kind == "self":
        need(x.rank > 1)
        swapped = g.op("Transpose", x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])
        return g.op("MatMul", *g.random.sample([x, swapped], 2), rounding=16, floor=x.scale**2)
    if kind == "Gemm" and x.rank == 2:
        a, b = g.pick(0, 0, 1), g.pick(0, 1)
        w = weights(g, [x.shape[1 - a], columns][:: 1 - 2 * b], x.dtype, depth)
        bias = g.operand(g.pick([], [columns], [1, columns], [x.shape[a], 1]), x.dtype)
        return g.op(kind, x, w, bias, transA=a, transB=b, alpha=g.pick(1.0, 0.5), beta=g.pick(1.0, -2.0), **named)
    if kind == "Einsum":
        need(x.filled)  # ONNX Runtime would divide by zero
        w = weights(g, [columns, x.shape[-1]], x.dtype, depth)
        return g.op(kind, x, w, equation=g.pick("...k,nk->...n", "...k,nk->n...", "...k,nk->...k"), **named)
    if x.rank > 1 and g.chance(0.2):
        return g.op("MatMul", weights(g, [columns, x.shape[-2]], x.dtype, np.max(x.shape[-2])), x, **named)
    shape = g.pick(*[[x.shape[-1], columns]] * 4, [x.shape[-1]], [*x.shape[-3:-2], x.shape[-1], columns])
    return g.op("MatMul", x, weights(g, shape, x.dtype, depth), **named)


def window(g, x, dilates=True):
    """Attributes for which every window holds an element of x."""
    need(3 <= x.rank <= 5 and x.filled)
    rank = x.rank - 2
    if g.chance(0.35):
        return {"kernel_shape": [size := g.pick(1, 3, 3)] * rank, "pads": [size // 2] * 2 * rank}
    sizes = [g.pick(1, 2, 3, 3, 5 if rank < 3 else 1) for _ in range(rank)]
    named = {"kernel_shape": sizes, "strides": [g.pick(1, 1, 2, 3) for _ in sizes]}
    if g.chance(0.2) and all(stride <= size for stride, size in zip(named["strides"], sizes)):
        return named | {"auto_pad": g.pick("SAME_UPPER", "SAME_LOWER")}
    steps = [g.pick(1, 1, 1, 2) if dilates and x.least(2 + a) > 1 else 1 for a in range(rank)]
    pads = [g.random.randrange(size) for size in sizes * 2]
    need(all(x.least(2 + a) + pads[a] + pads[rank + a] > (sizes[a] - 1) * steps[a] for a in range(rank)))
    return named | {"pads": pads, "dilations": steps if max(steps) > 1 else None}


def filters(g, x):
    """A convolution's attributes, and the shape of its weights."""
    named, channels = window(g, x), x.fixed(1)
    group = g.pick(1, 1, 1, channels, math.gcd(channels, g.pick(2, 3, 4)))
    count = width(g) if group == 1 else group * g.pick(1, 1, 1, 2, 8 if group < 5 else 1)
    shape = [count, channels // group, *named["kernel_shape"]]
    need(math.prod(shape) * max(each[:, 0].size for each in x.arrays) < 2e7)
    return named | {"group": group}, shape


@recipe(9)
def convolve(g, x):
    need(is_float(x))
    named, shape = filters(g, x)
    kind, count, depth = g.pick(*["Conv"] * 5, "ConvTranspose"), shape[0], math.prod(shape[1:])
    if kind == "ConvTranspose":
        shape[:2] = x.fixed(1), count // named["group"]
    bias = [g.operand([count], x.dtype)] * g.pick(0, 1, 1)
    y = g.op(kind, x, weights(g, shape, x.dtype, depth), *bias, rounding=24, floor=x.scale, **named)
    need(y.filled)
    return g.op("Relu", y) if g.chance(0.3) else y


@recipe(1)
def dense(g, x):
    """A convolution that suits Winograd's filters, after one that lets the channels come last."""
    need(x.dtype == "float32" and x.rank in (3, 4) and all(0 < each.size < 900 * each.shape[1] for each in x.arrays))
    for size in (1, g.pick(3, 3, 3, 5))[x.fixed(1) >= 32 and x not in g.inputs :]:
        shape = [g.pick(32, 40, 48, 64), x.fixed(1), *[size] * (x.rank - 2)]
        pads = (
            [g.pick(size // 2, size // 2, 0 if min(x.least(2), x.least(-1)) >= size else size // 2)] * 2 * (x.rank - 2)
        )
        w = g.constant(g.draw(shape, x.dtype) / math.sqrt(math.prod(shape[1:])), x.dtype)
        x = g.op("Conv", x, w, g.operand(shape[:1], x.dtype), pads=pads, rounding=8 * size, floor=x.scale)
    return x


@recipe(2)
def affine(g, x):
    need(is_float(x) and x.rank > 1)
    for _ in range(g.pick(1, 2, 3)):
        shape = g.pick([], [x.fixed(-1)], *[[x.fixed(1)] + [1] * (x.rank - 2)] * 2)
        kind, by = g.pick("Add", "Sub", "Mul", "Mul", "Div"), g.numbers.choice([-1.5, 0.6, 1, 1.3, 2, -4, 1000], shape)
        operands = [x, g.constant(by, x.dtype)][:: 1 if kind == "Div" else g.pick(1, -1)]
        x = g.op(kind, *operands, rounding=1)
    return x


@recipe(1)
def spelt_out(g, x):
    """A LogSoftmax or a normalisation, as exporters write it."""
    need(x.dtype == "float32" and x.filled)
    axes, floor = [axis_of(g, x)], max(1, x.scale)
    if g.chance(0.5):
        y = g.node("Sub", x, g.node("ReduceMax", x, axes=axes))
        return g.op("Sub", y, g.node("Log", g.node("ReduceSum", g.node("Exp", y), axes=axes)), rounding=8, floor=floor)
    y = g.node("Sub", x, g.node("ReduceMean", x, axes=axes))
    variance = g.node("Add", g.node("ReduceMean", g.node("Mul", y, y), axes=axes), g.constant(0.25, x.dtype))
    return g.op("Div", y, g.node("Sqrt", variance), rounding=16, floor=floor)


@recipe(4)
def folded(g, x):
    """Any recipe on a constant, which the compiler works out itself."""
    need(all(isinstance(n, int) for n in x.shape) and x.arrays[0].size < 2000)
    return g.pick(*RECIPES)(g, g.constant(g.draw(x.shape, x.dtype)))


@recipe(4)
def pool(g, x):
    kind = g.pick("MaxPool", "MaxPool", "AveragePool", "AveragePool", "LpPool", "GlobalAveragePool", "GlobalMaxPool")
    named = window(g, x, dilates=kind == "MaxPool")
    if kind.startswith("Global"):
        return g.op(kind, x, rounding=16 * (kind == "GlobalAveragePool"), floor=x.scale)
    named["ceil_mode"] = g.pick(None, None, 1) if "pads" in named and g.opset >= 22 else None
    if kind == "MaxPool":
        return g.op(kind, x, results=g.pick(1, 1, 1, 2), **named)
    counts = g.pick(0, 1) if kind == "AveragePool" else None
    return g.op(kind, x, count_include_pad=counts, rounding=4, floor=x.scale, **named)


@recipe(2)
def resample(g, x):
    need(x.rank == 4 and x.filled)
    mode = g.pick("nearest", "nearest", "linear", "cubic", "grid")
    need((is_float(x) or mode == "nearest") and (mode != "cubic" or g.opset >= 11))
    if mode == "grid":
        grid = g.operand([x.shape[0], 3, g.pick(2, 9), 2], x.dtype)
        named = {"padding_mode": g.pick("zeros", "border", "reflection"), "align_corners": g.pick(0, 1)}
        return g.op("GridSample", x, grid, rounding=8 + 4 * max(x.arrays[0].shape[2:]), floor=x.scale, **named)
    scales = np.float32([1, 1, *(g.pick(1, 2, 2, 4, 0.5 if x.least(a) > 1 else 1) for a in (2, 3))])
    named = {"coordinate_transformation_mode": g.pick(None, "asymmetric"), "nearest_mode": g.pick(None, "floor")}
    named |= {"roi": np.float32([]) if g.opset in (11, 12) else None, "rounding": 8 * (mode != "nearest")}
    return g.op("Resize", x, scales=scales, mode=mode, floor=x.scale, **named)


@recipe(4, text=True)
def transpose(g, x):
    need(x.rank > 1)
    return g.op("Transpose", x, perm=g.random.sample(range(x.rank), x.rank))


@recipe(5, text=True)
def reshape(g, x):
    kind, axis = g.pick("merge", "split", "back", "Flatten", "Squeeze", "Unsqueeze", "blocks"), axis_of(g, x) % x.rank
    need(x.filled)
    if kind == "Flatten":
        return g.op(kind, x, axis=axis)
    if kind in ("Squeeze", "Unsqueeze"):
        need(kind == "Unsqueeze" or x.shape[axis] == 1)
        return g.op(kind, x, axes=[axis])
    if kind == "blocks":
        need(x.rank == 4 and all(isinstance(n, int) for n in x.shape[1:]))
        named = g.pick({}, {"mode": "CRD"})
        return g.op("DepthToSpace" if named else g.pick("DepthToSpace", "SpaceToDepth"), x, blocksize=2, **named)
    if kind == "back":
        return g.op("Reshape", transpose(g, x), g.node("Shape", x))
    middle = [-1] if kind == "merge" else g.random.sample([-1, math.gcd(x.fixed(axis), g.pick(2, 3, 4, 8, 15))], 2)
    part = lambda start, end: g.node("Slice", g.node("Shape", x), starts=[start], ends=[end])  # noqa: E731
    parts = part(0, axis), g.constant(middle), part(axis + 3 - len(middle), x.rank)
    return g.op("Reshape", x, g.node("Concat", *parts, axis=0))


@recipe(4, text=True)
def cut(g, x):
    axis = axis_of(g, x)
    if g.chance(0.3):
        first = g.random.randint(0, size := x.fixed(axis))
        return g.op("Split", x, axis=axis, split=[first, size - first], results=2)
    far = g.pick(999, 2**63 - 1)
    start, end, step = g.pick((1, far, 1), (0, -1, 2), (-1, -far, -1), (-3, far, 1), (0, 3, 1), (4, 0, -2), (1, far, 3))
    need(step > 0 or x.least(axis))
    return g.op("Slice", x, starts=[start], ends=[end], axes=[axis], steps=[step] if step != 1 else None)


@recipe(6, text=True)
def extend(g, x):
    kind, axis = g.pick("Concat", "Concat", "Concat", "Pad", "Pad", "Tile", "Expand"), axis_of(g, x) % x.rank
    if kind == "Concat":
        rest = lambda y: (y.dtype, y.rank, y.shape[:axis], y.shape[axis + 1 :])  # noqa: E731
        fitting = [y for y in g.pool if rest(y) == rest(x)]
        if g.chance(0.3):
            fitting.append(g.operand([*x.shape[:axis], g.pick(1, 3, 8), *x.shape[axis + 1 :]], x.dtype))
        return g.op(kind, *g.random.choices([x, *fitting], k=g.pick(1, 2)), x, axis=axis)
    if kind == "Tile":
        return g.op(kind, x, g.constant([g.pick(1, 2, 3) if a == axis else g.pick(1, 1, 2) for a in range(x.rank)]))
    if kind == "Expand":
        return g.op(kind, x, g.constant([2] * g.pick(0, 1) + [g.pick(1, 3) if n == 1 else 1 for n in x.shape]))
    mode = g.pick("constant", "constant", "edge", "reflect", "wrap" if g.opset >= 19 else "edge")
    need(x.filled and not x.is_text)
    amount = lambda a: g.random.randint(-(mode == "constant" and x.least(a) > 2), min(2, x.least(a) - 1))  # noqa: E731
    pads = [amount(a) if a == axis or g.chance(0.3) else 0 for a in [*range(x.rank)] * 2]
    return g.op(kind, x, pads=pads, mode=mode, constant_value=g.pick(None, np.ones((), x.dtype)))


@recipe(4, text=True)
def index(g, x):
    kind = g.pick("Gather", "Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND", "Trilu", "OneHot")
    axis = 0 if kind.endswith("ND") else axis_of(g, x) % x.rank
    need(x.rank and (size := x.least(axis)))
    places = lambda shape: g.operand(shape, "int64", lambda s, _: g.numbers.integers(-size, size, s))  # noqa: E731
    need(g.opset >= 11)
    if kind == "Trilu":
        return g.op(kind, x, g.constant(g.pick(-2, 0, 1)), upper=g.pick(0, 1))
    if kind == "OneHot":
        need(x.dtype.kind == "i")
        return g.op(kind, x, g.constant(g.pick(3, 6)), g.constant([-1, 2], "float32"), axis=axis)
    if kind == "Gather":
        need(not x.is_text or axis == x.rank - 1)  # ONNX Runtime copies only the first string of a row
        return g.op(kind, x, places(g.pick([], [1], [5], [2, 3])), axis=axis)
    if kind == "GatherND":
        return g.op(kind, x, places([3, 1]))
    reduction = g.pick(None, "add", "max", "mul") if kind != "GatherElements" and x.dtype.kind in "fiu" else None
    shape = [*x.shape[:axis], 3 if reduction or kind == "GatherElements" else 1, *x.shape[axis + 1 :]]
    if kind == "GatherElements":
        return g.op(kind, x, places(shape), axis=axis)
    where, named = (places([shape[0], 1]), {}) if kind == "ScatterND" else (places(shape), {"axis": axis})
    need(not reduction or g.opset >= 18)
    return g.op(kind, x, where, g.operand(shape, x.dtype), reduction=reduction, rounding=2 * bool(reduction), **named)


@recipe(1, text=True)
def select(g, x):
    kind, axis = g.pick("NonZero", "Compress", "Unique"), axis_of(g, x)
    need(all(0 < each.size < 2000 for each in x.arrays))
    if kind == "Compress":
        return g.op(kind, x, g.input([x.shape[axis]], bool), axis=axis)
    need(not x.error)
    return g.op(kind, x, results=g.pick(1, 4) if kind == "Unique" else 1)


@recipe(1)
def from_shape(g, x):
    axis = axis_of(g, x) % x.rank
    extent = g.node("Gather", g.node("Shape", x), g.constant(axis))
    if g.chance(0.5):
        extent = g.node("Range", g.constant(0), extent, g.constant(1))
        extent = g.node("Reshape", extent, g.constant([-1] + [1] * (x.rank - 1 - axis)))
    return g.op("Add", x, g.node("Cast", extent, to=helper.np_dtype_to_tensor_dtype(x.dtype)), rounding=1)


@recipe(4)
def recur(g, x):
    need(x.rank == 3 and x.dtype == "float32" and x.scale < 20 and all(0 < each.size < 5000 for each in x.arrays))
    (kind, gates), hidden = g.pick(("RNN", 1), ("GRU", 3), ("LSTM", 4)), g.pick(1, 5, 16, 20)
    direction = g.pick("forward", "reverse", "bidirectional")
    rows = [1 + (direction == "bidirectional"), gates * hidden]
    w, r = (weights(g, [*rows, n], x.dtype, 4 * n) for n in (x.fixed(2), hidden))
    named = {"B": g.operand([rows[0], 2 * rows[1]], x.dtype), "direction": direction, "hidden_size": hidden}
    named["linear_before_reset"] = g.pick(0, 1) if kind == "GRU" else None
    if g.chance(0.3):
        named["sequence_lens"] = g.operand(
            [x.shape[1]], "int32", lambda s, _: g.numbers.integers(x.least(0), size=s) + 1
        )
    return g.op(kind, x, w, r, results=2, rounding=16, floor=max(1, x.scale), **named)


@recipe(3)
def attend(g, x):
    need(x.rank > 1 and x.dtype == "float32" and x.scale < 8 and x.filled)
    keys, depth = g.pick(7, 20, x.shape[-2]), x.fixed(-1)
    k, v = (weights(g, [*x.shape[:-2], keys, n], x.dtype, depth) for n in (depth, width(g)))
    if x.rank == 4 and g.opset >= 23:
        return g.op("Attention", x, k, v, is_causal=g.pick(0, 1), rounding=32, floor=1)
    scores = g.node("MatMul", x, g.node("Transpose", k, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2]))
    if g.chance(0.5):
        scores = g.node("Add", scores, g.operand([keys], x.dtype))
    return g.op("MatMul", g.node("Softmax", scores, axis=x.rank - 1), v, rounding=32, floor=1)
