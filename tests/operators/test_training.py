"""The optimisers against their specification, and Gradient against finite differences."""

import math

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

import onnx_strata
from commands import opt
from onnx_strata import CompileError, Evaluator
from support import assert_same, load, parse, random_inputs

DOMAIN = "ai.onnx.preview.training"


def adagrad(r, t, x, g, h):
    g = 0.125 * x + g
    return x - r / (1 + t * 0.25) * g / (np.sqrt(h + g * g) + 0.5), h + g * g


def momentum(r, t, x, g, v, nesterov=False):
    g = 0.125 * x + g
    v = 0.75 * v + (0.5 if t else 1) * g
    return x - r * (g + 0.75 * v if nesterov else v), v


def adam(r, t, x, g, v, h):
    g = 0.125 * x + g
    v, h = 0.75 * v + 0.25 * g, 0.5 * h + 0.5 * g * g
    r = r * (1 - 0.5**t) ** 0.5 / (1 - 0.75**t) if t else r
    return 0.75 * (x - r * v / (np.sqrt(h) + 0.5)), v, h


OPTIMISERS = {
    "Adagrad<decay_factor = 0.25, epsilon = 0.5": (adagrad, "xgh"),
    'Momentum<alpha = 0.75, beta = 0.5, mode = "standard"': (momentum, "xgv"),
    'Momentum<alpha = 0.75, beta = 0.5, mode = "nesterov"': (lambda *given: momentum(*given, nesterov=True), "xgv"),
    "Adam<alpha = 0.75, beta = 0.5, epsilon = 0.5, norm_coefficient_post = 0.25": (adam, "xgvh"),
}


@pytest.mark.parametrize(("dtype", "target"), [("float", "native"), ("double", "generic")])
@pytest.mark.parametrize("call", OPTIMISERS)
def test_optimiser(call, dtype, target):
    step, kinds = OPTIMISERS[call]
    names = [f"{kind}{n}" for kind in kinds for n in (0, 1)]
    inputs = ", ".join(f"{dtype}{'[n,3]' if name[1] == '0' else ''} {name}" for name in names)
    outputs = ", ".join(f"new_{name}" for name in names if name[0] != "g")
    node = f"{outputs} = {DOMAIN}.{call}, norm_coefficient = 0.125>(r, t, {', '.join(names)})"
    model = parse(f"(float r, int64 t, {inputs}) => ({outputs}) {{ {node} }}", domains={DOMAIN: 1})
    session = load(model, target, dims={"n": (0, 9)})
    for t in (0, 3):
        feeds = {name: np.array(abs(x)) for name, x in random_inputs(model, n=7).items()} | {"t": np.array(t)}
        each = [step(float(feeds["r"]), t, *(feeds[f"{kind}{n}"] for kind in kinds)) for n in (0, 1)]
        assert_same(session.run(None, feeds), [np.asarray(y) for kind in zip(*each) for y in kind])


def gradient_model(inputs, nodes, gradient='da, db = Gradient<xs = ["a", "b"], y = "y">(a, b)', **weights):
    outputs, gradient = gradient.split(" =")[0], gradient.replace("Gradient", f"{DOMAIN}.Gradient")
    return parse(f"({inputs}) => ({outputs}) {{ {nodes} {gradient} }}", domains={DOMAIN: 1}, **weights)


class Erf(OpRun):
    """The reference's own rounds to float32."""

    def _run(self, x):
        return (np.vectorize(math.erf)(x),)


def finite_differences(forward, feeds):
    reference, slopes = ReferenceEvaluator(forward, new_ops=[Erf]), []
    for name, x in feeds.items():
        steps = 1e-6 * np.eye(x.size).reshape(x.size, *x.shape)
        sums = [[reference.run(None, feeds | {name: x + s * step})[0].sum() for step in steps] for s in (1, -1)]
        slopes.append(np.subtract(*sums).reshape(x.shape) / 2e-6)
    return [np.asarray(slope) for slope in slopes]


