"""`onnx-compile`: what it accepts, what it prints, and how it refuses."""

import sys

import numpy as np
import onnx
import pytest

import onnx_strata
from commands import compile_command
from support import assert_matches, load, parse, random_inputs, run_onnx_runtime

LAYER = "(float[batch,3] x) => (float[batch,5] y) { m = MatMul(x, w) y = Relu(m) }"


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Compiles a model to net.c, over an earlier file. Gives the exit status and all that was printed."""
    monkeypatch.chdir(tmp_path)

    def run(model, *flags):
        (tmp_path / "net.c").write_text("earlier")
        if model is not None:
            (tmp_path / "m.onnx").write_bytes(model if isinstance(model, bytes) else model.SerializeToString())
        result = compile_command("m.onnx", "-o", "net.c", *flags)
        assert ((tmp_path / "net.c").read_text() == "earlier") == (result.status != 0)
        return result.status, result.out + result.err

    return run


def test_summary_note_and_verification(command):
    status, printed = command(parse(LAYER, w=(3, 5)), "--verify")
    assert status == 0
    assert "note: dimension 'batch' of input 'x', f32[batch,3], is taken as 1" in printed
    assert "15 multiply-adds, 1 kernel in 1 call" in printed
    assert "compared with ONNX Runtime" in printed and "ok  output 'y'" in printed


def test_verifies_with_the_interpreter_without_onnx_runtime(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    status, printed = command(parse(LAYER, w=(3, 5)), "--verify", "--dim", "batch=1..4")
    assert status == 0
    assert "the interpreter" in printed and "ONNX Runtime is not installed" in printed and "at batch=4" in printed


def test_verifies_with_the_interpreter_what_onnx_runtime_refuses(command):
    graph = '(float[1,2,9] x) => (float y) { y = Conv<auto_pad = "SAME_UPPER", dilations = [2]>(x, w) }'
    status, printed = command(parse(graph, w=(3, 2, 3)), "--verify")
    assert status == 0 and "the interpreter" in printed and "ONNX Runtime does not accept" in printed


@pytest.mark.parametrize(("offset", "expected"), [(0, 0), (0.01, 3)])
def test_test_data(command, tmp_path, offset, expected):
    model, folder = parse(LAYER, w=(3, 5)), tmp_path / "data/test_data_set_0"
    feeds = random_inputs(model, batch=2)
    folder.mkdir(parents=True)
    onnx.save_tensor(onnx.numpy_helper.from_array(feeds["x"]), folder / "input_0.pb")
    onnx.save_tensor(onnx.numpy_helper.from_array(run_onnx_runtime(model, feeds)[0] + offset), folder / "output_0.pb")
    status, printed = command(model, "--input-shape=x=2,3", "--test-data", "data")
    assert status == expected and ("MISMATCH" in printed) == bool(expected)


TWO_UNKNOWN = parse("(float[2] x) => (float y) { a = my.Foo(x) y = my.Bar(a) }", domains={"my": 1})


@pytest.mark.parametrize(
    ("model", "flags", "words"),
    [
        (None, [], ["m.onnx: cannot read it"]),
        (b"", [], ["m.onnx: not an ONNX model: it is empty"]),
        (b"hello, world\n", [], ["m.onnx: not an ONNX model"]),
        (parse(LAYER, w=(4, 5)), [], ["m.onnx: node 0 (MatMul, opset 17)", "f32[1,3] and f32[4,5]"]),
        (parse("(float[2,3] a, float[4] b) => (float y) { y = Add(a, b) }"), [], ["(Add", "[2,3] and [4]"]),
        (parse("(float[1,frames] x) => (float y) { y = Relu(x) }"), [], ["'frames'", "--dim frames=1..N"]),
        (parse("(float[1,?] x) => (float y) { y = Relu(x) }"), [], ["dimension 1 of input 'x'", "--input-shape=x=1,N"]),
        (TWO_UNKNOWN, [], ["unsupported operators: my.Foo (opset 1), my.Bar (opset 1)", "node 1 (Bar)"]),
        (parse("(float[2] x) => (float y) { y = Relu<gain = 2>(x) }"), [], ["no attribute 'gain'"]),
        (parse("(float[2] x) => (float y) { y = Add(x, z) }"), [], ["node 0 (Add)", "'z' is no graph input"]),
        (parse("(float[2] x) => (float y) { y = Add(x, z) z = Neg(y) }"), [], ["cycle"]),
        (parse(LAYER, w=(3, 5)), ["--dim", "bacth=2"], ["did you mean 'batch'?"]),
        (parse(LAYER, w=(3, 5)), ["--input-shape=x=1,4"], ["its dimension 1 cannot be 4"]),
        (parse(LAYER, w=(3, 5)), ["--dim", "batch=4..2"], ["no extent for 'batch'"]),
        (parse(LAYER, w=(3, 5)), ["--target=x86-64-v5"], ["unknown target"]),
        (parse(LAYER, w=(3, 5)), ["--test-data", "nowhere"], ["nowhere does not exist"]),
        (parse("(int64[1] n) => (float[?] y) { y = ConstantOfShape(n) }"), [], ["no upper bound", "--max-extent y=N"]),
    ],
)
def test_refusals(command, model, flags, words):
    status, printed = command(model, *flags)
    assert status == 1 and printed.startswith("error: ") and len(printed.splitlines()) <= 5
    for word in words:
        assert word in printed


def test_external_data_and_initializers_listed_as_inputs(tmp_path):
    model = parse("(float[2,40] x, float[40,40] w) => (float y) { y = MatMul(x, w) }", w=(40, 40))
    feeds = {"x": random_inputs(model)["x"]}
    expected = run_onnx_runtime(model, feeds)[0]
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="weights.bin")
    np.testing.assert_allclose(load(tmp_path / "m.onnx").run(["y"], feeds)[0], expected, atol=1e-5)
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(onnx_strata.CompileError, match="external data"):
        onnx_strata.compile(tmp_path / "m.onnx")


@pytest.mark.parametrize("opset", [11, 13])
def test_the_opset_chooses_the_meaning(opset):
    assert_matches(parse("(float[2,3,4] x) => (float y) { y = Softmax<axis = 1>(x) }", opset))


def test_a_shape_outside_the_bounds_names_the_dimension():
    session = load(parse(LAYER, w=(3, 5)), dims={"batch": (1, 2)})
    with pytest.raises(onnx_strata.RunError, match="'batch' must be from 1 to 2"):
        session.run(None, {"x": np.zeros((3, 3), np.float32)})


def test_an_index_out_of_range_is_an_error_code():
    session = load(parse("(int64[2] i) => (float y) { y = Gather(table, i) }", table=(4, 3)))
    with pytest.raises(onnx_strata.RunError, match="Gather") as caught:
        session.run(None, {"i": np.int64([1, 4])})
    assert caught.value.status is onnx_strata.Status.INDEX
