"""Calls from Python. A session remembers the last call's shapes, and that must never show."""

import pickle

import numpy as np
import onnx
import onnxruntime
import pytest

import onnx_strata
from onnx_strata import MismatchError, RunError, Status
from onnx_strata.dialects.limits import LimitError
from support import assert_same, load, parse

X = np.arange(12, dtype=np.float32).reshape(4, 3)


@pytest.fixture(scope="module", params=[False, True], ids=["pointers", "io_in_arena"])
def session(request):
    model = parse("(float[n,3] x) => (float[n,3] y) { y = Neg(x) }")
    return load(model, dims={"n": (0, 4)}, io_in_arena=request.param)


def test_shapes_and_layouts_may_change_and_results_stay(session):
    unaligned = np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(4, 3)
    inputs = [X, X + 1, np.asfortranarray(X), X[::-1], unaligned, X[:2], X[::2], X[:0], X[:0], X.tolist(), X]
    for x, (y,) in zip(inputs, [session.run(None, {"x": x}) for x in inputs]):
        np.testing.assert_array_equal(y, -np.float32(x), strict=True)


@pytest.mark.parametrize(
    ("feed", "error", "message"),
    [
        ({"x": X.astype(np.int32)}, ValueError, "must be float32"),
        ({"x": X.reshape(3, 4)}, RunError, "dimension 1 must be 3"),
        ({"x": X, "z": X}, ValueError, "no input named 'z'"),
        ({"z": X}, ValueError, "no input named 'z'"),
    ],
)
def test_a_bad_call_between_good_ones(session, feed, error, message):
    session.run(None, {"x": X})
    with pytest.raises(error, match=message):
        session.run(None, feed)
    np.testing.assert_array_equal(session.run(None, {"x": X})[0], -X)


@pytest.mark.parametrize(
    "error", [RunError(Status.INDEX, "row 7"), MismatchError(["a", "b"]), LimitError("nodes", "it")], ids=repr
)
def test_errors_cross_between_processes(error):
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))


def test_the_backend_takes_the_keywords_of_compile():
    model = parse("(float[n] x) => (float[n] y) { a = Neg(x) y = Abs(a) }")
    prepared = onnx_strata.backend.prepare(model, input_shapes={"x": [(1, 4)]}, outputs=["a", "y"])
    for x in (np.float32([1]), np.float32([2, -3])):
        assert_same([prepared.run([x])["a"]], [-x])


def reference_session(model):
    return onnxruntime.InferenceSession(model.SerializeToString())


@pytest.mark.parametrize(
    "graph",
    [
        "(float[2] x, uint8[2] q, string[1] s) => (double[2] y, bool[2] z, string[1] t) "
        "{ y = Cast<to = 11>(x) z = Cast<to = 9>(q) t = Identity(s) }",
        "(seq(int64[2]) x) => (optional(seq(int64[2])) y) { y = Optional(x) }",
        "(optional(float16[2]) x) => (float16[2] y) { y = OptionalGetElement(x) }",
        "(map(int64, float[]) x) => (seq(map(string, float[])) y) "
        "{ a = ai.onnx.ml.DictVectorizer<int64_vocabulary = [3, 5]>(x) "
        'y = ai.onnx.ml.ZipMap<classlabels_strings = ["a", "b"]>(a) }',
    ],
    ids=["tensors", "sequences", "optional", "maps"],
)
def test_types_are_spelt_as_by_onnx_runtime(graph):
    model = parse(graph, domains={"ai.onnx.ml": 3})
    ours, theirs = (
        [(port.name, port.type) for port in each.get_inputs() + each.get_outputs()]
        for each in (load(model), reference_session(model))
    )
    assert ours == theirs


def test_the_metadata_is_that_of_onnx_runtime():
    model = parse("(float[2] x) => (float[2] y) { y = Neg(x) }")
    model.producer_name, model.domain, model.doc_string, model.model_version = "maker", "org.example", "Négation", 7
    model.graph.doc_string = "One node"
    onnx.helper.set_model_props(model, {"labels": "cat,dog", "blank": ""})
    ours, theirs = load(model).get_modelmeta(), reference_session(model).get_modelmeta()
    assert vars(ours) == {name: getattr(theirs, name) for name in vars(ours)}


def test_run_takes_options(session):
    np.testing.assert_array_equal(session.run(None, {"x": X}, onnxruntime.RunOptions())[0], -X)
    np.testing.assert_array_equal(session.run(["y"], {"x": X}, run_options=None)[0], -X)


def test_run_node_takes_inputs_in_order_or_by_name():
    node, top = onnx.helper.make_node("Clip", ["x", "", "top"], ["y"]), np.float32(5)
    for inputs in ([X, top], {"top": top, "x": X}):
        np.testing.assert_array_equal(onnx_strata.backend.run_node(node, inputs)[0], np.minimum(X, top))
    with pytest.raises(ValueError, match="input 'top' is missing"):
        onnx_strata.backend.run_node(node, {"x": X})
    with pytest.raises(ValueError, match="no input named 'z'"):
        onnx_strata.backend.run_node(node, {"x": X, "top": top, "z": X})
