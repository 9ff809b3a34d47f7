"""Sequences and optionals, inside models and at their ports."""

import numpy as np
import pytest

from node_lists import assert_status, check_cases, normal
from onnx_strata import Status
from support import load, parse


def test_insert_erase_and_pick_at_positions_given_as_data():
    graph = """(seq(float[n,2]) s, float[3,2] x, int64 p) => (seq(float) more, seq(float) fewer, one, count) {
        more = SequenceInsert(s, x, p)
        fewer = SequenceErase(s, p)
        one = SequenceAt(s, p)
        count = SequenceLength(more)
    }"""
    items, x = [normal(n, 2) for n in (1, 4, 2)], normal(3, 2)
    cases = [{"s": items, "x": x, "p": np.array(p)} for p in (-3, -1, 0, 2)]
    session = check_cases(parse(graph, 18), cases, dims={"n": (1, 4)}, max_sequence=4)
    assert_status(session, {"s": items, "x": x, "p": np.array(3)}, Status.INDEX)
    assert_status(session, {"s": [*items, x], "x": x, "p": np.array(0)}, Status.BOUND)
    assert_status(session, {"s": items * 2, "x": x, "p": np.array(0)}, Status.INPUT_SHAPE)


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
    session = check_cases(parse(graph, 18, one=np.array([1]), zero=np.array([0])), cases, max_sequence=8)
    assert_status(session, {"trips": np.array(9), "x": normal(6)}, Status.BOUND)


@pytest.mark.parametrize("axis", [0, -1])
def test_split_and_stack_a_bounded_tensor(axis):
    graph = f"""(float[n,n] x) => (seq(float) pairs, float stacked) {{
        pairs = SplitToSequence<axis={axis}>(x, two)
        single = SplitToSequence<axis={axis}, keepdims=0>(x)
        stacked = ConcatFromSequence<axis=1, new_axis=1>(single)
    }}"""
    check_cases(parse(graph, 18, two=np.int64(2)), [{"x": normal(n, n)} for n in (1, 4, 5)], dims={"n": (1, 5)})


def test_sequence_map_with_a_shared_operand():
    graph = """(seq(float[n]) s, float[1] x) => (seq(float) t) {
        t = SequenceMap<body = b (float[k] a, float[1] c) => (float[k] y) { y = Mul(a, c) }>(s, x)
    }"""
    check_cases(
        parse(graph, 18),
        [{"s": [normal(n) for n in sizes], "x": normal(1)} for sizes in ([3], [1, 5, 2])],
        dims={"n": (1, 5)},
    )


def test_an_optional_input_may_be_left_out():
    graph = """(optional(float[2]) o, float[2] x) => (float y) {
        given = OptionalHasElement(o)
        y = If(given) <then_branch = t () => (float[2] r) { v = OptionalGetElement(o)  r = Add(v, x) },
                       else_branch = e () => (float[2] r) { r = Neg(x) }>
    }"""
    check_cases(parse(graph, 18), [{"o": normal(2) + 1, "x": normal(2)}, {"o": None, "x": normal(2)}, {"x": normal(2)}])


def test_reading_an_empty_optional_is_an_error():
    session = load(parse("(optional(float[2]) o) => (float y) { y = OptionalGetElement(o) }", 18))
    assert_status(session, {"o": None}, Status.VALUE)
