"""Models that look like what a pass rewrites, and that it must treat with care. All are compared with ONNX Runtime."""

import re

import numpy as np
import pytest

import onnx_strata
from support import assert_matches, parse

RANGE = "s = Shape(x) n = Squeeze(s) r = Range(zero, n, one)"
COUNTING = {"zero": np.int64(0), "one": np.int64(1)}


def assert_matches_at_length_40(model, **options):
    assert_matches(model, {"x": np.ones(40, np.float32)}, dims={"n": (1, 64)}, **options)


def test_integers_made_from_positions_wrap_at_64_bits():
    body = f"{RANGE} a = Mul(r, k) b = Mul(a, k) y = Mul(b, k) z = Less(y, zero)"
    model = parse(f"(float[n] x) => (int64 y, bool z) {{ {body} }}", k=np.int64(1_000_000_007), **COUNTING)
    assert_matches_at_length_40(model)


@pytest.mark.parametrize("source", ["r", "n"])
def test_a_product_past_32_bits_is_not_taken_in_a_32_bit_index(source, tmp_path):
    model = parse(
        f"(float[n] x) => (int64 y) {{ {RANGE} y = Mul({source}, k) }}", k=np.int64(1_000_000_007), **COUNTING
    )
    onnx_strata.compile(model, target="cortex-m4", dims={"n": (1, 64)}).write(tmp_path / "net.c")
    assert re.search(r"\(int64_t\)\w+ \* \S*1000000007", (tmp_path / "net.c").read_text("utf-8"))


def test_an_extent_may_pass_32_bits_on_its_way():
    body = "s = Shape(x) a = Mul(s, k) m = Div(a, d) y = ConstantOfShape(m)"
    model = parse(f"(float[n] x) => (float y) {{ {body} }}", k=np.int64(900_000_000), d=np.int64(700_000_000))
    assert_matches_at_length_40(model)


@pytest.mark.parametrize(("reduction", "dtype", "value"), [("ReduceProd", "float", 1), ("ReduceSum", "int32", 0)])
def test_a_reduction_of_terms_that_change_nothing(reduction, dtype, value):
    body = f"s = Shape(x) c = ConstantOfShape<value={dtype}[1] {{{value}}}>(s) y = {reduction}(c)"
    assert_matches_at_length_40(parse(f"(float[n] x) => ({dtype} y) {{ {body} }}"))


def test_bytes_that_are_stored_unsigned_and_also_converted_to_unsigned():
    graph = """(float[4,32] x) => (int32 y, uint8 u) {
        q = QuantizeLinear(x, scale, signed) y = MatMulInteger(q, w)
        t = Transpose(q) a = DequantizeLinear(t, scale, signed) u = QuantizeLinear(a, scale, unsigned) }"""
    w = np.random.default_rng(0).integers(-50, 50, (32, 32), np.int8)
    assert_matches(parse(graph, scale=np.float32(0.05), signed=np.int8(0), unsigned=np.uint8(128), w=w))


def test_a_long_table_of_strings_beside_weights_that_are_prefetched():
    graph = "(int64[2] i, float[2,1024] x) => (string s, float y) { s = Gather(names, i) y = MatMul(x, w) }"
    model = parse(graph, names=np.array([f"name {n}" for n in range(3000)], object), w=(1024, 640))
    assert_matches(model, targets=["native"], weights="incbin")


@pytest.mark.parametrize("body", ["b = Div(a, k)", "m = Mul(a, k) b = Round(m)", "m = Abs(a) r = Sqrt(m) b = Round(r)"])
def test_a_cast_that_is_no_quantisation_is_exact(body):
    model = parse(f"(int16[4000] x) => (int16 y) {{ a = Cast<to=1>(x) {body} y = Cast<to=5>(b) }}", k=np.float32(1.3))
    assert_matches(model, {"x": np.random.default_rng(0).integers(-20000, 20000, 4000, np.int16)})


def test_a_scale_after_a_gemm_that_ignores_its_bias():
    graph = "(float[2,4] x) => (float y) { a = Gemm<beta=0.0>(x, w, c) y = Mul(a, k) }"
    assert_matches(parse(graph, w=(4, 3), c=np.float32([np.inf, 1, 2]), k=np.float32(2)))


@pytest.mark.parametrize("step", ["b@ = Neg(a@) c@ = Mul(a@, k) # = Add", "b@ = Min(a@, k) c@ = Max(a@, s) # = Max"])
def test_a_quantised_formula_that_uses_each_step_twice(step):
    """There are 2**40 paths through it."""
    steps = " ".join(f"{step}(b@, c@)".replace("@", str(n)).replace("#", f"a{n + 1}") for n in range(40))
    body = f"a0 = DequantizeLinear(x, s, z) {steps} y = QuantizeLinear(a40, s, z)"
    model = parse(f"(int8[256] x) => (int8 y) {{ {body} }}", s=np.float32(0.25), k=np.float32(2), z=np.int8(0))
    assert_matches(model, {"x": np.arange(-128, 128, dtype=np.int8)})
