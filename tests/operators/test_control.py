"""If, Loop, Scan, and shapes that depend on data."""

import numpy as np
import pytest

import onnx_strata
from commands import opt
from node_lists import assert_status, check_cases, normal
from onnx_strata import CompileError, Status
from support import assert_same, load, parse

NESTED_IF = """(float[n,3] x, bool a, bool b) => (float y) {
    outer = Exp(x)
    y = If(a) <then_branch = t () => (r) {
        r = If(b) <then_branch = tt () => (s) { s = Concat<axis=0>(outer, x) },
                   else_branch = te () => (s) { s = Neg(outer) }>
    }, else_branch = e () => (r) { r = ReduceSum(outer, zero) }>
}"""

GROWING_LOOP = """(int64 trips, float[2] x) => (float all, float sums) {
    all, sums = Loop(trips, , x) <body = b (int64 i, bool go, float[k] seen) => (bool on, float more, float total) {
        on = Identity(go)
        step = Cast<to=1>(i)
        scaled = Mul(x, step)
        more = Concat<axis=0>(seen, scaled)
        total = ReduceSum<keepdims=0>(more)
    }>
}"""


def test_branches_of_different_extents():
    model = parse(NESTED_IF, zero=np.array([0]))
    flags = [(a, b) for a in (True, False) for b in (True, False)]
    cases = [{"x": normal(n, 3), "a": np.array(a), "b": np.array(b)} for n in (1, 4) for a, b in flags]
    check_cases(model, cases, dims={"n": (1, 4)})


def test_a_branch_that_is_invalid_fails_only_when_taken():
    model = parse(
        """(float[2,3] x, bool c) => (float y) {
            y = If(c) <then_branch = t () => (float r) { r = Relu(x) },
                       else_branch = e () => (float r) { r = MatMul(x, x) }>
        }"""
    )
    session, x = load(model), normal(2, 3)
    assert_same(session.run(None, {"x": x, "c": np.array(True)}), [np.maximum(x, 0)])
    assert_status(session, {"x": x, "c": np.array(False)}, Status.SHAPE)


def test_branches_of_different_ranks_are_refused():
    model = parse(
        """(float[2,3] x, bool c) => (float y) {
            y = If(c) <then_branch = t () => (float r) { r = Relu(x) },
                       else_branch = e () => (float r) { r = ReduceSum<keepdims=0>(x) }>
        }"""
    )
    with pytest.raises(CompileError, match=r"(?s)\(If.*f32\[2,3\] on one path and f32\[\] on another.*input 'c'"):
        onnx_strata.compile(model)


def test_a_value_that_grows_in_a_loop():
    model = parse(GROWING_LOOP)
    session = check_cases(model, [{"trips": np.array(n), "x": normal(2)} for n in (1, 2, 7)], max_extent=16)
    assert_status(session, {"trips": np.array(8), "x": normal(2)}, Status.BOUND)


def test_a_loop_without_a_bound_names_the_flag():
    with pytest.raises(CompileError, match=r"(?s)\(Loop.*no upper bound.*--max-extent all=N"):
        onnx_strata.compile(parse(GROWING_LOOP))


def test_a_while_loop_needs_no_bound_when_nothing_grows():
    model = parse(
        """(float[3] x, bool start) => (float y, int64 runs) {
            y, runs = Loop(, start, x, none) <body = b (int64 i, bool go, float[3] v, int64 n)
                    => (bool on, float half, int64 next) {
                half = Mul(v, factor)
                top = ReduceMax<keepdims=0>(half)
                on = Greater(top, factor)
                next = Add(n, one)
            }>
        }""",
        factor=np.float32(0.5),
        none=np.int64(0),
        one=np.int64(1),
    )
    x = np.array([1e6, 3, -1], np.float32)
    check_cases(model, [{"x": x, "start": np.array(True)}, {"x": x, "start": np.array(False)}])


def test_nested_loops_keep_outer_values_alive():
    model = parse(
        """(float[4,4] x) => (float y, float rows) {
            kept = Tanh(x)
            y, rows = Loop(three, , x) <body = b (int64 i, bool go, float[4,4] v) => (on, w, row) {
                on = Identity(go)
                w = Loop(i, , v) <body = c (int64 j, bool g, float[4,4] u) => (o, z) {
                    o = Identity(g)
                    p = MatMul(u, kept)
                    z = MatMul(p, v)
                }>
                row = Gather(w, i)
            }>
        }""",
        three=np.int64(3),
    )
    check_cases(model, [{"x": normal(4, 4)}])


@pytest.mark.parametrize("opset", [9, 11, 16, 21])
def test_scan_with_axes_and_directions(opset):
    model = parse(
        """(float[2] s, float[2,n] a, float[n,2] b) => (float last, float ys, float zs) {
            last, ys, zs = Scan<num_scan_inputs=2, scan_input_axes=[1, 0], scan_input_directions=[0, 1],
                                scan_output_axes=[1, 0], scan_output_directions=[1, 0],
                body = g (float[2] h, float[2] p, float[2] q) => (float[2] next, float[2] y, float[2] z) {
                    m = Mul(h, p)
                    next = Add(m, q)
                    y = Tanh(next)
                    z = Sub(p, h)
                }>(s, a, b)
        }""",
        opset,
    )
    check_cases(model, [{"s": normal(2), "a": normal(2, n), "b": normal(n, 2)} for n in (1, 5)], dims={"n": (1, 6)})


def test_a_reshape_driven_by_data_takes_no_more_room_than_its_input():
    model = parse(
        """(float[24,10] x, int64[4] shape) => (float y, float z) {
            r = Reshape(x, shape)
            y = Softmax(r)
            z = ReduceMax<axes=[1]>(r)
        }"""
    )
    shapes = [(2, 3, 4, 10), (240, 1, 1, 1), (1, 1, 1, 240), (0, -1, 2, 1), (1, 120, -1, 1)]
    session = check_cases(model, [{"x": normal(24, 10), "shape": np.array(shape)} for shape in shapes])
    assert onnx_strata.compile(model).summary.arena_bytes <= 3 * 240 * 4
    for shape in [(2, 3, 4, 11), (240, 240, 1, 1), (-1, -1, 1, 1), (7, -1, 1, 1), (1 << 40, 1, 1, 1), (1, 1, 0, 0)]:
        assert_status(session, {"x": normal(24, 10), "shape": np.array(shape)}, Status.SHAPE)


@pytest.mark.parametrize("graph", [NESTED_IF, GROWING_LOOP], ids=["if", "loop"])
def test_printed_control_flow_gives_the_same_c(graph, tmp_path):
    (tmp_path / "m.onnx").write_bytes(parse(graph, zero=np.array([0])).SerializeToString())
    flags = ["--max-extent=16", *["--dim=n=1..4"] * (graph is NESTED_IF)]
    rest = "lower-to-loops,plan-buffers"
    opt(tmp_path / "m.onnx", *flags, "-p", "lower-to-tensor", "-o", tmp_path / "t.mlir").ok()
    opt(tmp_path / "t.mlir", "-p", rest, "-o", tmp_path / "l.mlir").ok()
    direct = opt(tmp_path / "m.onnx", *flags, "-p", f"lower-to-tensor,{rest}", "--emit=c")
    assert opt(tmp_path / "l.mlir", "--emit=c").ok().out == direct.out
