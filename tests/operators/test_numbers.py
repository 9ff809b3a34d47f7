"""Number formats, arithmetic, reductions, normalisations and products."""

import itertools

import ml_dtypes
import numpy as np
import onnx
import pytest

import onnx_strata
from node_lists import BOTH, assert_refused, assert_status, check, check_each, compare, i64, integers, model_of, normal
from onnx_strata.dialects.diagnostics import Status
from support import load

FLOAT8S = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
NARROW_FLOATS = ["float16", "bfloat16", *FLOAT8S, "float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn"]
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def cast(x, dtype, more=""):
    return f"Cast<to={onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))}{more}>({x})"


def every_value(dtype):
    bits = (ml_dtypes.finfo if "float" in dtype.name else ml_dtypes.iinfo)(dtype).bits
    return np.arange(1 << bits).astype(f"u{dtype.itemsize}").view(dtype)


def check_exactly(cases, feeds, opset=28, target="generic"):
    """Equal in value and in the sign of zero; any NaN stands for any other."""
    results = load(model_of(cases, feeds, opset), target).run(None, feeds)
    for (node, expected), actual in zip(cases.items(), results, strict=True):
        assert actual.dtype == expected.dtype, node
        ours, theirs = actual.astype(np.float64), expected.astype(np.float64)
        np.testing.assert_array_equal(ours, theirs, node, strict=True)
        np.testing.assert_array_equal(np.signbit(ours[ours == 0]), np.signbit(theirs[theirs == 0]), node)


@pytest.mark.parametrize("name", NARROW_FLOATS)
def test_every_narrow_float_and_every_rounding_boundary(name):
    dtype = np.dtype(name)
    codes = every_value(dtype)
    steps = np.unique(codes.astype(np.float64)[np.isfinite(codes.astype(np.float64))])
    steps = np.r_[2 * steps[0] - steps[1], steps, 2 * steps[-1] - steps[-2]]
    ties = (steps[1:] + steps[:-1]) / 2
    below, above = (np.nextafter(ties.astype(np.float32), np.float32(end)) for end in (-np.inf, np.inf))
    patterns = integers(0, 1 << 32, 50_000, dtype=np.uint32).view(np.float32)
    x = np.r_[steps, ties, below, above, patterns, -0.0, np.inf, -np.inf, np.nan].astype(np.float32)
    largest = float(ml_dtypes.finfo(dtype).max)
    cases = {
        cast("codes", np.float32): codes.astype(np.float32),
        cast("codes", np.float64): codes.astype(np.float64),
        cast("codes", bool): codes.astype(np.float32) != 0,
        cast("x", dtype, ",saturate=0"): x.astype(dtype),
        cast("x", dtype): (np.clip(x, -largest, largest) if name in FLOAT8S else x).astype(dtype),
        # A double just off a tie must not be rounded to the tie first.
        cast("doubles", dtype, ",saturate=0"): np.r_[below, above].astype(dtype),
    }
    feeds = {"codes": codes, "x": x, "doubles": np.r_[np.nextafter(ties, -np.inf), np.nextafter(ties, np.inf)]}
    for target in BOTH:
        check_exactly(cases, feeds, target=target)


def test_powers_of_two():
    dtype = np.dtype(ml_dtypes.float8_e8m0fnu)
    codes, powers = every_value(dtype), 2.0 ** np.arange(-127, 127)
    x = np.outer(powers, [1, 1.25, 1.5, 1.75]).astype(np.float32)
    factors = {"up": [1, 2, 2, 2], "nearest": [1, 1, 2, 2], "down": [1, 1, 1, 1]}
    cases = {
        cast("x", dtype, f',round_mode="{mode}"'): np.outer(powers, f).astype(dtype) for mode, f in factors.items()
    }
    cases[cast("codes", np.float32)] = codes.astype(np.float32)
    cases[cast("ends", dtype)] = np.array([2.0**-127, 2.0**127, np.nan]).astype(dtype)
    cases[cast("ends", dtype, ",saturate=0")] = np.full(3, np.nan).astype(dtype)
    check_exactly(cases, {"x": x, "codes": codes, "ends": np.float32([0, np.inf, np.nan])})


@pytest.mark.parametrize("name", ["int4", "uint4", "int2", "uint2"])
def test_packed_integers(name):
    dtype = np.dtype(name)
    codes, whole = np.tile(every_value(dtype), 3)[1:], np.arange(-128, 127, dtype=np.int8)
    x = np.r_[np.arange(-20, 20, 0.25), np.inf, -np.inf, np.nan].astype(np.float32)
    cases = {cast("codes", wide): codes.astype(np.int8).astype(wide) for wide in ("int64", "uint8", "float16", "int4")}
    cases |= {cast("whole", dtype): whole.astype(dtype), cast("x", dtype): x.astype(dtype)}
    check_exactly(cases, {"codes": codes, "whole": whole, "x": x})


