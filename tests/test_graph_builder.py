"""The graph builder's models, run in ONNX Runtime."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from onnx_strata import CompileError, GraphBuilder
from support import assert_same, run_onnx_runtime


def test_arrays_become_constants_and_outputs_get_their_types():
    g = GraphBuilder()
    x = g.input("x", np.float32, ["n", 3])
    g.output(g.op.Relu(g.op.Add(x, np.float32([1, 2, 3])), outputs=["y"]))
    assert list(g.model().graph.output) == [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["n", 3])]
    assert_same(run_onnx_runtime(g.model(), {"x": np.float32([[-2, 0, 2]])}), [np.float32([[0, 2, 5]])])


def test_several_outputs_omitted_inputs_and_attributes():
    g = GraphBuilder()
    low, high = g.op.Split(g.input("x", np.float32, [4]), num_outputs=2, outputs=2)
    g.output(g.op.LeakyRelu(low, alpha=2), g.op.Cast(g.op.Clip(high, None, np.float32(3)), to=np.int8))
    assert_same(run_onnx_runtime(g.model(), {"x": np.float32([-1, 1, 2, 9])}), [np.float32([-2, 1]), np.int8([2, 3])])


def test_an_input_or_a_constant_may_be_an_output():
    g = GraphBuilder()
    g.output(g.input("x", np.int64, []), g.constant(["a", "é"]))
    assert_same(run_onnx_runtime(g.model(), {"x": np.array(3)}), [np.array(3), np.array(["a", "é"], object)])


def test_subgraphs_use_outer_values():
    g = GraphBuilder()
    x, then, otherwise = g.input("x", np.float32, [2]), g.subgraph(), g.subgraph()
    then.output(then.op.Neg(x))
    otherwise.output(otherwise.op.Mul(x, x))
    g.output(g.op.If(g.input("flag", bool, []), then_branch=then, else_branch=otherwise))
    for flag, expected in ((True, [-2, -3]), (False, [4, 9])):
        feeds = {"x": np.float32([2, 3]), "flag": np.array(flag)}
        assert_same(run_onnx_runtime(g.model(), feeds), [np.float32(expected)])


def test_a_loop_carries_values():
    g = GraphBuilder()
    body = g.subgraph()
    body.input("step", np.int64, [])
    go, total = body.input("go", bool, []), body.input("total", np.float32, [1])
    body.output(body.op.Identity(go), body.op.Add(total, total))
    g.output(g.declare(g.op.Loop(3, None, g.input("x", np.float32, [1]), body=body), np.float32, [1]))
    assert_same(run_onnx_runtime(g.model(), {"x": np.float32([1])}), [np.float32([8])])


def test_each_domain_in_use_is_imported():
    g = GraphBuilder(opset=13)
    scaled = g.domain("ai.onnx.ml").Scaler(g.input("x", np.float32, [1, 2]), offset=[1], scale=[2])
    g.output(g.declare(g.domain("com.microsoft").Gelu(scaled), np.float32, [1, 2]))
    assert [entry.domain for entry in g.model().opset_import] == ["", "ai.onnx.ml", "com.microsoft"]
    assert_same(run_onnx_runtime(g.model(), {"x": np.float32([[1, 11]])}), [np.float32([[0, 20]])])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda g, x: g.op.Rleu(x), "did you mean 'Relu'"),
        (lambda g, x: g.op.Add(x, np.float32([1, 2, 3])), "not valid.*Incompatible dimensions"),
        (lambda g, x: g.op.Add(x, np.int32([1, 2])), "not valid.*inconsistent type"),
        (lambda g, x: g.op.Relu(x, slope=1), "not valid.*slope"),
        (lambda g, x: g.op.Softmax(x, axis="last"), "attribute 'axis' cannot be 'last'"),
        (lambda g, x: g.op.Relu(x, outputs=["x"]), "the name 'x' is empty or in use"),
        (lambda g, x: g.domain("my").Op(x), "cannot infer the type and rank of output 'op_1'"),
        (lambda g, x: g.domain("", 11), "is in use at version 22"),
    ],
)
def test_mistakes_are_named(mistake, message):
    g = GraphBuilder()
    with pytest.raises(CompileError, match=message):
        g.output(mistake(g, g.input("x", np.float32, [2])))
        g.model()
