"""The vector forms of functions, against NumPy in double precision."""

import math

import numpy as np
import pytest

from onnx_strata.plugin import Target
from support import VECTOR_TARGETS, load, parse

HEADERLESS = pytest.param(Target("headerless", vector_bits=128), id="headerless")
TARGETS = pytest.mark.parametrize("target", ["generic", *VECTOR_TARGETS, HEADERLESS])
FUNCTIONS = {"Exp": np.exp, "Erf": np.vectorize(math.erf), "Tanh": np.tanh, "Sin": np.sin, "Cos": np.cos}


def whole_range():
    """Every exponent with either sign, more closely where the functions vary, and around each change of formula."""
    rng = np.random.default_rng(0)
    spread = (np.arange(1 << 16, dtype=np.uint32) << 16) + rng.integers(0, 1 << 16, 1 << 16, np.uint32)
    close = np.float32([rng.uniform(-reach, reach, 1 << 14) for reach in (1.5, 10, 105)]).reshape(-1)
    edges = np.float32([0, 0.625, 1, 4, 9.02, 10, 87.33654, 88.72284, 89, 103.97208, 104, 524288, np.inf]).view(
        np.int32
    )
    around = np.maximum(edges[:, None] + np.arange(-8, 9, dtype=np.int32), 0).reshape(-1).view(np.float32)
    return np.concatenate([spread.view(np.float32), close, around, -around])


@TARGETS
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_functions_are_within_three_units_in_the_last_place_over_the_whole_range(target):
    def flushed(values):
        """Helium takes subnormal numbers for zero."""
        subnormal = np.abs(values) < np.finfo(np.float32).smallest_normal
        return np.where(subnormal & (target == "cortex-m55"), values * 0, values)

    x = whole_range()
    nodes, outputs = " ".join(f"y{op} = {op}(x)" for op in FUNCTIONS), ", ".join(f"float y{op}" for op in FUNCTIONS)
    results = load(parse(f"(float[{len(x)}] x) => ({outputs}) {{ {nodes} }}"), target).run(None, {"x": x})
    for ours, (name, function) in zip(results, FUNCTIONS.items(), strict=True):
        exact = function(flushed(x).astype(np.float64))
        rounded = exact.astype(np.float32)
        finite = np.isfinite(rounded)
        np.testing.assert_array_equal(ours[~finite], rounded[~finite], name)
        allowed = 3 * np.spacing(np.abs(rounded))
        near = (np.abs(ours - exact) <= allowed) | (flushed(ours) == flushed(rounded))
        wrong = finite & ~(near & (np.signbit(ours) == np.signbit(exact)))
        assert not wrong.any(), f"{name} of {x[wrong][:5]}"


@TARGETS
def test_sine_and_cosine_are_within_three_units_in_the_last_place(target):
    rng = np.random.default_rng(0)
    drawn = [rng.uniform(-reach, reach, 2048) for reach in (1e-3, 2, 50, 1e4, 524288, 2e6, 1e30)]
    roots = np.sort(rng.integers(1, 330000, 4096)) * (np.pi / 2)
    x = np.concatenate([*drawn, roots, [0.0, -0.0] * 8, [np.inf, -np.inf, np.nan]]).astype(np.float32)
    model = parse(f"(float[{len(x)}] x) => (float s, float c) {{ s = Sin(x)  c = Cos(x) }}")
    results = load(model, target).run(None, {"x": x})
    for ours, function in zip(results, (np.sin, np.cos)):
        exact = function(x[:-3].astype(np.float64))
        assert (np.abs(ours[:-3] - exact) <= 3 * np.spacing(np.abs(exact).astype(np.float32))).all()
        assert (np.signbit(ours[:-3]) == np.signbit(exact)).all()
        assert np.isnan(ours[-3:]).all()
