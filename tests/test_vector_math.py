"""The vector forms of functions, against NumPy in double precision."""

import numpy as np
import pytest

from support import BOARD_TARGETS, HOST_TARGETS, load, parse


@pytest.mark.parametrize("target", [*HOST_TARGETS, *(name for name in BOARD_TARGETS if "m55" in name)])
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
