"""ONNX Runtime's linear attention, its gates, and the rotary embedding of the models that use them."""

import numpy as np
import pytest

from node_lists import BOTH, MS, assert_refused, check, check_each, integers, normal, spelt

DEPTH, WIDTH = 8, 5


def step(length, q_heads=2, k_heads=2, v_heads=2):
    return {
        "q": normal(2, length, q_heads * DEPTH),
        "k": normal(3, length, k_heads * DEPTH)[1:] / 3,
        "v": normal(2, length, v_heads * WIDTH),
        "past": normal(2, v_heads, DEPTH, WIDTH),
        "decay": -abs(normal(2, length, v_heads)),
        "beta": abs(normal(3, length, v_heads)[1:]) / 3,
    }


def attention(rest, q_heads=2, v_heads=2, name="y", **attributes):
    node = spelt(f"{MS}.LinearAttention", f"q, k, v, {rest}", q_num_heads=q_heads, kv_num_heads=v_heads, **attributes)
    return f"{name}, {name}_state = {node}"


def test_each_update_rule():
    rules = {"linear": '""', "gated": "past, wide", "delta": 'past, "", shared', "gated_delta": '"", wide, beta'}
    nodes = [attention(rest, name=rule, update_rule=rule, scale=0.7) for rule, rest in rules.items()]
    check(nodes, step(4) | {"wide": -abs(normal(2, 4, 2 * DEPTH)), "shared": abs(normal(2, 4, 1))}, 21, BOTH)


@pytest.mark.parametrize("heads", [(6, 2, 2), (2, 2, 6), (4, 2, 4)])
def test_shared_heads_and_a_bounded_length(heads):
    cases = [step(length, *heads) for length in (1, 5)]
    shapes = {name: (2, "s", x.shape[2]) for name, x in cases[0].items() if name != "past"}
    node = attention("past, decay, beta", heads[0], heads[2])
    check_each([node], cases, 21, shapes, target="native", dims={"s": (1, 5)})


def test_gates():
    x, y = normal(2, 2, 3, 12)
    bias, scale = normal(2, 12)
    nodes = [f"decay, beta = {MS}.LinearAttentionGate(x, bias, scale, y)", f"{MS}.LinearAttentionGate(x, bias, scale)"]
    nodes += [f"{MS}.GatedRMSNorm(x, scale, y)", f"{MS}.GatedAdd(x, y, gate)"]
    nodes += [spelt(f"{MS}.GatedRMSNorm", "x, short, y", activation="sigmoid", epsilon=0.5)]
    check(nodes, {"x": x, "y": y, "gate": normal(2, 3, 1)}, 21, BOTH, bias=bias, scale=scale, short=normal(4))


def test_a_projected_gate():
    """ONNX Runtime has it only on a GPU."""
    (x, y, gate), w = normal(3, 2, 6), normal(6, 1)
    check({f"{MS}.GatedAdd(x, y, gate, w)": x + y / (1 + np.exp(-gate @ w))}, {"x": x, "y": y, "gate": gate}, 21, w=w)


@pytest.mark.parametrize("layout", [0, 1])
def test_rotation_by_three_positions(layout):
    def node(x, caches, sections, **attributes):
        operands = f"{x}, ids, {caches}"
        return spelt(f"{MS}.MRotaryEmbedding", operands, mrope_section=sections, mrope_layout=layout, **attributes)

    nodes = [node("x", "cos, sin", [2, 3, 3], num_heads=2), node("h", "cos, sin", [5, 1, 2], interleaved=1, scale=0.5)]
    nodes += [node("x", "cos4, sin4", [2, 1, 1], num_heads=2, rotary_embedding_dim=8)]
    feeds = {"x": normal(2, 3, 32), "h": normal(2, 2, 3, 16), "ids": integers(0, 9, 3, 2, 3)}
    caches = dict(zip(("cos", "sin", "cos4", "sin4"), (*normal(2, 9, 8), *normal(2, 9, 4))))
    check(nodes, feeds, 21, BOTH, **caches)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (attention("past, decay, beta", state_window=2), "state_window is not supported"),
        (attention("past, decay"), "'gated_delta' needs a beta"),
        (attention("past", update_rule="gated"), "'gated' needs a decay"),
        (attention("past", update_rule="hebb"), "update_rule is 'hebb'"),
        (f"{MS}.GatedRMSNorm(q, k, q)", "must be a vector"),
        (spelt(f"{MS}.MRotaryEmbedding", "q, k, k, k", mrope_section=[4, 4]), "must be three counts"),
    ],
)
def test_refusals(node, message):
    assert_refused(node, step(3), 21, message)
