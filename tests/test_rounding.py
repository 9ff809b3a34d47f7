"""What --verify allows a quantised model, and what it still catches."""

from functools import partial

import numpy as np

from onnx_strata.reading.model_file import read_model
from onnx_strata.verifying.differences import compare
from onnx_strata.verifying.ort_process import OrtProcess
from onnx_strata.verifying.references import onnx_runtime_values
from onnx_strata.verifying.rounding import measure_drift
from support import load, parse, random_inputs, run_onnx_runtime

STEP = np.float32(0.02)


def drifts_of(model, feeds):
    return measure_drift(read_model(model), partial(onnx_runtime_values, feeds=feeds, process=OrtProcess()))


def test_a_tipped_tie_passes_and_a_bias_of_one_step_does_not():
    model = parse(
        "(float[4096] x) => (float y) { r = Relu(x) q = QuantizeLinear(r, s) y = DequantizeLinear(q, s) }", s=STEP
    )
    feeds = random_inputs(model)
    drifts, (expected,) = drifts_of(model, feeds), run_onnx_runtime(model, feeds)
    assert set(drifts) == {"q", "y"}
    tipped = expected + STEP * (np.arange(4096) == 7)
    assert not compare(tipped, expected).agrees
    assert compare(tipped, expected, drifts["y"]).agrees
    assert not compare(expected + STEP, expected, drifts["y"]).agrees
    assert not compare(expected + 9 * (tipped - expected), expected, drifts["y"]).agrees


def test_dynamic_quantization_has_ties_too():
    model = parse("(float[4096] x) => (float y) { q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z) }")
    assert drifts_of(model, random_inputs(model))["q"].largest == 1


def test_quantized_weights_alone_allow_nothing():
    body = "q = QuantizeLinear(w, s) v = DequantizeLinear(q, s) y = Mul(x, v)"
    model = parse(f"(float[4096] x) => (float y) {{ {body} }}", w=(4096,), s=STEP)
    assert drifts_of(model, random_inputs(model)) == {}


def test_a_reference_may_use_the_accuracy_level_that_the_model_grants():
    def product(level):
        node = f"com.microsoft.MatMulNBits<K=64, N=4, block_size=32, accuracy_level={level}>(x, b, s)"
        packed = np.arange(128, dtype=np.uint8).reshape(4, 2, 16)
        return parse(f"(float[3,64] x) => (float y) {{ y = {node} }}", 17, {"com.microsoft": 1}, b=packed, s=(4, 2))

    exact, coarse = product(1), product(4)
    feeds = random_inputs(exact)
    (ours,), (theirs,) = load(coarse).run(None, feeds), run_onnx_runtime(coarse, feeds)
    assert compare(ours, theirs, drifts_of(coarse, feeds).get("y")).agrees
    assert drifts_of(exact, feeds) == {}
