"""The operators that ONNX Runtime has at opsets where ONNX lacks them."""

import numpy as np
import pytest

from node_lists import BOTH, MS, assert_refused, assert_status, check, check_each, i64, normal, spelt
from onnx_strata.dialects.diagnostics import Status

IMAGE = {"x": normal(2, 3, 6, 7)}


def test_elementwise_operators():
    nodes = [
        "Affine(x)",
        "Scale(x)",
        "ThresholdedRelu(x)",
        "ThresholdedRelu <alpha = 0.2> (x)",
        "Scale <scale = -2.5> (x)",
    ]
    nodes += [spelt(op, "x", alpha=1.5, beta=-0.7) for op in ("Affine", "ScaledTanh", "ParametricSoftplus")]
    nodes += [spelt("ImageScaler", "x", bias=[1.0, -2.0, 0.5], **scale) for scale in ({}, {"scale": 0.25})]
    check(nodes, IMAGE, 8, BOTH)


def test_crop_with_a_bounded_size():
    nodes = [spelt("Crop", "x", border=[1, 2, 3, 0]), spelt("Crop", "x", border=[2, 1, 0, 0], scale=[3, 4])]
    cases, dims = [IMAGE, {"x": normal(2, 3, 4, 6)}], {"h": (2, 8), "w": (4, 8)}
    session = check_each(nodes, cases, 9, {"x": (2, 3, "h", "w")}, dims=dims)
    assert_status(session, {"x": normal(2, 3, 3, 6)}, Status.SHAPE)


def test_dynamic_slice():
    nodes = ["DynamicSlice(x, starts, ends)", "DynamicSlice(x, starts, ends, axes)"]
    bounds = [(i64(0, 1), i64(1, 100)), (i64(-2, 0), i64(5, -1))]
    check_each(nodes, [IMAGE | {"starts": a, "ends": b} for a, b in bounds], 9, weights={"axes": i64(3, 2)})


@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (4, 3, 5)])
def test_mean_variance_normalization_before_it_had_axes(shape):
    options = [{}, {"across_channels": 1}, {"normalize_variance": 0}, {"across_channels": 1, "normalize_variance": 0}]
    check([spelt("MeanVarianceNormalization", "x", **each) for each in options], {"x": normal(*shape)}, 8)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (np.float64, 2e-5), (np.float16, 2**-10)])
@pytest.mark.parametrize("opset", [11, 16])
def test_layer_normalization_before_opset_17(opset, dtype, tolerance):
    nodes = ["LayerNormalization(x, g)", "y, mean, inverse = LayerNormalization(x, g, b)"]
    nodes += ["LayerNormalization <axis = 1, epsilon = 0.1> (x, plane)", "SimplifiedLayerNormalization(x, g)"]
    g, b = normal(2, 8, dtype=dtype)
    feeds = {"x": normal(2, 3, 8, dtype=dtype) / dtype(100)}
    check(nodes, feeds, opset, tolerance=tolerance, g=g, b=b, plane=normal(3, 8, dtype=dtype))


def test_operators_that_were_in_its_own_domain_first():
    nodes = [f"{MS}.Trilu(x)", spelt(f"{MS}.Trilu", "x, k", upper=0), spelt(f"{MS}.TransposeMatMul", "x, x", transA=1)]
    nodes += [f"{MS}.GridSample(x, grid)"]
    nodes += [spelt(f"{MS}.GridSample", "x, grid", mode="bicubic", padding_mode="border", align_corners=1)]
    check(nodes, IMAGE | {"grid": normal(2, 4, 5, 2) / 2}, 12, k=np.array(-1, np.int64))


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("ImageScaler <bias = [1.0, 2.0]> (x)", "needs one for each channel"),
        ("Crop <border = [1, 2]> (x)", "must be four numbers"),
        ("Crop <border = [4, 0, 4, 0]> (x)", "does not fit"),
        ("Crop <border = [0, 1, 0, 0], scale = [6, 2]> (x)", "does not fit"),
        ("ScaledTanh <alpha = 1.0> (x)", "'beta' is required"),
    ],
)
def test_refusals(node, message):
    assert_refused(node, IMAGE, 8, message)
