"""RNN, LSTM, GRU and DynamicQuantizeLSTM."""

import numpy as np
import pytest

from node_lists import BOTH, assert_refused, assert_status, check, check_each, compare, integers, model_of, normal
from onnx_strata.dialects.diagnostics import Status
from support import load, run_onnx_runtime

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
FEATURES, HIDDEN = 3, 5


def weights_for(hidden=HIDDEN):
    """Those of each operator, with one direction and with two."""
    shapes = {f"p{d}": (d, 3 * hidden) for d in (1, 2)}
    for op, gates in GATES.items():
        for d in (1, 2):
            rows = gates * hidden
            shapes |= {f"w{op}{d}": (d, rows, FEATURES), f"r{op}{d}": (d, rows, hidden), f"b{op}{d}": (d, 2 * rows)}
    return {name: normal(*shape) / 2 for name, shape in shapes.items()}


def layers(*cases, hidden=HIDDEN):
    """A node for each (operator, direction, further attributes, optional operands); # is the number of directions."""
    nodes = []
    for n, (op, direction, attributes, operands) in enumerate(cases):
        results = f"y{n}, h_{n}" + f", c_{n}" * (op == "LSTM")
        attributes = ", ".join(filter(None, [f'hidden_size={hidden}, direction="{direction}"', attributes]))
        operands = ", ".join(filter(None, [f"x, w{op}#, r{op}#", operands.replace("B", f"b{op}#")]))
        nodes.append(f"{results} = {op}<{attributes}>({operands})".replace("#", str(1 + (direction[0] == "b"))))
    return nodes


def feeds_for(steps, lengths, hidden=HIDDEN):
    states = {f"h{d}": normal(d, len(lengths), hidden) for d in (1, 2)}
    cells = {f"c{d}": normal(len(lengths), hidden, d).transpose(2, 0, 1).copy() for d in (1, 2)}
    return {"x": normal(steps, len(lengths), FEATURES), "lens": np.int32(lengths), **states, **cells}


ALL_OPERANDS = [
    ("RNN", "bidirectional", "clip=0.8", "B, lens, h#"),
    ("GRU", "bidirectional", "clip=0.8", "B, lens, h#"),
    ("GRU", "reverse", "linear_before_reset=1", 'B, "", h#'),
    ("LSTM", "bidirectional", "clip=0.8", "B, lens, h#, c#, p#"),
    ("LSTM", "forward", "input_forget=1", 'B, "", "", c#, p#'),
]


@pytest.mark.parametrize(("opset", "target"), [(7, "generic"), (22, "native")])
def test_bounded_steps_and_batch(opset, target):
    hidden = 19 if target == "native" else HIDDEN
    shapes = {"x": ["t", "n", FEATURES], "lens": ["n"]} | {f"{s}{d}": [d, "n", hidden] for s in "hc" for d in (1, 2)}
    cases = [feeds_for(*each, hidden) for each in [(6, [6, 1, 4]), (1, [1]), (4, [2, 0, 3]), (3, [0, 0])]]
    nodes, dims = layers(*ALL_OPERANDS, hidden=hidden), {"t": (0, 6), "n": (1, 3)}
    session = check_each(nodes, cases, opset, shapes, weights_for(hidden), target=target, dims=dims)
    for lengths in ([4, 1], [2, -1]):
        assert_status(session, feeds_for(3, lengths, hidden), Status.INDEX)
    assert not any(result.any() for result in session.run(None, feeds_for(0, [0], hidden)))


def test_activations():
    cases = [
        ("RNN", "reverse", 'activations=["Relu"]', ""),
        ("RNN", "forward", 'activations=["Affine"], activation_alpha=[0.5], activation_beta=[0.1]', "B"),
        ("RNN", "bidirectional", 'activations=["Tanh", "LeakyRelu"], activation_alpha=[0.1, 0.3]', "B"),
        ("GRU", "forward", 'activations=["hardsigmoid", "LeakyRelu"]', "B"),
        ("GRU", "bidirectional", 'activations=["Sigmoid", "Elu", "Softsign", "Softplus"], activation_alpha=[0.4]', ""),
        (
            "LSTM",
            "bidirectional",
            'activations=["HardSigmoid", "Tanh", "ScaledTanh", "Sigmoid", "ThresholdedRelu", "Elu"], '
            "activation_alpha=[0.3, 1.5, 0.1], activation_beta=[0.4, 0.7]",
            "B",
        ),
    ]
    check(layers(*cases), feeds_for(4, [4, 4]), 14, **weights_for())


