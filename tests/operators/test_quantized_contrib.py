"""ONNX Runtime's quantised embeddings, attention, and products of int16 or of bitsandbytes' weights."""

import ml_dtypes
import numpy as np
import pytest

import onnx_strata
from node_lists import BOTH, MS, assert_refused, check, check_each, i64, integers, model_of, normal, spelt
from support import run_onnx_runtime

IDS = {"ids": i64([0, -1, 3], [40, -41, 2])}
"""Two are out of range."""


def codes(*shape, dtype=np.uint8):
    return integers(0, 256, *shape, dtype=np.uint8).astype(dtype)


def gather(operands, **attributes):
    return spelt(f"{MS}.GatherBlockQuantized", operands, **attributes)


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_gather_from_bytes(bits):
    """The last block is short, and a row's zero points end within a byte."""
    weights = {"data": codes(6, 2, 40 * bits // 8), "scales": normal(6, 2, 3), "zeros": codes(6, 2, -(-3 * bits // 8))}
    nodes = [gather(f"data, ids, scales{rest}", bits=bits, block_size=16, quantize_axis=-1) for rest in ("", ", zeros")]
    check(nodes, IDS, 21, BOTH, **weights)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
def test_gather_nibbles_along_each_axis(dtype):
    weights = {"data": codes(5, 20, 7, dtype=dtype), "zeros": codes(5, 2, 7, dtype=dtype), "scales": normal(5, 2, 7)}
    weights |= {"halves": normal(5, 2, 7, dtype=np.float16), "whole": normal(5, 1, 7)}
    nodes = [gather("data, ids, scales, zeros", block_size=16, gather_axis=axis) for axis in (0, 1, -1)]
    nodes += [gather("data, ids, halves", block_size=16), gather("data, ids, whole")]
    check(nodes, {"ids": np.int32(IDS["ids"])}, 21, BOTH, **weights)


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2fnuz, ml_dtypes.float4_e2m1fn])
def test_gather_narrow_floats(dtype):
    nodes = [gather("data, ids, shared", block_size=16), gather("data, ids, rows", block_size=0)]
    check(nodes, IDS, 23, BOTH, data=normal(5, 20, dtype=dtype), shared=normal(1, 2), rows=normal(5, 1))


def test_gather_a_bounded_number_of_rows_from_a_table_that_stays_packed():
    weights, nodes = {"data": codes(500, 32), "scales": normal(500, 2)}, [gather("data, ids, scales", block_size=32)]
    cases, options = [{"ids": integers(0, 500, 1, n)} for n in (1, 9)], {"target": "native", "dims": {"n": (1, 9)}}
    check_each(nodes, cases, 21, {"ids": (1, "n")}, weights, **options)
    program = onnx_strata.compile(model_of(nodes, cases[0], 21, {"ids": (1, "n")}, **weights), **options)
    assert program.summary.weight_bytes <= sum(array.nbytes for array in weights.values())


def test_an_embedding_that_is_tied_to_a_product():
    """As onnxruntime-genai's model builder writes it."""
    nodes = ["table = Reshape(w, shape)", "x = " + gather("table, ids, scales", bits=4, block_size=32)]
    nodes += [spelt(f"{MS}.MatMulNBits", "x, w, scales", K=64, N=48, bits=4, block_size=32)]
    weights = {"w": codes(48, 2, 16), "shape": i64(48, 32), "scales": normal(48, 2)}
    check(nodes, {"ids": integers(0, 48, 1, 5)}, 22, BOTH, **weights)


def bnb4(a, depth, columns, **attributes):
    return spelt(f"{MS}.MatMulBnb4", f"{a}, w, absmax", K=depth, N=columns, block_size=16, **attributes)


