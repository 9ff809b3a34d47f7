"""The evaluator, on each kind of source."""

import numpy as np
import onnx
import pytest
from onnx import helper

from onnx_strata import CompileError, RunError
from onnx_strata.verifying.evaluator import Evaluator
from support import assert_same, parse, random_inputs, run_onnx_runtime

LAYER = "(float[n,3] x) => (float y) { m = MatMul(x, w) r = Relu(m) y = Softmax(r) }"
SCALE = onnx.parser.parse_function(
    """<domain: "my", opset_import: ["": 17]>
    Scale <factor: float = 2.0> (x, top) => (y) {
        k = Constant<value_float: float = @factor>()  scaled = Mul(x, k)  y = Clip(scaled, , top)
    }"""
)


def test_a_model_its_file_and_its_graph(tmp_path):
    model = parse(LAYER, w=(3, 5))
    onnx.save(model, tmp_path / "m.onnx")
    for source in (model, tmp_path / "m.onnx", model.graph):
        evaluator = Evaluator(source)
        assert (evaluator.input_names, evaluator.output_names) == (["x"], ["y"])
        for n in (1, 4):
            feeds = random_inputs(model, n=n)
            assert_same(evaluator.run(None, feeds), run_onnx_runtime(model, feeds))


def test_named_intermediates():
    model = parse(LAYER, w=np.float32([[1, -1], [2, 0], [3, -2]]))
    feeds = {"x": np.ones((1, 3), np.float32)}
    assert_same(Evaluator(model).run(["r", "m"], feeds), [np.float32([[6, 0]]), np.float32([[6, -3]])])
    assert list(Evaluator(model).intermediates(feeds)) == ["x", "w", "m", "r", "y"]


def test_the_log_gives_shape_type_and_range():
    model, lines = parse("(float[3] x) => (bool y) { root = Sqrt(x) y = Less(root, x) }"), []
    Evaluator(model).run(None, {"x": [4, -1, 9]}, log=lines.append)
    assert lines == ["node 0 (Sqrt): root = f32[3] in [2, 3], 1 NaN", "node 1 (Less): y = bool[3] in [0, 1]"]


@pytest.mark.parametrize(("opset", "share"), [(11, 1 / 12), (13, 1 / 3)])
def test_a_node_follows_its_opset(opset, share):
    evaluator = Evaluator(helper.make_node("Softmax", ["x"], ["y"], axis=1), opsets={"": opset})
    assert_same(evaluator.run(None, {"x": np.zeros((2, 3, 4), np.float32)}), [np.full((2, 3, 4), share, np.float32)])


def test_a_function_with_attributes_and_an_input_left_out():
    x = np.float32([1, 2])
    assert_same(Evaluator(SCALE).run(None, {"x": x}), [2 * x])
    tripled = Evaluator(SCALE, attributes={"factor": 3.0})
    assert_same(tripled.run(["scaled", "y"], {"x": x, "top": np.float32(4)}), [3 * x, np.float32([3, 4])])
    with pytest.raises(ValueError, match="did you mean 'factor'"):
        Evaluator(SCALE, attributes={"facter": 3.0})


def test_a_shape_may_depend_on_values():
    model = parse("(int64[2] n) => (int64 y) { z = ConstantOfShape(n) y = Size(z) }")
    assert Evaluator(model).run(None, {"n": [30, 70]})[0] == 2100


@pytest.mark.parametrize("call", ["my.Above<limit = 1.5>", "my.Wrapped"])
def test_a_numpy_operator_gives_its_own_shape(call):
    model = parse(f"(float[4] x) => (float y) {{ kept, count = {call}(x) y = Neg(kept) }}", domains={"my": 1})
    wrapper = '<domain: "my", opset_import: ["": 17, "my": 1]> Wrapped (x) => (y, n) { a = Abs(x) y, n = %s(a) }'
    model.functions.append(onnx.parser.parse_function(wrapper % "my.Above<limit = 1.5>"))
    evaluator = Evaluator(model, operators={"my.Above": lambda x, limit: (x[x > limit], np.sum(x > limit))})
    assert_same(evaluator.run(["y", "count"], {"x": [1, 2, 0, 3]}), [np.float32([-2, -3]), np.array(2)])


def test_a_numpy_operator_replaces_a_formula_and_keeps_its_traceback():
    node, feeds = helper.make_node("Relu", ["x"], ["y"], "act"), {"x": np.float32([-1, 2])}
    assert_same(Evaluator(node, operators={"Relu": np.abs}).run(None, feeds), [np.float32([1, 2])])
    with pytest.raises(IndexError, match="while evaluating node 0 'act'"):
        Evaluator(node, operators={"Relu": lambda x: x[5]}).run(None, feeds)


@pytest.mark.parametrize(
    ("names", "feeds", "message"),
    [
        (["mm"], {"x": np.ones((1, 3), np.float32)}, "did you mean 'm'"),
        (None, {}, "input 'x' is missing"),
        (None, {"xx": np.ones((1, 3), np.float32)}, "did you mean 'x'"),
        (None, {"x": np.ones((1, 3))}, "must be float32, and is float64"),
        (None, {"x": np.ones((1, 4), np.float32)}, r"is f32\[n,3\] and is given \[1, 4\]"),
    ],
)
def test_wrong_arguments(names, feeds, message):
    with pytest.raises(ValueError, match=message):
        Evaluator(parse(LAYER, w=(3, 5))).run(names, feeds)


def test_errors_name_the_node():
    with pytest.raises(CompileError, match=r"node 0 \(Foo.*not supported"):
        Evaluator(helper.make_node("Foo", ["x"], ["y"], domain="my")).run(None, {"x": 1.0})
    with pytest.raises(RunError, match=r"node 0 \(Gather\)"):
        Evaluator(helper.make_node("Gather", ["x", "i"], ["y"])).run(None, {"x": [1.0, 2.0], "i": [0, 2]})