@pytest.mark.parametrize(("steps", "lengths"), [(1, [1]), (3, [3, 2])])
def test_batch_first_in_double_with_weights_as_inputs(steps, lengths):
    """ONNX Runtime has neither layout 1 nor double, so it runs the same nodes on transposed floats."""
    cases, feeds = [ALL_OPERANDS[n] for n in (0, 2, 3)], feeds_for(steps, lengths)
    expected = run_onnx_runtime(model_of(layers(*cases), feeds, 14, **weights_for()), feeds)
    feeds = {name: x.swapaxes(0, 1) if x.ndim == 3 else x for name, x in feeds.items()} | weights_for()
    feeds = {name: x if name == "lens" else np.float64(x) for name, x in feeds.items()}
    nodes = [node.replace("<", "<layout=1, ") for node in layers(*cases)]
    compare(load(model_of(nodes, feeds, 14)), feeds, [np.float64(np.moveaxis(y, -2, 0)) for y in expected])


def test_the_first_opset_in_float16():
    """ONNX Runtime starts at opset 7, which has the same meaning."""
    nodes = layers(*((op, "forward", "", "B") for op in GATES))
    feeds = {name: np.float16(x) for name, x in ({"x": normal(3, 2, FEATURES)} | weights_for()).items()}
    wide = {name: np.float32(x) for name, x in feeds.items()}
    expected = run_onnx_runtime(model_of(nodes, wide, 7), wide)
    old = [node.replace('direction="forward"', "output_sequence=1") for node in nodes]
    compare(load(model_of(old, feeds, 1)), feeds, [np.float16(y) for y in expected], 2**-10)


def test_dynamic_quantize_lstm():
    weights, nodes = weights_for(), []
    for d, dtype, columns in [(1, np.uint8, ()), (2, np.int8, (4 * HIDDEN,))]:
        low = 64 if dtype is np.uint8 else -64
        for name, depth in (("w", FEATURES), ("r", HIDDEN)):
            weights[f"{name}LSTM{d}"] = integers(low, low + 128, d, depth, 4 * HIDDEN, dtype=dtype)
            weights[f"{name}s{d}"] = np.float32(integers(1, 4 + depth, d, *columns) / 500)
            weights[f"{name}z{d}"] = np.full((d, *columns), 120 if dtype is np.uint8 else 0, dtype)
    for node in layers(
        ("LSTM", "reverse", "input_forget=1", '"", "", "", "", "", ws#, wz#, rs#, rz#'),
        ("LSTM", "bidirectional", "clip=2.0", "B, lens, h#, c#, p#, ws#, wz#, rs#, rz#"),
    ):
        nodes.append(node.replace("= LSTM", "= com.microsoft.DynamicQuantizeLSTM"))
    feeds = feeds_for(6, [5, 2, 4])
    feeds["x"][5] *= 3
    check(nodes, feeds, 17, BOTH, **weights)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ('RNN<direction="sideways">(x, wRNN1, rRNN1)', "direction is 'sideways'"),
        ("RNN<layout=2>(x, wRNN1, rRNN1)", "layout is 2"),
        ("RNN<clip=-1.0>(x, wRNN1, rRNN1)", "must be positive"),
        ('RNN<activations=["Swish"]>(x, wRNN1, rRNN1)', "activations is 'Swish'"),
        ('RNN<activations=["ScaledTanh"]>(x, wRNN1, rRNN1)', "needs an activation_alpha"),
        ('GRU<activations=["Tanh"]>(x, wGRU1, rGRU1)', "needs 2 activations, and has 1"),
        ("GRU<hidden_size=4>(x, wGRU1, rGRU1)", "W is"),
        ("GRU(x, wGRU1, rGRU1, bRNN1)", "B is"),
        ('GRU(x, wGRU1, rGRU1, "", "", h2)', "initial state"),
        ('LSTM(x, wLSTM1, rLSTM1, "", "", "", "", p2)', "P is"),
    ],
)
def test_refusals(node, message):
    assert_refused(node, feeds_for(2, [2]), 14, message, **weights_for())
