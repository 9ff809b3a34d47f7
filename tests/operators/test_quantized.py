"""Quantisation, and the operators on quantised tensors."""

import itertools
import re

import ml_dtypes
import numpy as np
import pytest

import onnx_strata
from node_lists import BOTH, MS, assert_refused, assert_status, check, compare, integers, model_of, normal
from onnx_strata.dialects.diagnostics import Status
from support import assert_matches, load, parse, run_onnx_runtime

BYTES = pytest.mark.parametrize("dtype", [np.uint8, np.int8])


def codes(dtype, *shape):
    limits = ml_dtypes.iinfo(dtype)
    return integers(int(limits.min), int(limits.max) + 1, *shape, dtype=dtype)


def weight_codes(dtype, *shape):
    """Signed ones have seven bits, since ONNX Runtime's sums saturate on processors without VNNI."""
    return integers(-64, 64, *shape, dtype=dtype) if dtype is np.int8 else codes(dtype, *shape)


def scales(typical, *shape):
    return np.asarray(typical * np.exp(normal(*shape) / 4), np.float32)


def middle(dtype, offset):
    return dtype(offset + 128 * (dtype is np.uint8))


def round_trips(forms, domain=""):
    """For each (attributes, scale, zero point): x quantised, and that dequantised."""
    nodes = []
    for n, (options, operands) in enumerate(forms):
        nodes.append(f"q{n} = {domain}QuantizeLinear{options}(x, {operands})")
        nodes.append(f"{domain}DequantizeLinear{options}(q{n}, {operands})")
    return nodes


@pytest.mark.parametrize("opset", [10, 13, 19, 21, 23])
def test_linear_quantization_in_each_opset(opset):
    forms = [("", "s"), ("", "s, u"), ("", "s, i"), ("", "s1, i1")]
    forms += [("", "s3, u3"), ("<axis=-1>", "s19, i19"), ("<axis=1>", "s3")] * (opset >= 13)
    forms += [("<axis=2, block_size=4>", "blocks, zeros"), ("<axis=-1, block_size=4>", "blocks")] * (opset >= 21)
    x = normal(2, 3, 19) * 9
    x[0, 0] = np.arange(-9, 10) * 0.0625  # ties
    feeds = {"x": x, "s": np.array(0.125, np.float32), "s3": scales(0.1, 3), "u3": codes(np.uint8, 3)}
    feeds |= {"blocks": scales(0.1, 2, 3, 5), "zeros": codes(np.int8, 2, 3, 5)}
    weights = {"u": np.uint8(101), "i": np.int8(-3), "s1": scales(0.1, 1), "i1": codes(np.int8, 1)}
    weights |= {"s19": scales(0.1, 19), "i19": codes(np.int8, 19)}
    check(round_trips(forms), feeds, opset, BOTH if opset == 21 else ["generic"], **weights)