def test_casts_between_plain_types():
    feeds = {name: integers(0, 100, 9, dtype=name) for name in ("bool", "int8", "uint16", "int64", "uint64")}
    feeds |= {"wraps": i64(200, -129, 1 << 40, -1), "real": abs(normal(9) * 30), "precise": normal(9, dtype=float) + 9}
    feeds = {f"x_{name}": x for name, x in feeds.items()}
    check([cast(x, to) for x in feeds for to in ("bool", "int8", "uint32", "int64", "float32", "float64")], feeds, 13)


@pytest.mark.parametrize("source", ["float32", "float64"])
def test_a_float_that_an_integer_cannot_hold(source):
    """ONNX leaves this open, so the rule is that of docs/limits.md. Constants follow it too."""
    sizes = np.array([0.5, 200, 70_000, 2.0**31, 2.0**32, 2.0**40, 2.0**63, 2.0**64, np.inf, np.nan])
    x = np.r_[sizes, -sizes].astype(source)
    cases = {}
    for name in INTEGERS:
        ends = np.iinfo({"uint64": "uint64", "int64": "int64", "uint32": "int64"}.get(name, "int32"))
        saturated = [0 if np.isnan(value) else int(min(max(value, ends.min), ends.max)) for value in x.tolist()]
        cases[cast("x", name)] = np.array(saturated, ends.dtype).astype(name)
    check(cases, {"x": x}, 13, BOTH)
    check(cases, {}, 13, x=x)


def test_casts_of_strings():
    feeds = {
        "text": np.array(["1.5", "-2e3", "INF"], object),
        "digits": np.array(["-7", "12"], object),
        "n": i64(-3, 40),
    }
    check([cast("text", "float32"), cast("digits", "int32"), cast("n", object)], feeds, 13)


