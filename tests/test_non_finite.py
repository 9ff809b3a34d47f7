"""NaN and infinities reach the results that they should, and no others, on every target's fast paths.

Expected values are NumPy's for the specification's formulas, and ONNX Runtime's for sums of products.
"""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from support import VECTOR_TARGETS, assert_same, load, parse, run_onnx_runtime

pytestmark = [
    pytest.mark.parametrize("target", ["generic", *VECTOR_TARGETS]),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]
SPECIAL = np.float32([np.nan, -np.nan, np.inf, -np.inf])


def one_in_each_place(length):
    """Rows with each special value in each position, then rows that are all special, and one that is finite."""
    x = np.random.default_rng(0).standard_normal((4 * length + 5, length), np.float32)
    x[np.arange(4 * length), np.arange(4 * length) // 4] = np.tile(SPECIAL, length)
    x[-5:-1] = SPECIAL[:, None]
    return x


def check(target, feeds, formulas, dims=None, **weights):
    """`formulas` gives the expected value of each node, or of the last of some nodes, which is named `@`."""
    inputs = ", ".join(f"float[{', '.join(map(str, dims or x.shape))}] {name}" for name, x in feeds.items())
    texts = [text if "@" in text else f"@ = {text}" for text in formulas]
    body = " ".join(text.replace("@", f"y{n}") for n, text in enumerate(texts))
    model = parse(f"({inputs}) => ({', '.join(f'float y{n}' for n in range(len(texts)))}) {{ {body} }}", **weights)
    session = load(model, target, dims={dim: (1, 40) for dim in dims or () if isinstance(dim, str)})
    for text, ours, expected in zip(texts, session.run(None, feeds), formulas.values(), strict=True):
        np.testing.assert_allclose(ours, expected, rtol=2e-5, atol=2e-5, err_msg=text)


def test_every_pair_of_operands(target):
    values = np.float32([*SPECIAL, 0, 0.5, -3, -200, 200])
    a, b = (np.ascontiguousarray(each.reshape(-1)) for each in np.meshgrid(values, values))
    formulas = {
        "Relu(a)": np.maximum(a, 0),
        "Clip(a, low, high)": np.clip(a, -1, 6),
        "Max(a, b)": np.maximum(a, b),
        "Min(a, b)": np.minimum(a, b),
        "Max(a, high)": np.maximum(a, 6),
        "Min(low, a)": np.minimum(a, -1),
        "Max(a, nan)": np.full_like(a, np.nan),
        "LeakyRelu<alpha = 0.5>(a)": np.where(a < 0, a / 2, a),
        "HardSigmoid(a)": np.clip(0.2 * a + 0.5, 0, 1),
        "Sigmoid(a)": 1 / (1 + np.exp(-a)),
        "Softplus(a)": np.logaddexp(a, 0),
        "Abs(a)": np.abs(a),
        "Round(a)": np.round(a),
        "Sqrt(a)": np.sqrt(a),
        "Div(a, b)": a / b,
        "less = Less(a, b) @ = Where(less, a, b)": np.where(a < b, a, b),
        "most = GreaterOrEqual(a, b) @ = Where(most, a, b)": np.where(a >= b, a, b),
    }
    check(target, {"a": a, "b": b}, formulas, low=np.float32(-1), high=np.float32(6), nan=np.float32(np.nan))


@pytest.mark.parametrize("bounded", [False, True])
def test_reductions_with_tails(target, bounded):
    x = one_in_each_place(37)
    shifted = x - x.max(1, keepdims=True)
    total = np.exp(shifted).sum(1, keepdims=True)
    formulas = {
        "ReduceMax<axes = [1]>(x)": x.max(1, keepdims=True),
        "ReduceMin<axes = [1]>(x)": x.min(1, keepdims=True),
        "ReduceMean<axes = [1]>(x)": x.mean(1, keepdims=True),
        "Softmax(x)": np.exp(shifted) / total,
        "LogSoftmax(x)": shifted - np.log(total),
        "t = Transpose(x) @ = ReduceMax<axes = [0]>(t)": x.max(1)[None],
    }
    check(target, {"x": x}, formulas, dims=(len(x), "n") if bounded else None)


def test_pools_and_reductions_across_rows(target):
    x = np.ascontiguousarray(one_in_each_place(19).T)[None]
    windows = sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1)], constant_values=-np.inf), 3, 2)
    formulas = {
        "ReduceMax<axes = [1]>(x)": x.max(1, keepdims=True),
        "MaxPool<kernel_shape = [3], pads = [1, 1]>(x)": windows.max(-1),
        "MaxPool<kernel_shape = [3], pads = [1, 1], strides = [2]>(x)": windows.max(-1)[..., ::2],
        "GlobalMaxPool(x)": x.max(2, keepdims=True),
    }
    check(target, {"x": x}, formulas)


def test_products_with_tails_and_borders(target):
    """A tile's spare lanes and its padding meet these values too, and nothing of that may reach a result."""
    graph = """(float[1, 3, 13, 15] x, float[81, 19] rows) => (float a, float b, float c, float m, float v) {
        a = Conv<pads = [1, 0, 1, 2], strides = [2, 1]>(x, first)
        inner = Conv(x, spread)
        b = Conv<group = 19, pads = [1, 1, 1, 1]>(inner, depthwise)
        c = Conv<dilations = [2, 2], pads = [1, 1, 1, 1]>(inner, last)
        m = MatMul(rows, w)
        v = MatMul(rows, column)
    }"""
    shapes = {"first": (21, 3, 2, 3), "spread": (19, 3, 1, 1), "depthwise": (19, 1, 3, 3), "last": (5, 19, 2, 2)}
    model = parse(graph, **shapes, w=(19, 21), column=(19,))
    x = np.random.default_rng(0).standard_normal((1, 3, 13, 15), np.float32)
    x[0, [0, 2, 1, 2], [0, 12, 6, 0], [0, 14, 7, 14]] = SPECIAL
    feeds = {"x": x, "rows": one_in_each_place(19)}
    assert_same(load(model, target).run(None, feeds), run_onnx_runtime(model, feeds))


def test_a_strict_transposed_convolution_keeps_them_in_their_windows(target):
    graph = """(float[1, 4, 5, 6] x) => (float a, float b) {
        a = ConvTranspose<strides = [2, 2], pads = [1, 0, 0, 1], output_padding = [1, 0]>(x, w, bias)
        b = ConvTranspose<strides = [2, 4], dilations = [3, 2], group = 2>(x, w)
    }"""
    model, x = parse(graph, w=(4, 3, 3, 3), bias=(3,)), np.random.default_rng(0).standard_normal((1, 4, 5, 6), "f")
    x[0, [0, 2, 1, 3], [0, 4, 2, 0], [0, 5, 3, 5]] = SPECIAL
    assert_same(load(model, target, strict_float=True).run(None, {"x": x}), run_onnx_runtime(model, {"x": x}))
