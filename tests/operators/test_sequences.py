"""Sequences and optionals, inside models and at their ports."""

import numpy as np
import pytest

from onnx_strata import RunError, Status
from support import assert_same, load, parse, run_onnx_runtime


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def check(graph, cases, opset=18, weights=None, **options):
    model = parse(graph, opset, **weights or {})
    for target in ("generic", "native"):
        session = load(model, target, **options)
        for feeds in cases:
            assert_same(session.run(None, feeds), run_onnx_runtime(model, feeds))
    return session


def status_of(session, feeds):
    with pytest.raises(RunError) as raised:
        session.run(None, feeds)
    return raised.value.status


def test_insert_erase_and_pick_at_positions_given_as_data():
    graph = """(seq(float[n,2]) s, float[3,2] x, int64 p) => (seq(float) more, seq(float) fewer, one, count) {
        more = SequenceInsert(s, x, p)
        fewer = SequenceErase(s, p)
        one = SequenceAt(s, p)
        count = SequenceLength(more)
    }"""
    items, x = [normal(n, 2) for n in (1, 4, 2)], normal(3, 2)
    cases = [{"s": items, "x": x, "p": np.array(p)} for p in (-3, -1, 0, 2)]
    session = check(graph, cases, dims={"n": (1, 4)}, max_sequence=4)
    assert status_of(session, {"s": items, "x": x, "p": np.array(3)}) is Status.INDEX
    assert status_of(session, {"s": [*items, x], "x": x, "p": np.array(0)}) is Status.BOUND
    assert status_of(session, {"s": items * 2, "x": x, "p": np.array(0)}) is Status.INPUT_SHAPE


def test_a_sequence_built_in_a_loop():
    graph = """(int64 trips, float[6] x) => (seq(float[k]) parts, float joined) {
        empty = SequenceEmpty()
        parts = Loop(trips, , empty) <body = b (int64 i, bool go, seq(float[k]) s) => (bool on, seq(float[k]) t) {
            on = Identity(go)
            end = Add(i, one)
            head = Slice(x, zero, end)
            t = SequenceInsert(s, head)
        }>
        joined = ConcatFromSequence<axis=0>(parts)
    }"""
    cases = [{"trips": np.array(n), "x": normal(6)} for n in (1, 3, 8)]
    session = check(graph, cases, weights={"one": np.array([1]), "zero": np.array([0])}, max_sequence=8)
    assert status_of(session, {"trips": np.array(9), "x": normal(6)}) is Status.BOUND


@pytest.mark.parametrize("axis", [0, -1])
def test_split_and_stack_a_bounded_tensor(axis):
    graph = f"""(float[n,n] x) => (seq(float) pairs, float stacked) {{
        pairs = SplitToSequence<axis={axis}>(x, two)
        single = SplitToSequence<axis={axis}, keepdims=0>(x)
        stacked = ConcatFromSequence<axis=1, new_axis=1>(single)
    }}"""
    check(graph, [{"x": normal(n, n)} for n in (1, 4, 5)], weights={"two": np.int64(2)}, dims={"n": (1, 5)})


def test_sequence_map_with_a_shared_operand():
    graph = """(seq(float[n]) s, float[1] x) => (seq(float) t) {
        t = SequenceMap<body = b (float[k] a, float[1] c) => (float[k] y) { y = Mul(a, c) }>(s, x)
    }"""
    check(graph, [{"s": [normal(n) for n in sizes], "x": normal(1)} for sizes in ([3], [1, 5, 2])], dims={"n": (1, 5)})


def test_an_optional_input_may_be_left_out():
    graph = """(optional(float[2]) o, float[2] x) => (float y) {
        given = OptionalHasElement(o)
        y = If(given) <then_branch = t () => (float[2] r) { v = OptionalGetElement(o)  r = Add(v, x) },
                       else_branch = e () => (float[2] r) { r = Neg(x) }>
    }"""
    check(graph, [{"o": normal(2) + 1, "x": normal(2)}, {"o": None, "x": normal(2)}, {"x": normal(2)}])


def test_reading_an_empty_optional_is_an_error():
    session = load(parse("(optional(float[2]) o) => (float y) { y = OptionalGetElement(o) }", 18))
    assert status_of(session, {"o": None}) is Status.VALUE
