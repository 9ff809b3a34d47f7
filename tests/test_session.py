"""Calls from Python. A session remembers the last call's shapes, and that must never show."""

import pickle

import numpy as np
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
