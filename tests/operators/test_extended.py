"""The extended operators against their meaning in NumPy, and the pass that introduces them."""

import itertools

import numpy as np
import onnx
import pytest

import onnx_strata
from commands import opt
from node_lists import assert_status
from onnx_strata import CompileError, Status
from support import assert_same, load, parse, random_inputs, run_onnx_runtime

FUSED = "onnx_extended.ortops.optim.cuda"
DOMAINS = {FUSED: 1, "ai.onnx.complex": 1, "com.microsoft": 1}
TYPES = {"float": np.float32, "double": np.float64, "float16": np.float16, "int32": np.int32}


def model_of(inputs, calls, **weights):
    """One node and one output for each call, in which `F.` stands for the fused operators' domain."""
    nodes = "\n".join(f"out{n} = {call.replace('F.', FUSED + '.')}" for n, call in enumerate(calls))
    outputs = ", ".join(f"out{n}" for n in range(len(calls)))
    return parse(f"({inputs}) => ({outputs}) {{ {nodes} }}", domains=DOMAINS, **weights)


def check(inputs, cases, feeds, target="generic", **options):
    actual = load(model_of(inputs, cases), target, **options).run(None, feeds)
    assert_same(actual, [np.asarray(each) for each in cases.values()])


@pytest.mark.parametrize(("name", "target"), [*((name, "generic") for name in TYPES), ("float", "native")])
def test_arithmetic(name, target):
    rng = np.random.default_rng(0)
    x, y, z = ((3 * rng.standard_normal(shape)).astype(TYPES[name]) for shape in ((2, 3, 5, 4), (5, 1), ()))
    x[0, 0] = 0
    a, b = x[..., :2], x[..., 2:]
    cases = {
        "F.AddAdd(x, y, z)": x + y + z,
        "F.MulMul(x, y, z)": x * y * z,
        "F.AddMul(x, y, z)": (x + y) * z,
        "F.MulAdd(x, y, z)": x * y + z,
        "F.AddMul<transposeMiddle = 1>(x, y, z)": ((x + y) * z).swapaxes(1, 2),
        "F.MulAdd<transposeMiddle = 1>(x, y, z)": (x * y + z).swapaxes(1, 2),
        "F.SubMul(x, y, z)": (x - y) * z,
        "F.SubMul<negative = 1>(x, y, z)": (y - x) * z,
        "F.MulSub(x, y, z)": x * y - z,
        "F.MulSub<negative = 1>(x, y, z)": z - x * y,
        "F.NegXplus1(x)": 1 - x,
        "F.NegXplus1(z)": 1 - z,
        "F.ReplaceZero<by = 7.0, equal = 1>(x)": np.where(x == 0, 7, x),
        "F.ReplaceZero<by = 7.0, equal = 0>(x)": np.where(x == 0, x, 7),
        'F.Rotary<side = "left">(x)': np.concatenate([b, -a], -1),
        'F.Rotary<side = "right">(x)': np.concatenate([-b, a], -1),
        "F.Transpose2DCastFP16(y)": y.T.astype(np.float16),
        "F.Transpose2DCastFP32(y)": y.T.astype(np.float32),
    }
    if name != "int32":
        cases["F.MulSigmoid(x)"] = (x / (1 + np.exp(-x.astype(float)))).astype(x.dtype)
    inputs = f"{name}[n,3,5,4] x, {name}[5,1] y, {name} z"
    check(inputs, cases, {"x": x, "y": y, "z": z}, target, dims={"n": (0, 3)})


def test_shared_inputs():
    nodes = f"a, b = {FUSED}.AddSharedInput(x, y, z) c, d = {FUSED}.MulSharedInput(x, y, z)"
    model = parse(f"(float[3] x, float[2,3] y, float z) => (a, b, c, d) {{ {nodes} }}", domains=DOMAINS)
    x, y, z = (feeds := random_inputs(model)).values()
    assert_same(load(model).run(None, feeds), [x + y, x + z, x * y, x * z])