@pytest.mark.parametrize(
    ("a", "b", "nodes"),
    [
        ("[2,1,3]", "[4,1]", "s = Add(a, b) d = Sub(s, a) m = Mul(s, a) e = Exp(d) n = Neg(m) y = Div(n, e)"),
        ("[3]", "", "p = Abs(a) q = Pow(p, b) r = Sqrt(q) l = Log(r) t = Tanh(l) y = Sigmoid(t)"),
        ("[6]", "[6]", "r = Relu(a) m = Min(r, b) s = Sin(m) c = Less(a, b) e = Erf(b) y = Where(c, s, e)"),
        ("[2,1,2,3]", "[3,3,2]", "m = MatMul(a, b) y = Mul(m, m)"),
        ("[3]", "[2,3,2]", "m = MatMul(a, b) y = Cos(m)"),
        ("[3,2]", "[3,2]", "m = Gemm<transA = 1, alpha = 0.5>(a, b) v = ReduceMean(m) y = Mul(v, v)"),
        ("[2,3]", "[3]", "s = Softmax(a) m = Mul(s, b) y = ReduceMax<axes = [1]>(m)"),
        ("[2,3]", "[1,3]", "c = Concat<axis = 0>(a, b, a) f = Flatten<axis = 0>(c) t = Transpose(f) y = Sin(t)"),
        ("[1,2,4]", "[2,2,3]", "c = Conv<pads = [1, 1]>(a, b) y = Tanh(c)"),
        ("[n,3]", "[m,3]", "s = Mul(a, b) y = Mul(s, s)"),
        ("[2]", "[3]", "y = Identity(a)"),
    ],
)
def test_gradient(a, b, nodes):
    inputs = f"double{a} a, double{b} b"
    model = gradient_model(inputs, nodes)
    feeds = random_inputs(model, n=3, m=1)
    expected = finite_differences(parse(f"({inputs}) => (y) {{ {nodes} }}"), feeds)
    dims = {"n": (1, 4), "m": (1, 4)} if "n" in a else {}
    assert_same(load(model, dims=dims).run(None, feeds), expected, 1e-7)


def test_gradient_by_a_weight_and_an_intermediate_at_other_values(tmp_path):
    """Folding the constant `w`, or merging the two scalings around `h`, must not lose the variables."""
    nodes = "h = Mul(x, two) k = Mul(h, two) v = Mul(w, w) p = Pow(k, v) y = Mul(p, x)"
    gradient = 'dh, dw = Gradient<xs = ["h", "w"], zs = ["x"], y = "y">(at, w, z)'
    model = gradient_model("float[3] x, float[3] at, float[3] z", nodes, gradient, two=np.float32(2), w=np.float32(1))
    feeds = {name: abs(x) for name, x in random_inputs(model).items()}
    k, z = 2 * feeds["at"], feeds["z"]
    expected = [2 * z, np.asarray((2 * k * np.log(k) * z).sum())]
    onnx.save(model, tmp_path / "in.onnx")
    opt(tmp_path / "in.onnx", "-p", "fold-constants,merge-affine", "--emit=onnx", "-o", tmp_path / "out.onnx").ok()
    onnx.checker.check_model(tmp_path / "out.onnx")
    opt(stdin=opt(tmp_path / "in.onnx").ok().out).ok()
    for runner in (load(model), load(model, "native"), load(tmp_path / "out.onnx"), Evaluator(model)):
        assert_same(runner.run(None, feeds), expected)


def test_second_derivative_and_skipped_output():
    nodes = f's = Mul(a, b) y = Mul(s, s) "", slope = {DOMAIN}.Gradient<xs = ["a", "b"], y = "y">(a, b)'
    model = gradient_model("float[4] a, float[4] b", nodes, 'da, db = Gradient<xs = ["a", "b"], y = "slope">(a, b)')
    a, b = (feeds := random_inputs(model)).values()
    assert_same(load(model).run(None, feeds), [4 * a * b, 2 * a * a])


def test_gradient_of_a_saturated_sigmoid():
    model = gradient_model("float[3] a, float[3] b", "s = Sigmoid(a) y = Mul(s, b)")
    feeds = {"a": np.float32([-200, 0, 200]), "b": np.float32([1, 4, 1])}
    assert_same(load(model).run(None, feeds), [np.float32([0, 1, 0]), np.float32([0, 0.5, 1])])


@pytest.mark.parametrize(
    ("b", "nodes", "message"),
    [
        ("float", "y = CumSum(a, zero)", r"cannot differentiate through node 0 \(CumSum\)"),
        ("float", "y = ReduceProd(a)", r"cannot differentiate through node 0 \(ReduceProd\)"),
        ("float", "other = Relu(a)", "it names 'y', which is no"),
        ("float", "y = Less(a, b)", "must be a tensor of floats"),
        ("int32", "y = Relu(a)", "only floats have a gradient"),
    ],
)
def test_gradient_refusals(b, nodes, message):
    with pytest.raises(CompileError, match=message):
        onnx_strata.compile(gradient_model(f"float[3] a, {b}[3] b", nodes, zero=0))
