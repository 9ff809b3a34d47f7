"""Random operators, by their distributions. Each bound is five standard errors, and the seeds are fixed."""

import math

import numpy as np
import pytest

import onnx_strata
from support import load, parse

COUNT = 40_000


def assert_mean(draws, mean, variance):
    assert abs(np.mean(draws, dtype=np.float64) - mean) < 5 * math.sqrt(variance / np.size(draws))


@pytest.mark.parametrize("target", ["generic", "native"])
@pytest.mark.parametrize("dtype", [1, 11])
def test_uniform_and_normal(target, dtype):
    model = parse(
        f"""(float[{COUNT}] x) => (u, v, n) {{
            u = RandomUniform<shape=[{COUNT}], low=2.0, high=5.0, dtype={dtype}>()
            v = RandomUniformLike<dtype={dtype}>(x)
            n = RandomNormalLike<mean=1.0, scale=3.0, dtype={dtype}>(x)
        }}"""
    )
    u, v, n = load(model, target).run(None, {"x": np.zeros(COUNT, np.float32)})
    assert u.min() >= 2 and u.max() <= 5
    for share in (0.1, 0.5, 0.9):
        assert_mean(u < 2 + 3 * share, share, share * (1 - share))
    for z in (-2, 0, 1):
        share = (1 + math.erf(z / math.sqrt(2))) / 2
        assert_mean(n < 1 + 3 * z, share, share * (1 - share))
    assert_mean((u - 3.5) / 3 * (v - 0.5), 0, 1 / 144)  # two nodes are independent
    assert_mean((v[1:] - 0.5) * (v[:-1] - 0.5), 0, 1 / 144)  # and so are neighbours


@pytest.mark.parametrize("element", ["float", "double"])
def test_bernoulli(element):
    model = parse(f"({element}[4,{COUNT}] p) => ({element} y) {{ y = Bernoulli(p) }}")
    chances = np.array([0, 0.2, 0.9, 1], np.float32 if element == "float" else np.float64)
    (y,) = load(model).run(None, {"p": np.repeat(chances[:, None], COUNT, 1)})
    assert not y[0].any() and y[3].all() and set(np.unique(y)) == {0, 1}
    assert_mean(y[1], 0.2, 0.16)
    assert_mean(y[2], 0.9, 0.09)


@pytest.mark.parametrize("ratio", [0.25, 0.75])
def test_dropout_in_training(ratio):
    model = parse(f"(float[{COUNT}] x, float r, bool t) => (float y, bool mask) {{ y, mask = Dropout(x, r, t) }}")
    session, x = load(model), np.linspace(1, 2, COUNT, dtype=np.float32)
    y, mask = session.run(None, {"x": x, "r": np.float32(ratio), "t": np.array(True)})
    assert_mean(mask, 1 - ratio, ratio * (1 - ratio))
    np.testing.assert_allclose(y, x * mask / (1 - ratio), rtol=1e-6)
    y, mask = session.run(None, {"x": x, "r": np.float32(ratio), "t": np.array(False)})
    assert mask.all() and np.array_equal(y, x)


def test_multinomial():
    model = parse(f"(float[2,3] x) => (int32 y) {{ y = Multinomial<sample_size={COUNT}>(x) }}")
    shares = np.array([[0.1, 0.6, 0.3], [0.5, 0, 0.5]], np.float32)
    with np.errstate(divide="ignore"):
        (y,) = load(model).run(None, {"x": np.log(shares) + 80})
    for (row, choice), share in np.ndenumerate(shares):
        assert_mean(y[row] == choice, share, share * (1 - share) + 1e-12)


def test_the_state_makes_calls_differ_and_a_reset_repeats_them():
    session = load(parse("() => (float y) { y = RandomNormal<shape=[8]>() }"))

    def two_calls(seed):
        session.reset(seed)
        return [session.run(None, {})[0].tolist() for _ in range(2)]

    first = two_calls(1)
    assert first[0] != first[1] and first == two_calls(1) and first[0] not in two_calls(2)


def test_each_run_of_a_loop_draws_anew():
    model = parse(
        """() => (float ys) { ys = Loop(four, "") <body = b (int64 i, bool go) => (bool on, float[1] y) {
            on = Identity(go)
            y = RandomUniform<shape=[1]>()
        }> }""",
        four=np.int64(4),
    )
    assert len(set(load(model).run(None, {})[0].ravel())) == 4


def test_the_header_declares_the_state(tmp_path):
    onnx_strata.compile(parse("() => (float y) { y = RandomNormal<shape=[8]>() }")).write(tmp_path / "net.c")
    header = (tmp_path / "net.h").read_text()
    assert "int net_run(void *arena, net_state *state, float *output_0);" in header
    assert "void net_reset(net_state *state, uint64_t seed);" in header