@pytest.mark.parametrize(
    ("domain", "opset", "types"),
    [
        ("", 21, ["int16", "uint16", "int4", "uint4"]),
        ("", 21, ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]),
        ("", 25, ["int2", "uint2"]),
        (f"{MS}.", 17, ["int8", "uint8", "int16", "uint16", "int4", "uint4"]),
    ],
)
def test_quantized_types(domain, opset, types):
    feeds = {"x": normal(3, 7) * np.logspace(-2, 5, 7, dtype=np.float32)}
    forms, weights = [], {"s": np.float32(0.3), "s3": scales(0.1, 3), "blocks": scales(0.1, 3, 3)}
    for name in types:
        for suffix, options, scale in [("", "", "s"), ("_3", "<axis=0>", "s3"), ("_b", "<block_size=3>", "blocks")]:
            shape, is_float = weights[scale].shape, name.startswith("float")
            if scale != "blocks" or not (domain or is_float):
                weights[name + suffix + "_zero"] = np.zeros(shape, name) if is_float else codes(np.dtype(name), *shape)
                forms.append((options, f"{scale}, {name}{suffix}_zero"))
    model = model_of(round_trips(forms, domain), feeds, opset, **weights)
    floats = list(model.graph.output[1::2])  # ONNX Runtime cannot return the narrow types
    model.graph.ClearField("output")
    model.graph.output.extend(floats)
    for ours, theirs in zip(load(model).run(None, feeds), run_onnx_runtime(model, feeds), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_quantization_saturates_and_has_the_precision_of_its_scale():
    """1001 / 2000 is a tie in bfloat16 alone, and 2049 is no float16."""
    feeds = {"x": np.float32([np.inf, -np.inf, 3e38, -1e10]), "v": np.float32([1001]), "n": np.int32([2049, -7])}
    nodes = {
        "QuantizeLinear(x, one)": np.uint8([255, 0, 255, 0]),
        "QuantizeLinear<output_dtype=5>(x, one)": np.int16([32767, -32768, 32767, -32768]),
        "QuantizeLinear(v, large)": np.uint8([1]),
        "QuantizeLinear<precision=16>(v, large)": np.uint8([0]),
        "QuantizeLinear<output_dtype=5>(n, half)": np.int16([2048, -7]),
        "QuantizeLinear<output_dtype=5>(n, two)": np.int16([1024, -4]),
        "DequantizeLinear(n, half)": np.float16([2048, -7]),
        "DequantizeLinear<output_dtype=1>(n, half)": np.float32([2049, -7]),
    }
    check(nodes, feeds, 23, BOTH, 0, one=np.float32(1), large=np.float32(2000), half=np.float16(1), two=np.int32(2))


def test_dynamic_quantization():
    feeds = {"mixed": normal(5, 21), "positive": abs(normal(9)), "negative": -abs(normal(2, 2, 3))}
    feeds |= {"zeros": np.zeros(4, np.float32), "single": normal()}
    check([f"{x}_q, {x}_s, {x}_z = DynamicQuantizeLinear({x})" for x in feeds], feeds, 11, BOTH)


@pytest.mark.parametrize(("left", "right"), [(np.uint8, np.uint8), (np.uint8, np.int8), (np.int8, np.int8)])
def test_matrix_products(left, right):
    feeds = {"a": codes(left, 19, 19), "a4": codes(left, 2, 1, 3, 19), "v": codes(left, 19), "x": normal(2, 3, 19)}
    feeds |= {
        "b3": weight_codes(right, 2, 19, 5),
        "u": weight_codes(right, 19),
        "sa": scales(0.02),
        "za": middle(left, 9),
    }
    weights = {"b": weight_codes(right, 19, 19), "sb": np.float32(0.013), "zb": middle(right, -5), "bias": (19,)}
    weights |= {"sn": scales(0.01, 19), "zn": weight_codes(right, 19), "c": integers(-999, 999, 19, dtype=np.int32)}
    weights |= {"s3": scales(0.01, 2, 1, 5), "z3": weight_codes(right, 2, 1, 5), "sm": scales(0.01, 19, 1)}
    weights |= {"sy": np.float32(0.171), "zy": middle(left, 3)}
    nodes = [f"MatMulInteger({each})" for each in ("a, b", "a4, b3, za, z3", 'v, b, "", zn', "a, u, za, zb")]
    rights = ("b, sb, zb", "b, sn, zn", "b3, s3, z3")
    nodes += [f"QLinearMatMul({a}, sa, za, {b}, sy, zy)" for a, b in zip(("v", "a", "a4"), rights)]
    operands = ("a, b, sa, sb", "a4, b, sa, sn, za, zn, bias", "a, b, sn, sb, za, zb", "a, b, sm, sn", "a4, b3, sa, s3")
    nodes += [f"{MS}.MatMulIntegerToFloat({each})" for each in operands]
    nodes += [f"{MS}.DynamicQuantizeMatMul(x, {each})" for each in ("b, sb", "b, sn, zn, bias", "b3, s3, z3")]
    nodes += [f"{MS}.QGemm<transA=1, alpha=0.7>(a, sa, za, b, sb, zb, c)", f"{MS}.QGemm(a, sa, za, b, sb, zb)"]
    nodes += [f"{MS}.QGemm<transB=1>(a, sa, za, b, sn, zn, c, sy, zy)"]
    feeds = {name: np.asarray(array) for name, array in feeds.items()}
    check(nodes, feeds, 21, BOTH if left is not right else ["generic"], **weights)


def test_products_per_row_and_at_the_ends_of_the_range():
    """ONNX Runtime has no zero point per row."""
    a, b, zero = codes(np.uint8, 3, 40), codes(np.int8, 40, 3), np.uint8([0, 255, 7])
    a[0], b[:, 0], rows = 255, -128, np.float32([1, 2, 4])
    total = (a.astype(np.int32) - zero[:, None]) @ b
    nodes = {
        "MatMulInteger(a, b, zero)": total,
        "QLinearMatMul(a, rows, zero, b, one, z, step, z)": np.int8(
            np.rint(total * rows[:, None] / 4096).clip(-128, 127)
        ),
    }
    check(nodes, {"a": a}, 21, BOTH, b=b, zero=zero, rows=rows, one=np.float32(1), z=np.int8(0), step=np.float32(4096))


@pytest.mark.parametrize(("left", "right"), [(np.uint8, np.uint8), (np.uint8, np.int8), (np.int8, np.int8)])
def test_convolutions(left, right):
    feeds = {"x": codes(left, 2, 4, 6, 4), "line": codes(left, 1, 4, 9)}
    weights = {"w": weight_codes(right, 4, 4, 3, 2), "halves": weight_codes(right, 4, 2, 2, 2)}
    weights |= {"depthwise": weight_codes(right, 4, 1, 3, 3), "taps": weight_codes(right, 4, 4, 3)}
    weights |= {"sx": np.float32(0.021), "zx": middle(left, 9), "sw": np.float32(0.013), "zw": middle(right, -5)}
    weights |= {"sn": scales(0.01, 4), "sy": np.float32(0.171), "zy": middle(left, 3)}
    weights |= {"b": integers(-999, 999, 4, dtype=np.int32)}
    forms = [("pads=[1, 0, 2, 1], strides=[2, 1]", "x", "w"), ("group=2, dilations=[2, 1]", "x", "halves")]
    forms += [('group=4, auto_pad="SAME_LOWER", strides=[2, 2]', "x", "depthwise"), ("pads=[2, 0]", "line", "taps")]
    nodes = [f"QLinearConv<{options}>({x}, sx, zx, {w}, sn, zw, sy, zy, b)" for options, x, w in forms]
    nodes += [f"{MS}.QLinearConv<channels_last=1, {forms[0][0]}>(x, sx, zx, w, sw, zw, sy, zy)"]
    nodes += [f"ConvInteger<{options}>({x}, {w}, zx, zw)" for options, x, w in forms[::2]] + ["ConvInteger(line, taps)"]
    check(nodes, feeds, 21, BOTH if left is not right else ["generic"], **weights)


def layer_parameters(dtype):
    weights = {"s": np.float32(0.02113), "t": np.float32(0.01379), "sy": np.float32(0.02719)}
    return weights | {"z": middle(dtype, 9), "zt": middle(dtype, -20), "zy": middle(dtype, 3)}


@BYTES
def test_elementwise_layers(dtype):
    feeds = {"x": codes(dtype, 2, 3, 19), "v": codes(dtype, 3, 1), "part": codes(dtype, 2, 1, 19), "one": codes(dtype)}
    nodes = [
        f"QLinear{op}({operands})"
        for op in ("Add", "Mul")
        for operands in ("x, s, z, v, t, zt, sy, zy", "one, s, z, x, t, zt, sy, z")
    ]
    nodes += ["QLinearSigmoid(x, s, z, t, zy)", "QLinearLeakyRelu(x, s, z, sy, zy)"]
    nodes += ["QLinearLeakyRelu<alpha=0.3>(x, s, z, sy, zy)", "QLinearWhere(c, x, s, z, v, t, zt, sy, zy)"]
    nodes += ["QLinearConcat<axis=-2>(sy, zy, x, s, z, part, sy, zy, part, t, zt)"]
    check([f"{MS}.{node}" for node in nodes], feeds | {"c": normal(19) > 0}, 21, BOTH, **layer_parameters(dtype))


def test_omitted_zero_points_are_zero():
    """ONNX Runtime wants them spelt out."""
    nodes = [f"{MS}.QLinearAdd(x, s, zero, x, t, zero, sy, zero)", f"{MS}.QLinearSigmoid(x, s, zero, t, zero)"]
    feeds, weights = {"x": codes(np.int8, 40)}, layer_parameters(np.int8)
    expected = run_onnx_runtime(model_of(nodes, feeds, 21, zero=np.int8(0), **weights), feeds)
    check(
        {node.replace(", zero)", ")").replace("zero", '""'): y for node, y in zip(nodes, expected)},
        feeds,
        21,
        **weights,
    )


@BYTES
def test_pools(dtype):
    windows = ["kernel_shape=[3, 2], pads=[1, 0, 2, 1]", "kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1"]
    windows += ['kernel_shape=[2, 3], auto_pad="SAME_UPPER", strides=[2, 2]']
    nodes = [
        f"QLinearAveragePool<{window}, count_include_pad={padding}, channels_last={last}>(x, s, z, sy, zy)"
        for window, (padding, last) in itertools.product(windows, [(0, 0), (1, 1)])
    ]
    nodes += [f"QLinearGlobalAveragePool<channels_last={last}>(x, s, z, t, zy)" for last in (0, 1)]
    nodes += [f"NhwcMaxPool<{window}>(x)" for window in windows]
    check([f"{MS}.{node}" for node in nodes], {"x": codes(dtype, 2, 6, 6, 5)}, 21, **layer_parameters(dtype))


@BYTES
def test_softmax(dtype):
    options = ["opset=13", "opset=13, axis=1", "opset=11, axis=1", "opset=11"]
    nodes = [f"{MS}.QLinearSoftmax<{each}>(x, s, z, sy, zy)" for each in options]
    weights = layer_parameters(dtype) | {"sy": np.float32(1 / 256), "zy": middle(dtype, -128)}
    check([*nodes, f"{MS}.QLinearSoftmax<opset=13>(x, s, z, t, zy)"], {"x": codes(dtype, 2, 3, 5)}, 21, **weights)


def test_bounded_and_empty_extents():
    nodes = ["q = QuantizeLinear<axis=0, block_size=2>(x, blocks)", "DequantizeLinear<axis=0>(q, rows)"]
    nodes += ["d, ds, dz = DynamicQuantizeLinear(x)", "MatMulInteger(d, b, dz)", f"{MS}.DynamicQuantizeMatMul(x, b, s)"]
    cases = [{"x": normal(n, 8), "rows": scales(1, n), "blocks": scales(0.1, (n + 1) // 2, 8)} for n in (5, 2, 1, 0)]
    shapes = {"x": ["n", 8], "rows": ["n"], "blocks": ["m", 8]}
    model = model_of(nodes, cases[0], 21, shapes, b=codes(np.uint8, 8, 3), s=np.float32(0.1))
    session = load(model, dims={"n": (0, 6), "m": (0, 3)})
    for feeds in cases[:-1]:
        compare(session, feeds, run_onnx_runtime(model, feeds))
    assert [y.shape for y in session.run(None, cases[-1])] == [(0, 8), (0, 8), (0, 8), (), (), (0, 3), (0, 3)]
    assert_status(session, cases[0] | {"blocks": scales(0.1, 2, 8)}, Status.SHAPE)


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_matmul_n_bits(bits):
    """K ends within a block, and the blocks' zero points end within a byte."""
    weights = {"b": codes(np.uint8, 5, 3, 2 * bits), "s": scales(0.1, 5, 3), "flat": scales(0.1, 15), "bias": (5,)}
    weights |= {"z": codes(np.uint8, 5, -(-3 * bits // 8)), "real": normal(5, 3)}
    weights |= {"groups": integers(0, 3, 48, dtype=np.int32)}
    operands = ["a, b, s", 'a, b, flat, z, "", bias', "v, b, s, z"]
    operands += ["a, b, s, real"] * (bits == 4)
    nodes = [f"{MS}.MatMulNBits<K=41, N=5, bits={bits}, block_size=16>({each})" for each in operands]
    nodes += [f'{MS}.MatMulNBits<K=48, N=5, block_size=16>(whole, b, s, "", groups)'] * (bits == 4)
    check(nodes, {"a": normal(2, 3, 41), "v": normal(41), "whole": normal(2, 48)}, 21, BOTH, **weights)


def test_matmul_n_bits_takes_the_zero_point_of_the_indexed_group():
    """ONNX Runtime ignores packed zero points when there is a g_idx."""
    a, b, groups = normal(2, 32), codes(np.uint8, 1, 2, 8), integers(0, 2, 32, dtype=np.int32)
    weight = (np.stack([b & 15, b >> 4], -1).ravel() - np.float32([3, 12])[groups]) * np.float32([1, 2])[groups]
    nodes = {f"{MS}.MatMulNBits<K=32, N=1, block_size=16>(a, b, s, z, g)": a @ weight[:, None]}
    model = model_of(nodes, {"a": a, "g": groups}, 21, b=b, s=np.float32([1, 2]), z=np.uint8([0xC3]))
    session = load(model)
    compare(session, {"a": a, "g": groups}, nodes.values())
    assert_status(session, {"a": a, "g": groups + 1}, Status.INDEX)


@pytest.mark.parametrize("target", BOTH)
def test_matmul_n_bits_keeps_its_weight_packed(target, tmp_path):
    node, packed = f"{MS}.MatMulNBits<K=256, N=64, block_size=128>(a, b, s)", codes(np.uint8, 64, 2, 64)
    model = model_of([node], {"a": normal(4, 256)}, 21, b=packed, s=scales(1, 64, 2))
    onnx_strata.compile(model, target=target, weights="incbin").write(tmp_path / "net.c")
    (stored,) = tmp_path.glob("*.bin")
    arena = re.search(r"NET_ARENA_SIZE (\d+)", (tmp_path / "net.h").read_text())
    assert stored.stat().st_size + int(arena[1]) < 1.25 * packed.size


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("QuantizeLinear<axis=0>(x, s3)", r"per axis is f32\[3\], and must have shape \[2\]"),
        ("QuantizeLinear<axis=2>(x, s3)", r"axis 2 is outside \[-2, 1\]"),
        ("QuantizeLinear<block_size=2>(x, x)", r"per block is f32\[2,3\], and must have shape \[2,2\]"),
        ("QuantizeLinear<block_size=-1>(x, s)", "block_size is -1"),
        ("QuantizeLinear<output_dtype=3>(x, s, z)", "the zero point is u8.*, and must be i8"),
        ("QuantizeLinear<output_dtype=6>(x, s)", "i32 is no quantised type"),
        ("DequantizeLinear(q, s, signed)", "must have the same element type"),
        (f"{MS}.QLinearSigmoid(q, s3, z, s, z)", "must have one element here"),
        (f"{MS}.QLinearConcat<axis=0>(s, z, q, s)", "must come with a scale and a zero point"),
        (f'{MS}.QGemm<transB=1>(q, s, z, q, s, z, "", s)', "both a scale and a zero point, or neither"),
        (f"{MS}.MatMulNBits<K=3, N=2>(x, q, s)", "'block_size' is required"),
        (f"{MS}.MatMulNBits<K=3, N=2, block_size=12>(x, q, s)", "no power of two from 16"),
        (f"{MS}.MatMulNBits<K=3, N=2, block_size=16, bits=3>(x, q, s)", "bits"),
        (f"{MS}.MatMulNBits<K=3, N=2, block_size=16>(x, q, s)", "must hold 2 by 8 elements"),
        (f"{MS}.MatMulNBits<K=3, N=2, block_size=16, weight_prepacked=1>(x, q, s)", "laid out for a GPU"),
    ],
)
def test_refusals(node, message):
    weights = {"s": np.float32(1), "s3": scales(1, 3), "z": np.uint8(0), "signed": np.int8(0)}
    assert_refused(node, {"x": normal(2, 3), "q": codes(np.uint8, 2, 3)}, 21, message, **weights)


def test_layers_that_share_their_weights_share_the_packed_form():
    graph = (
        "(uint8[4, 64] a, uint8[4, 64] b) => (int32 y, int32 z) { y = MatMulInteger(a, w)  z = MatMulInteger(b, w) }"
    )
    model = parse(graph, w=np.random.default_rng(0).integers(-64, 64, (64, 64), np.int8))
    assert onnx_strata.compile(model).summary.weight_bytes < 1.5 * 64 * 64
    assert_matches(model)


@pytest.mark.parametrize(
    "product",
    ["MatMulInteger(x, matrix, zero)", "ConvInteger<pads = [1, 1]>(x, filters, zero)"],
    ids=["matrix", "conv"],
)
def test_any_number_of_rows_at_run_time(product):
    rng, shape = np.random.default_rng(0), "n, 40" if "matrix" in product else "1, 8, n"
    weights = {"matrix": rng.integers(0, 99, (40, 70), np.uint8), "filters": rng.integers(0, 99, (70, 8, 3), np.uint8)}
    model = parse(f"(uint8[{shape}] x, uint8 zero) => (int32 y) {{ y = {product} }}", **weights)
    session = load(model, "native", dims={"n": (1, 27)})
    for n in range(1, 28):
        size = (n, 40) if "matrix" in product else (1, 8, n)
        feeds = {"x": rng.integers(0, 256, size, np.uint8), "zero": np.array(9, np.uint8)}
        np.testing.assert_array_equal(session.run(None, feeds)[0], run_onnx_runtime(model, feeds)[0])
