"""Convolutions and pools, with drawn geometries."""

import itertools
import random

import numpy as np
import pytest

from node_lists import (
    BOTH,
    assert_refused,
    assert_status,
    check,
    check_each,
    compare,
    i64,
    integers,
    model_of,
    normal,
    spelt,
)
from onnx_strata.dialects.diagnostics import Status
from support import load, run_onnx_runtime

IMAGES = {"x1": normal(2, 4, 13), "x2": normal(1, 4, 9, 8), "x3": normal(1, 4, 7, 8, 7)}
RANKS = (1, 2, 2, 3)


def geometry(rng, rank, dilated=True, ceil=False):
    """Attributes that ONNX Runtime accepts: pads smaller than the kernel, and SAME with no dilation or gap."""
    kernel = [rng.randint(1, 3) for _ in range(rank)]
    if rng.random() < 0.3:
        mode = rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])
        return {"kernel_shape": kernel, "strides": [rng.randint(1, k) for k in kernel], "auto_pad": mode}
    drawn = {"kernel_shape": kernel, "strides": [rng.randint(1, 4) for _ in kernel]}
    drawn["pads"] = [rng.randrange(k) for k in kernel * 2]
    drawn |= {"dilations": [rng.randint(1, 3) for _ in kernel]} if dilated else {}
    return drawn | ({"ceil_mode": rng.randint(0, 1)} if ceil else {})