def test_shapes_given_as_data():
    indices = np.array([[[1], [-1], [1]], [[0], [2], [-1]]])
    updates, values = np.arange(1, 13, dtype=np.float32).reshape(2, 3, 2), np.float32([4, 5, 6])
    added, masked, last = np.zeros((3, 4, 2), np.float32)
    np.add.at(added, indices[..., 0], updates)
    np.add.at(masked, indices[..., 0], updates * (indices != -1))
    last[indices[..., 0]] = updates
    cases = {
        'F.ScatterNDOfShape<reduction = "add", strategy = "optimize">(shape, i, u)': added,
        "F.ScatterNDOfShape(shape, i, u)": last,
        'F.MaskedScatterNDOfShape<reduction = "add", maskedValue = -1>(shape, i, u)': masked,
        'com.microsoft.GatherGrad<reduction = "add">(shape, i, u)': added,
        "F.TriMatrix(shape, v)": np.float32([[5, 6], [4, 5], [4, 4], [4, 4]]),
    }
    session = load(model_of("int64[2] shape, int64[2,3,1] i, float[2,3,2] u, float[3] v", cases), max_extent=6)
    feeds = {"shape": np.array([4, 2]), "i": indices, "u": updates, "v": values}
    assert_same(session.run(None, feeds), list(cases.values()))
    for shape, status in (([2, 2], Status.INDEX), ([7, 2], Status.BOUND), ([4, 3], Status.SHAPE)):
        assert_status(session, feeds | {"shape": np.array(shape)}, status)


@pytest.mark.parametrize(("name", "whole"), [("float", np.complex64), ("double", np.complex128)])
def test_complex(name, whole):
    huge = np.finfo(TYPES[name]).max / 4
    x = np.array([[3, -4], [0, 0], [huge, huge], [1 / huge, 1 / huge], [np.nan, -np.inf], [np.nan, 1]], TYPES[name])
    calls = ["ai.onnx.complex.ToComplex(x)", "ai.onnx.complex.ToComplex(r)", "ai.onnx.complex.ComplexModule(out0)"]
    pairs, reals, sizes = load(model_of(f"{name}[6,2] x, {name}[6,1] r", calls)).run(None, {"x": x, "r": x[:, :1]})
    assert_same([pairs, reals], [x.view(whole)[:, 0], x[:, 0].astype(whole)])
    np.testing.assert_allclose(sizes, np.hypot(*x.T), rtol=4 * np.finfo(x.dtype).eps, strict=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ('F.Rotary<side = "up">(x)', "side is 'up'"),
        ("F.Rotary(odd)", "must be even"),
        ("F.Rotary(x, uneven)", "splits must be equal"),
        ("F.ReplaceZero(x)", "'by' is required"),
        ("F.AddMul<transposeMiddle = 1>(x, x, x)", "no permutation"),
        ("F.AddAdd<negative = 1>(x, x, x)", "negative = 1 is not supported"),
        ("ai.onnx.complex.ToComplex(odd)", "must be 1 or 2"),
        ("ai.onnx.complex.ComplexModule(x)", "must be complex"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(CompileError, match=message):
        onnx_strata.compile(model_of("float[2,4] x, float[3] odd", [call], uneven=[1, 3]))


def test_fused_model_is_valid_and_computes_the_same(tmp_path):
    nodes, outputs = [], []
    for n, (inner, outer, side) in enumerate(itertools.product(["Add", "Sub", "Mul"], ["Add", "Sub", "Mul"], [0, 1])):
        nodes.append(f"t{n} = {inner}(x, y) out{n} = {outer}({f'z, t{n}' if side else f't{n}, z'})")
        outputs.append(f"out{n}")
    nodes.append("s = Sigmoid(x) swish = Mul(s, x) rest = Sub(one, x) grown = Sub(ones, y)")
    nodes.append("p = Mul(x, y) q = Mul(z, x) read = Add(p, q) between = Relu(read) late = Add(between, p)")
    outputs += ["swish", "rest", "grown", "q", "late"]
    typed = ", ".join(f"float[2,3] {name}" for name in outputs)
    graph = f"(float[2,3] x, float[3] y, float[2,1] z) => ({typed}) {{ {' '.join(nodes)} }}"
    model = parse(graph, one=np.float32(1), ones=np.ones((2, 3), np.float32))
    onnx.save(model, tmp_path / "plain.onnx")
    opt(tmp_path / "plain.onnx", "-p", "fuse-arithmetic", "--emit=onnx", "-o", tmp_path / "fused.onnx").ok()
    fused = onnx.load(tmp_path / "fused.onnx")
    onnx.checker.check_model(fused, full_check=True)
    assert {entry.domain: entry.version for entry in fused.opset_import} == {"": 17, FUSED: 1}
    assert {node.op_type for node in fused.graph.node if node.domain == FUSED} == {
        *("AddAdd", "AddMul", "MulAdd", "MulMul", "SubMul", "MulSub"),
        *("AddSharedInput", "MulSharedInput", "MulSigmoid", "NegXplus1"),
    }
    feeds = random_inputs(model)
    assert_same(load(fused).run(None, feeds), run_onnx_runtime(model, feeds))
