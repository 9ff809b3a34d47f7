"""Recipes for sequences, optionals, subgraphs and state."""

import numpy as np
from onnx import helper

from fuzz.graphs import FEEDS, STATE, Graph, need
from fuzz.recipes import RECIPES, axis_of, is_float, partner, recipe


@recipe(1)
def listed(g, x):
    """A sequence of tensors of unequal lengths, edited and mapped."""
    need(x.rank and x.filled)
    items = g.node("SequenceConstruct", x, g.operand([g.pick(1, 3), *x.shape[1:]], x.dtype), x)
    if g.chance(0.5):
        items = g.node("SequenceErase", items, position=g.pick(None, 0, -2))
    if is_float(x) and g.chance(0.4):
        item = g.name()
        with g.subgraph() as nodes:
            y = g.node("Neg", item)
        inputs, outputs = ([helper.make_value_info(name, x.typed().type)] for name in (item, y))
        items = g.node("SequenceMap", items, body=helper.make_graph(nodes, "body", inputs, outputs))
    kind = g.pick("SequenceLength", "SequenceAt", "ConcatFromSequence", "ConcatFromSequence")
    if kind == "SequenceAt":
        return g.op(kind, items, g.operand([], "int64", lambda shape, _: g.numbers.integers(-2, 2, shape)))
    return g.op(kind, items, axis=0 if kind == "ConcatFromSequence" else None)


@recipe(1)
def optional(g, x):
    return g.op(g.pick("OptionalGetElement", "OptionalGetElement", "OptionalHasElement"), g.node("Optional", x))


@recipe(1)
def sequence(g, x):
    axis = axis_of(g, x)
    need(x.filled and x.fixed(axis) <= 8)
    items = g.node("SplitToSequence", x, axis=axis)
    if g.chance(0.5):
        items = g.node("SequenceInsert", items, g.node("SequenceAt", items, g.constant(-1)), g.constant(0))
    return g.op("ConcatFromSequence", items, axis=axis_of(g, x), new_axis=g.pick(0, 1))


@recipe(2)
def branch(g: Graph, x):
    bodies, ends = {}, []
    for key in ("then_branch", "else_branch"):
        with g.subgraph() as nodes:
            y = x
            for _ in range(3):
                found = g.attempt(g.pick(*RECIPES), y)[:1]
                y = next(
                    (z for z in found if (z.dtype, z.rank) == (x.dtype, x.rank) and (is_float(z) or not z.error)), y
                )
            ends.append(g.op("Identity", y))
        bodies[key] = helper.make_graph(nodes, key, [], [ends[-1].typed()])
    need(g.opset >= 11 or ends[0].shape == ends[1].shape)
    y = g.op("If", g.input([], bool) if g.chance(0.8) else g.constant(g.chance(0.5)), **bodies)
    y.errors = [max(y.error, *(end.error for end in ends))] * FEEDS
    return y


@recipe(2)
def repeat(g: Graph, x):
    need(x.dtype in ("float32", "int32", "int64") and x.rank and all(0 < each.size < 5000 for each in x.arrays))
    need(x.scale < 20)
    scans, other = g.chance(0.35), partner(g, x)
    start = g.op("Gather", x, g.constant(0)) if scans else x
    a, b, item, step, going = (g.name() for _ in range(5))
    like = lambda name: helper.make_value_info(name, start.typed().type)  # noqa: E731
    with g.subgraph() as nodes:
        y = g.node(g.pick("Add", "Sub", "Max"), a, item if scans else g.pick(b, other))
        if is_float(x):
            y = g.node("Softmax", y, axis=start.rank - 1) if start.rank and g.chance(0.3) else g.node("Tanh", y)
        ends = [*g.random.sample([y, g.node("Identity", g.pick(a, b))], 2), g.node("Neg", g.pick(y, b))]
        goes_on = [] if scans else [g.node("Less", step, g.constant(g.pick(1, 9)))]
    named = {"results": 3, "rounding": 32, "floor": max(1, x.scale, other.scale)}
    if scans:
        need(x.fixed(0) < 9)
        body = helper.make_graph(nodes, "body", [*map(like, (a, b, item))], [*map(like, ends)])
        named |= {"num_scan_inputs": 1, "scan_input_directions": [g.pick(0, 1)]}
        return g.op("Scan", start, start, x, body=body, **named)
    scalar = helper.make_tensor_value_info
    inputs = [scalar(step, 7, []), scalar(going, 9, []), like(a), like(b)]
    body = helper.make_graph(nodes, "body", inputs, [scalar(goes_on[0], 9, []), *map(like, ends)])
    return g.op("Loop", g.constant(g.pick(1, 2, 4)), g.constant(True), x, x, body=body, **named)


@recipe(2)
def remember(g: Graph, x):
    """A state that holds x of the last call, or of all calls. ONNX Runtime is given what it should hold."""
    need(not g.nesting and x.rank and x.filled and x not in g.constants)
    axis, grows = axis_of(g, x) % x.rank, g.chance(0.5)
    need(all(isinstance(n, int) or (grows and a == axis) for a, n in enumerate(x.shape)))
    if grows:
        held = [np.concatenate([x.arrays[0].take([], axis), *x.arrays[:feed]], axis) for feed in range(FEEDS)]
    else:
        held = [np.zeros_like(x.arrays[0]), *x.arrays[:-1]]
    name = g.name()
    g.inputs.append(old := g.add(held, x.error, STATE + name))
    update = helper.make_node("Concat", [old.name, x.name], [name], axis=axis)
    (new,) = g.run([name], 0, nodes=[update if grows else helper.make_node("Identity", [x.name], [name])])
    if grows:
        return g.op("Identity", new)
    g.pool.append(old)
    return g.op(g.pick("Max", "Sub"), x, old, rounding=1, floor=x.scale)