def bnb4_weights(depth, columns):
    return {"w": codes(-(-depth * columns // 2)), "absmax": normal(-(-depth * columns // 16))}


@pytest.mark.parametrize(("depth", "columns"), [(64, 24), (21, 5)])
def test_bitsandbytes_weights(depth, columns):
    nodes = [bnb4(a, depth, columns, quant_type=kind, training_mode=kind) for a in "av" for kind in (0, 1)]
    check(nodes, {"a": normal(2, 3, depth), "v": normal(depth)}, 17, BOTH, **bnb4_weights(depth, columns))


def test_bitsandbytes_weights_that_are_not_transposed():
    """ONNX Runtime's CPU kernel transposes them all the same, so it only gives the weight here."""
    weights, identity, a = bnb4_weights(21, 5), {"a": np.eye(21, dtype=np.float32)}, normal(3, 5)
    (transposed,) = run_onnx_runtime(model_of([bnb4("a", 21, 5, quant_type=1)], identity, 17, **weights), identity)
    check({bnb4("a", 21, 5, quant_type=1, transB=0): a @ transposed.T}, {"a": a}, 17, **weights)


def test_products_of_int16_wrap():
    a, b = (integers(-(1 << 15), 1 << 15, *shape, dtype=np.int16) for shape in ((2, 3, 40), (40, 19)))
    a[0, 0] = b[:, 0] = -(1 << 15)
    nodes = [f"{MS}.MatMulInteger16({operands})" for operands in ("a, w", "a, b", "v, w")]
    check(nodes, {"a": a, "b": b, "v": a[1, 1]}, 17, BOTH, w=b)


def test_products_of_uint16():
    """ONNX Runtime has no kernel for them. The result is unsigned only if both operands are."""
    a, b = (integers(0, 1 << 16, *shape, dtype=np.uint16) for shape in ((3, 8), (8, 4)))
    signed = b.astype(np.int16)
    nodes = {f"{MS}.MatMulInteger16(a, b)": np.uint32(a) @ np.uint32(b)}
    nodes[f"{MS}.MatMulInteger16(a, signed)"] = np.int32(a) @ np.int32(signed)
    check(nodes, {"a": a}, 17, BOTH, b=b, signed=signed)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_quantised_attention(dtype):
    """The signed weights are small enough for ONNX Runtime not to saturate."""
    w = integers(-60, 60, 16, 24).astype(dtype)
    weights = {"w": w, "b": normal(24), "xs": np.float32(0.01), "ws": np.float32([0.002]), "xz": np.uint8(120)}
    weights |= {"columns": abs(normal(24)) / 400, "zeros": w[0], "wz": w[0, 0]}
    feeds = {
        "x": codes(2, 3, 16),
        "past": normal(2, 2, 2, 2, 4),
        "ends": np.int32([2, 3]),
        "mask": np.int32(codes(2, 5) % 2),
    }
    op = f"{MS}.QAttention"
    nodes = [
        spelt(op, "x, w, b, xs, ws, ends, xz, wz", num_heads=2),
        spelt(op, "x, w, b, xs, ws", num_heads=1, scale=0.01),
    ]
    cached = spelt(
        op, "x, w, b, xs, columns, mask, xz, zeros, past", num_heads=2, unidirectional=1, mask_filter_value=-3.0
    )
    check([*nodes, f"y, present = {cached}"], feeds, 17, BOTH, **weights)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_quantised_embeddings_with_a_norm(dtype):
    tables = {"words": (7, 8), "places": (5, 8), "kinds": (2, 8), "g": (8,)}
    weights = {name: codes(*shape, dtype=dtype) for name, shape in tables.items()} | {"b": codes(2, 8, dtype=dtype)[1]}
    weights |= {f"s{n}": np.float32(0.01 * (n + 1)) for n in range(5)} | {f"z{n}": dtype(20 * n) for n in range(5)}
    all_inputs = "ids, segments, words, places, kinds, g, b, mask, s0, s1, s2, s3, s4, z0, z1, z2, z3, z4"
    fewest = 'ids, "", words, places, "", g, b, "", s0, s1, "", s3, s4, z0, z1, "", z3, z4'
    op = f"{MS}.QEmbedLayerNormalization"
    nodes = [f"y, n = {spelt(op, all_inputs, epsilon=0.1)}", f"z, m = {spelt(op, fewest)}"]
    feeds = {"ids": integers(0, 7, 2, 4), "segments": integers(0, 2, 2, 4), "mask": i64([1, 1, 1, 0], [1, 0, 0, 0])}
    check(nodes, {name: np.int32(array) for name, array in feeds.items()}, 17, BOTH, **weights)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (gather("w, ids, s", block_size=24), "block_size 24 is no power of two"),
        (gather("w, ids, s", block_size=16), r"the scale is f32\[4,1\], and must have shape \[4,3\]"),
        (gather("w, ids, s", bits=3), "bits is 3"),
        (gather("w, ids, s", quantize_axis=0), "quantize_axis must be the last"),
        (gather("s, ids, s"), "the data is f32"),
        (spelt(f"{MS}.MatMulBnb4", "s, w, s", K=1, N=400, block_size=16, quant_type=1), "must hold 200 elements"),
        (spelt(f"{MS}.MatMulBnb4", "s, w, s", K=1, N=4, block_size=16, quant_type=2), "quant_type is 2"),
        (f"{MS}.MatMulInteger16(w, w)", "must be int16 or uint16"),
        (
            spelt(f"{MS}.QAttention", "w, w, s, s, s", num_heads=2, do_rotary=1),
            "leave the node out of the quantisation",
        ),
    ],
)
def test_refusals(node, message):
    assert_refused(node, IDS, 21, message, w=codes(4, 24), s=normal(4, 1))