@pytest.mark.parametrize("name", INTEGERS)
def test_integer_division_never_traps(name):
    info = np.iinfo(name)
    values = [info.min, info.max, 0, 1, 2, 7, *([-1, -2, -7] if info.min else [])]
    pairs = [(a, b) for a, b in itertools.product(values, values) if b]
    a, b = np.array(pairs, name).T
    quotients = [abs(x) // abs(y) * (-1 if (x < 0) != (y < 0) else 1) for x, y in pairs]
    cases = {
        "Div(a, b)": [info.min if q > info.max else q for q in quotients],
        "Mod(a, b)": [x % y for x, y in pairs],
        "Mod<fmod=1>(a, b)": [x - q * y for (x, y), q in zip(pairs, quotients)],
    }
    cases = {node: np.array(expected, name) for node, expected in cases.items()}
    check(cases, {"a": a, "b": b}, 14, BOTH if name == "int32" else ["generic"])
    check(cases, {}, 14, a=a, b=b)


@pytest.mark.parametrize("node", ["Div(a, b)", "Mod(a, b)", "Mod<fmod=1>(a, b)", "Pow(b, a)"])
def test_integer_division_by_zero_is_a_status(node):
    feeds = {"a": i64(-1, -2, -3), "b": i64(1, 0, 2)}
    assert_status(load(model_of([node], feeds, 14)), feeds, Status.DIVISION)


@pytest.mark.parametrize("opset", [7, 22])
def test_elementwise_operators(opset):
    unary = "Abs Neg Exp Tanh Sigmoid Relu Elu Selu LeakyRelu HardSigmoid Softplus Softsign Floor Ceil Sin Atan"
    unary += " Erf Sign Round Celu Mish Gelu HardSwish Shrink ThresholdedRelu IsNaN IsInf Asinh Cosh" * (opset == 22)
    nodes = [f"{op}(x)" for op in unary.split()] + [f"{op}(x, row)" for op in ("Sub", "Div", "Less", "PRelu")]
    nodes += ["Mul(scalar, scalar)", "Add(empty, row)", "Pow(positive, x)", "Log(positive)", "Mean(x, positive, x)"]
    nodes += ["Clip<min=-0.5>(x)" if opset == 7 else 'Clip(x, "", scalar)']
    feeds = {"x": normal(3, 19) * 3, "row": normal(19), "scalar": normal(), "empty": normal(0, 19)}
    check(nodes, feeds | {"positive": abs(normal(3, 19))}, opset, BOTH)


def test_old_attribute_forms():
    x, b, m = normal(2, 3, 4), normal(3), normal(3, 3)
    cases = {
        "Add<broadcast=1,axis=1>(x, b)": x + b[:, None],
        "Greater<broadcast=1,axis=1>(x, b)": x > b[:, None],
        "PRelu(x, b)": np.where(x < 0, x * b[:, None], x),
        'Cast<to="DOUBLE">(x)': x.astype(float),
        "Clip<max=0.5,consumed_inputs=[0]>(x)": np.minimum(x, 0.5),
        "Gemm<broadcast=1,transA=1>(m, m, b)": m.T @ m + b,
    }
    check(cases, {"x": x, "b": b, "m": m}, 1)


@pytest.mark.parametrize(("opset", "dtype"), [(11, "float32"), (13, "int32"), (18, "float32"), (18, "float64")])
def test_reductions(opset, dtype):
    nodes = [f"Arg{op}<axis={axis},keepdims={axis % 2}>(x)" for op in ("Min", "Max") for axis in (0, -1)]
    names = "Sum Prod Max Min Mean SumSquare L1 L2" + " LogSum LogSumExp" * (dtype != "int32")
    for op in names.split():
        operand = opset >= (13 if op == "Sum" else 18)
        nodes += [
            f"Reduce{op}(x, axes)" if operand else f"Reduce{op}<axes=[0,-1]>(x)",
            f"Reduce{op}<keepdims=0>(small)",
        ]
        nodes += [f"Reduce{op}(empty, axes)", f"Reduce{op}(scalar)"] * (opset == 18)
    feeds = {"x": integers(1, 3, 2, 3, 9, dtype=dtype), "small": integers(1, 5, 2, 3, dtype=dtype)}
    feeds |= {"empty": normal(0, 2, 3, dtype=dtype), "scalar": np.array(2, dtype)}
    check(nodes, feeds, opset, ["native" if opset == 11 else "generic"], axes=i64(0, -1))


@pytest.mark.parametrize("target", BOTH)
def test_long_sums_keep_their_later_terms(target):
    nodes, longest = ["ReduceSum(x)", "ReduceMean<axes=[1],keepdims=0>(x)"], 1_500_001
    session = load(model_of(nodes, {"x": normal(2, 1)}, 11, {"x": [2, "n"]}), target, dims={"n": (1, longest)})
    for n in (1, 2048, longest):
        x = abs(normal(2, n)) + 1
        exact = [x.sum(dtype=float, keepdims=True), x.mean(1, dtype=float)]
        compare(session, {"x": x}, [each.astype(np.float32) for each in exact], 3e-6)


def test_softmax_of_halves_whose_sum_is_past_their_range():
    feeds = {"x": normal(3, 19, dtype=np.float16), "flat": np.zeros(1 << 17, np.float16)}
    check(["Softmax(x)", "Softmax(flat)"], feeds, 13, BOTH, tolerance=2e-3)


@pytest.mark.parametrize("opset", [11, 13, 18])
def test_spelt_out_log_softmax_keeps_small_values(opset):
    nodes = ["peak = ReduceMax(x)", "shifted = Sub(x, peak)", "powers = Exp(shifted)"]
    nodes += ["total = ReduceSum<axes=[0]>(powers)" if opset < 13 else "total = ReduceSum(powers, axes)", "Log(total)"]
    feeds = {"x": np.float32([5, -15, -15])}
    for target in BOTH:
        result = load(model_of(nodes, feeds, opset, axes=i64(0)), target).run(None, feeds)[-1]
        np.testing.assert_allclose(result, [np.log1p(2 * np.exp(-20))], rtol=1e-5)


@pytest.mark.parametrize(("opset", "target"), [(11, "generic"), (21, "native")])
def test_normalisations_on_bounded_extents(opset, target):
    nodes = [f"{op}<axis={axis}>(x)" for op in ("Softmax", "LogSoftmax", "Hardmax") for axis in (1, -1)]
    nodes += ["InstanceNormalization(x, w, b)", "BatchNormalization(x, w, b, w, variance)", "LRN<size=3,alpha=0.5>(x)"]
    nodes += ["LpNormalization<p=1,axis=1>(x)", "MeanVarianceNormalization(x)", "CumSum<reverse=1,exclusive=1>(x, two)"]
    if opset == 21:
        nodes += ["y, centre, inverse = LayerNormalization(x, row)", "GroupNormalization<num_groups=2>(x, w, b)"]
        nodes += ["z, m, v = BatchNormalization<training_mode=1>(x, w, b, b2, variance2)"]
    weights = {"w": (4,), "b": (4,), "b2": (4,), "row": (5,), "two": np.int64(2)}
    weights |= {"variance": abs(normal(4)), "variance2": abs(normal(4))}
    cases = [{"x": normal(n, 4, h, 5)} for n, h in [(1, 1), (3, 6), (2, 4)]]
    check_each(nodes, cases, opset, {"x": ["n", 4, "h", 5]}, weights, dims={"n": (1, 3), "h": (1, 6)}, target=target)


def test_losses():
    nodes = [
        f'{op}<reduction="{reduction}",ignore_index=1>(x, labels{weight})'
        for op, weight in [("NegativeLogLikelihoodLoss", ", w"), ("SoftmaxCrossEntropyLoss", "")]
        for reduction in ("none", "sum", "mean")
    ]
    feeds = {"x": normal(3, 4, 5), "labels": integers(0, 4, 3, 5), "w": abs(normal(4))}
    assert_status(check_each(nodes, [feeds], 13), feeds | {"labels": feeds["labels"] + 1}, Status.INDEX)


EQUATIONS = """ij,jk->ik ij,jk kj,jA ii->i ii ij-> i,i i,j->ji ,i->i iij,jk->ki ...ij,...jk->...ik i...,i... ...ii->...i
    bhid,bhjd->bhij ij,jk,kl->il ij,kl,jk,l->i ab,cd->ad bi,ijk,bk->bj a...b,b->...a"""


@pytest.mark.parametrize(("dtype", "target"), [("float32", "native"), ("int32", "generic")])
def test_einsum(dtype, target):
    cases, feeds = {}, {}
    for equation in EQUATIONS.split():
        terms = equation.partition("->")[0].replace("...", "yz").split(",")
        operands = {f"x_{term}": integers(-4, 5, *[2 + ord(c) % 5 for c in term], dtype=dtype) for term in terms}
        names = [f"x_{term}" for term in terms]
        cases[f'Einsum<equation="{equation}">({", ".join(names)})'] = np.einsum(equation, *map(operands.get, names))
        feeds |= operands
    feeds |= {"a": integers(0, 9, 3, 1, 2, 1, dtype=dtype), "b": integers(0, 9, 4, 5, dtype=dtype)}
    cases['Einsum<equation="... i j, ... j -> ... i">(a, b)'] = np.einsum("...ij,...j->...i", feeds["a"], feeds["b"])
    check({node: np.asarray(y, dtype) for node, y in cases.items()}, feeds, 12, [target])


def test_einsum_contracts_the_cheapest_pair_first():
    feeds = {"a": normal(50, 50), "v": normal(50)}
    program = onnx_strata.compile(model_of(['Einsum<equation="ij,jk,k->i">(a, a, v)'], feeds, 12))
    assert program.summary.multiply_adds == 2 * 50 * 50


def test_products_on_bounded_extents():
    nodes = ['Einsum<equation="ij,kj,kl->il">(x, x, x)', "MatMul(x, v)", "MatMul(x, stack)", "Det(stack)"]
    nodes += ["Gemm<transA=1,alpha=0.5,beta=2.0>(x, x, v)"]
    cases = [{"x": normal(n, 4), "v": normal(4), "stack": normal(2, 4, 4)} for n in (1, 5, 7)]
    check_each(nodes, cases, 13, {"x": ["n", 4]}, dims={"n": (1, 7)}, target="native")


def test_gemm_truncates_integers_once():
    a, c = integers(0, 9, 3, 3), integers(0, 9, 3)
    check({"Gemm<alpha=0.5,beta=0.5>(a, a, c)": (a @ a + c) // 2}, {"a": a, "c": c}, 13)


@pytest.mark.parametrize("target", BOTH)
def test_grouped_matmul(target):
    x, w, groups, bias = normal(5, 7), normal(3, 7, 21), integers(0, 3, 5, 2), normal(3, 21)
    y, feeds = np.einsum("mk,mskn->msn", x, w[groups]), {"x": x, "g": groups}
    cases = {"GroupedMatMul(x, w, g, bias)": y + bias[groups], "GroupedMatMul<transB=1>(x, t, g)": y}
    check(cases, feeds, 29, [target], w=w, t=w.transpose(0, 2, 1), bias=bias)
    session = load(model_of(["GroupedMatMul(x, w, g)"], feeds, 29, w=w), target)
    assert_status(session, feeds | {"g": groups - 1}, Status.INDEX)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ('Einsum<equation="ij,jk">(x)', "2 terms for 1 operands"),
        ('Einsum<equation="ijk">(x)', "does not fit"),
        ('Einsum<equation="i.j">(x)', "must be letters"),
        ('Einsum<equation="ii">(x)', "axes 'i' of"),
        ('Einsum<equation="ij->ik">(x)', "occur in an operand"),
        ('Einsum<equation="ij,jk">(x, x)', "do not broadcast"),
        ('Gelu<approximate="fast">(x)', "must be one of 'none', 'tanh'"),
        ('Cast<to=1,round_mode="even">(x)', "round_mode"),
        ("Mod<fmod=2>(x, x)", "fmod"),
        ("LpNormalization<p=3>(x)", "must be one of 1, 2"),
        ("Softmax<axis=2>(x)", "axis 2 is outside"),
        ("MatMul(x, x)", "inner extents"),
        ("Det(x)", "square"),
    ],
)
def test_refusals(node, message):
    assert_refused(node, {"x": normal(2, 3)}, 25, message)