@pytest.mark.parametrize(("op", "opset"), [("Conv", 7), ("Conv", 22), ("ConvTranspose", 7), ("ConvTranspose", 22)])
def test_convolutions(op, opset):
    rng, nodes, weights = random.Random(opset), [], {}
    for n, rank in enumerate(RANKS * 2):
        drawn, group, width = geometry(rng, rank), rng.choice([1, 2, 4]), rng.randint(1, 3)
        if op == "ConvTranspose" and "pads" in drawn:
            drawn["output_padding"] = [rng.randrange(stride) for stride in drawn["strides"]]
        channels = (group * width, 4 // group) if op == "Conv" else (4, width)
        weights |= {f"w{n}": (*channels, *drawn["kernel_shape"]), f"b{n}": (group * width,)}
        nodes.append(spelt(op, f"x{rank}, w{n}" + f", b{n}" * rng.randint(0, 1), **drawn, group=group))
    check(nodes, IMAGES, opset, BOTH if opset == 22 else ["generic"], **weights)


def test_conv_transpose_to_an_output_shape_with_weights_as_data():
    shapes = ([18, 16], [19, 17], [17, 14], [20, 18])
    nodes = [f"ConvTranspose <strides = [2, 2], output_shape = {shape}> (x, w)" for shape in shapes]
    nodes.append('ConvTranspose <strides = [2, 2], output_shape = [18, 16], auto_pad = "SAME_UPPER"> (x, w)')
    check(nodes, {"x": IMAGES["x2"], "w": normal(4, 2, 3, 3)}, 11)


@pytest.mark.parametrize("opset", [7, 10, 22])
def test_pools(opset):
    rng, nodes = random.Random(opset), []
    for n, rank in enumerate(RANKS * (2 if opset == 22 else 1)):
        drawn = geometry(rng, rank, opset >= 10, opset >= 10)
        if opset < 8:
            nodes.append(spelt("MaxPool", f"x{rank}", **drawn))
        else:
            nodes.append(f"y{n}, at{n} = " + spelt("MaxPool", f"x{rank}", **drawn, storage_order=n % 2))
        drawn = geometry(rng, rank, opset >= 19, opset >= 10) | {"count_include_pad": rng.randint(0, 1)}
        nodes.append(spelt("AveragePool", f"x{rank}", **drawn))
        nodes.append(spelt("LpPool", f"x{rank}", **geometry(rng, rank, opset >= 18, opset >= 18), p=n % 3 + 1))
    check(nodes, IMAGES, opset, BOTH if opset == 22 else ["generic"])


def test_global_pools():
    nodes = [f"{op} ({x})" for op in ("GlobalMaxPool", "GlobalAveragePool", "GlobalLpPool <p = 3>") for x in IMAGES]
    check(nodes, IMAGES, 17)


def test_lp_pools_of_opset_1_take_a_fraction():
    x = normal(1, 2, 4)
    norms = (np.abs(x) ** 1.5).sum(-1, keepdims=True) ** (1 / 1.5)
    check({"LpPool <kernel_shape = [4], p = 1.5> (x)": norms, "GlobalLpPool <p = 1.5> (x)": norms}, {"x": x}, 1)


def test_max_pool_of_other_types_takes_the_first_of_equal_elements():
    feeds = {f"x{t}": integers(1, 4, 1, 3, 6, 5, dtype=t) for t in ("int8", "uint8", "float64", "float16")}
    nodes = [f"y{x}, at{x} = MaxPool <kernel_shape = [2, 3], pads = [1, 1, 0, 2]> ({x})" for x in feeds]
    check(nodes, feeds, 12, BOTH)


@pytest.mark.parametrize("target", BOTH)
def test_bounded_lengths(target):
    nodes = [
        'Conv <strides = [2], auto_pad = "SAME_LOWER"> (x, w)',
        "ConvTranspose <strides = [3], pads = [1, 0], group = 2> (x, w)",
        'ConvTranspose <strides = [2], auto_pad = "SAME_UPPER"> (x, w)',
        "ConvTranspose <strides = [4], dilations = [2], output_padding = [1]> (x, w)",
        "y, at = MaxPool <kernel_shape = [3], strides = [2], pads = [1, 1], ceil_mode = 1> (x)",
        "back = MaxUnpool <kernel_shape = [3], strides = [2]> (y, at)",
        "AveragePool <kernel_shape = [3], strides = [2], pads = [2, 1], ceil_mode = 1, count_include_pad = 1> (x)",
        'AveragePool <kernel_shape = [4], strides = [3], auto_pad = "SAME_UPPER"> (x)',
        "GlobalLpPool (x)",
    ]
    cases = [{"x": normal(*shape)} for shape in [(1, 4, 1), (2, 4, 2), (1, 4, 7), (2, 4, 40)]]
    bounds = {"b": (1, 2), "n": (1, 40)}
    check_each(nodes, cases, 19, {"x": ["b", 4, "n"]}, {"w": (4, 4, 3)}, dims=bounds, target=target)


def test_the_average_of_a_window_that_steps_over_the_input_is_zero():
    node = "AveragePool <kernel_shape = [2], dilations = [3], pads = [1, 1]> (x)"
    check_each([node], [{"x": normal(1, 2, n)} for n in (2, 3)], 19, {"x": [1, 2, "n"]}, {}, dims={"n": (2, 3)})


def test_an_empty_batch():
    nodes = ["Conv (x, w)", "ConvTranspose <strides = [2]> (x, w)", "MaxPool <kernel_shape = [2]> (x)"]
    expected = [np.zeros((0, 4, n), np.float32) for n in (3, 11, 4)]
    check(dict(zip(nodes, expected)), {"x": normal(0, 4, 5)}, 17, w=(4, 4, 3))


def test_deform_conv():
    feeds = {"x": normal(2, 4, 6, 5), "near": normal(2, 24, 3, 5), "far": 9 * normal(2, 12, 4, 3)}
    feeds["mask"] = normal(2, 12, 3, 5)
    nodes = [
        "DeformConv <group = 2, offset_group = 2, strides = [2, 1], pads = [1, 0, 1, 1]> (x, w, near, b, mask)",
        "DeformConv <group = 2, dilations = [1, 2]> (x, w, far)",
    ]
    check(nodes, feeds, 19, BOTH, w=(6, 2, 3, 2), b=(6,))


def test_col2im():
    """Against the definition, since ONNX Runtime departs from it on one spatial axis."""
    rng, expected, feeds, weights = random.Random(0), {}, {}, {}
    for n, rank in enumerate(RANKS):
        block, strides, dilations, before, after = (np.array(rng.choices([1, 2, 3], k=rank)) for _ in range(5))
        image = np.array(rng.choices([7, 8], k=rank))
        steps = (image + before + after - dilations * (block - 1) - 1) // strides + 1
        feeds[f"x{n}"] = normal(2, 2 * block.prod(), steps.prod())
        weights |= {f"image{n}": image, f"block{n}": block}
        drawn = {"strides": strides.tolist(), "dilations": dilations.tolist(), "pads": before.tolist() + after.tolist()}
        y, columns = np.zeros((2, 2, *image), np.float32), feeds[f"x{n}"].reshape(2, 2, *block, *steps)
        for tap, step in itertools.product(np.ndindex(*block), np.ndindex(*steps)):
            place = step * strides + tap * dilations - before
            if all(place >= 0) and all(place < image):
                y[:, :, *place] += columns[:, :, *tap, *step]
        expected[spelt("Col2Im", f"x{n}, image{n}, block{n}", **drawn)] = y
    check(expected, feeds, 18, BOTH, **weights)


def test_col2im_with_shapes_as_data():
    shapes = [((3, 4), (2, 2)), ((4, 3), (2, 2)), ((6, 1), (1, 1)), ((2, 4), (1, 2))]
    cases = [{"x": normal(1, 4, 6), "image": i64(*image), "block": i64(*block)} for image, block in shapes]
    session = check_each(["Col2Im (x, image, block)"], cases, 18, max_extent=8)
    for wrong in ({"image": i64(5, 5)}, {"block": i64(0, 2)}, {"block": i64(1 << 40, 2)}):
        assert_status(session, cases[0] | wrong, Status.SHAPE)


def test_max_unpool_checks_its_indices():
    nodes = ["MaxUnpool <kernel_shape = [2, 2], strides = [2, 2], pads = [1, 0, 0, 0]> (x, at)"]
    feeds = {"x": normal(1, 2, 2, 2), "at": i64(0, 3, 3, 11, 12, 15, 20, 23).reshape(1, 2, 2, 2)}
    session = check_each(nodes, [feeds], 11)
    for shift in (-1, 1):
        assert_status(session, feeds | {"at": feeds["at"] + shift}, Status.INDEX)


def test_average_pool_grad_spreads_each_element_over_its_window():
    x, expected = normal(2, 3, 4, 3), np.zeros((2, 3, 11, 7), np.float32)
    for i, j in itertools.product(range(4), range(3)):
        expected[..., max(2 * i - 1, 0) : 2 * i + 2, max(j - 1, 0) : j + 1] += x[..., i : i + 1, j : j + 1] / 6
    attributes = "kernel_shape = [3, 2], strides = [2, 1], pads = [1, 0, 1, 2], count_include_pad = 1"
    check({f"AveragePoolGrad <{attributes}> (x)": expected}, {"x": x}, 18)


def test_a_length_too_short_for_the_kernel_is_a_run_time_error():
    model = model_of(["Conv (x, w)"], {"x": normal(1, 4, 3)}, 17, {"x": [1, 4, "n"]}, w=(2, 4, 3))
    session, fitting = load(model, dims={"n": (1, 8)}), {"x": normal(1, 4, 3)}
    compare(session, fitting, run_onnx_runtime(model, fitting))
    assert_status(session, {"x": normal(1, 4, 2)}, Status.SHAPE)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("Conv <group = 2> (x, w)", "do not fit together in 2 groups"),
        ("Conv <kernel_shape = [2]> (x, w)", "the weight is"),
        ("Conv <strides = [0]> (x, w)", "must be positive"),
        ('Conv <auto_pad = "SAME"> (x, w)', "auto_pad is 'SAME'"),
        ("ConvTranspose <group = 3> (x, w)", "do not fit together in 3 groups"),
        ("ConvTranspose <output_padding = [-1]> (x, w)", "none negative"),
        ("ConvTranspose <pads = [5, 5]> (x, w)", "the output's shape"),
        ("MaxPool <kernel_shape = [6]> (x)", "does not fit into"),
        ("MaxPool <kernel_shape = [2, 2]> (x)", "must fit 1 spatial axes"),
        ("LpPool <kernel_shape = [2], p = 0> (x)", "p is 0"),
        ("AveragePoolGrad <kernel_shape = [2], ceil_mode = 1> (x)", "only defined for"),
    ],
)
def test_refusals(node, message):
    assert_refused(node, {"x": normal(1, 4, 5)}, 22, message, w=(4, 4, 3))
