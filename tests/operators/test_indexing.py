"""Operators that move, index, select and sort elements."""

import itertools

import ml_dtypes
import numpy as np
import pytest

from node_lists import BOTH, assert_refused, assert_status, check, check_each, compare, i64, integers, model_of, normal
from onnx_strata.dialects.diagnostics import Status
from support import load

HUGE = np.iinfo(np.int64).max


@pytest.mark.parametrize("dtype", ["complex64", "complex128", "object", "bool", "bfloat16"])
def test_movement_of_types_without_arithmetic(dtype):
    numbers = integers(0, 4, 1, 4, 2, 2)
    x = np.array(["", "a", "bc", "é"], object)[numbers] if dtype == "object" else numbers.astype(dtype)
    x = x + 1j * x[:, ::-1] if "complex" in dtype else x
    zero, marks = np.array("" if dtype == "object" else 0, dtype), np.array([True, False, True, True])
    padded, scattered = np.full((1, 4, 3, 3), zero), x.copy()
    padded[:, :, 1:, :2], scattered[0] = x, x[0, ::-1]
    cases = {
        "Transpose(x)": x.T,
        "Concat<axis=2>(x, x)": np.concatenate([x, x], 2),
        "flipped = Slice(x, last, before, one, last)": x[:, ::-1],
        "Pad(x, pads)": padded,
        'Pad<mode="edge">(x, pads)': np.pad(x, [(0, 0), (0, 0), (1, 0), (0, 1)], "edge"),
        "Tile(x, repeats)": np.tile(x, [2, 1, 1, 2]),
        "Gather<axis=1>(x, picks)": x[:, [3, -4]],
        "ScatterND(x, origin, flipped)": scattered,
        "Compress<axis=1>(x, marks)": x[:, marks],
        "NonZero(x)": np.array(np.nonzero(x != zero)),
        "Unique(x)": np.unique(x),
        "Trilu(x)": np.where(np.tri(2, dtype=bool).T, x, zero),
        "DepthToSpace<blocksize=2>(x)": x.reshape(2, 2, 2, 2).transpose(2, 0, 3, 1).reshape(1, 1, 4, 4),
    }
    weights = {"last": i64(-1), "before": i64(-HUGE), "one": i64(1), "pads": i64(0, 0, 1, 0, 0, 0, 0, 1)}
    weights |= {"repeats": i64(2, 1, 1, 2), "picks": i64(3, -4), "origin": i64([0])}
    check(cases, {"x": x, "marks": marks}, 28, tolerance=0, **weights)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint2])
def test_movement_of_packed_integers(dtype):
    x = integers(0, 4, 3, 5).astype(dtype)
    cases = {"Transpose(x)": x.T, 'Pad<mode="wrap">(x, pads)': np.pad(x, [(1, 0), (2, 1)], "wrap")}
    check(cases, {"x": x}, 25, BOTH, pads=i64(1, 2, 0, 1))


def test_old_attribute_forms():
    x = normal(2, 4)
    cases = {
        "Concat(x, x)": np.concatenate([x, x], 1),
        "Pad<paddings=[0,1,0,2],value=1.5>(x)": np.pad(x, [(0, 0), (1, 2)], constant_values=1.5),
        "Slice<starts=[1],ends=[-1],axes=[1]>(x)": x[:, 1:-1],
        "Tile(x, three, one)": np.tile(x, [1, 3]),
    }
    check(cases, {"x": x}, 1, three=np.float32(3), one=np.float32(1))
    nodes = [
        "a, b = Split<axis=1,split=[1,3]>(x)",
        "values, places = TopK<k=2>(x)",
        "Scatter<axis=1>(x, places, values)",
    ]
    check(
        [*nodes, 'Pad<pads=[1,0,0,3],mode="reflect">(x)', "OneHot(places, depth, ends)"],
        {"x": x},
        9,
        depth=i64(4),
        ends=(2,),
    )


def test_slice_driven_by_data():
    bounds = [-HUGE, -9, -2, 0, 3, 6, 1 << 40]
    cases = [
        {"x": normal(n, 2), "start": i64(start), "end": i64(end), "step": i64(step)}
        for n, start, end, step in itertools.product((1, 6), bounds, bounds, (1, 2, -1, -4))
    ]
    session = check_each(
        ["Slice(x, start, end, axes, step)"], cases, 13, {"x": ["n", 2]}, {"axes": i64(0)}, dims={"n": (0, 6)}
    )
    assert_status(session, cases[0] | {"step": i64(0)}, Status.VALUE)
    compare(session, cases[-1] | {"x": normal(0, 2)}, [normal(0, 2)])


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pad_driven_by_data(mode):
    x = normal(3, 4)
    session = load(
        model_of([f'Pad<mode="{mode}">(x, pads)'], {"x": x, "pads": i64(0, 0, 0, 0)}, 19), "native", max_extent=12
    )
    for pads in ([0, 0, 0, 0], [2, 1, 0, 3], [5, 0, 4, 8], [-1, 1, 1, -2]):
        cut = x[max(-pads[0], 0) :, : 4 + min(pads[3], 0)]
        compare(session, {"x": x, "pads": i64(*pads)}, [np.pad(cut, np.maximum(pads, 0).reshape(2, 2).T, mode)])
    assert_status(session, {"x": x, "pads": i64(0, 0, 0, 9)}, Status.BOUND)
    assert_status(session, {"x": x, "pads": i64(-4, 0, 0, 0)}, Status.SHAPE)
    if mode != "constant":
        assert_status(session, {"x": x, "pads": i64(-3, 0, 1, 0)}, Status.SHAPE)


@pytest.mark.parametrize("node", ["Tile(x, sizes)", "Expand(x, sizes)", "CenterCropPad(square, sizes)"])
def test_shapes_driven_by_data(node):
    fixed = {"x": normal(3, 1), "square": normal(4, 4)}
    cases = [fixed | {"sizes": i64(*sizes)} for sizes in [(1, 1), (3, 9), (1, 5), (3, 0)]]
    session = check_each([node], cases, 18, max_extent=9)
    for sizes, status in [((1, 10), Status.BOUND), ((1, HUGE), Status.BOUND), ((1, -1), Status.SHAPE)]:
        assert_status(session, fixed | {"sizes": i64(*sizes)}, status)


@pytest.mark.parametrize("dtype", ["int16", "int64", "float32"])
def test_range_driven_by_data(dtype):
    def feeds(*numbers):
        return {name: np.array(n, dtype) for name, n in zip(("start", "limit", "delta"), numbers)}

    cases = [feeds(*numbers) for numbers in [(0, 8, 1), (5, -4, -3), (3, 3, 1), (4, 0, 2), (-30000, 30000, 9000)]]
    session = check_each(["Range(start, limit, delta)"], cases, 11, max_extent=8)
    assert_status(session, feeds(0, 9, 1), Status.BOUND)
    assert_status(session, feeds(0, 4, 0), Status.VALUE)


def test_range_of_floats_is_counted_in_doubles():
    ends = [(0.1, 0.4), (-0.9, 0.2), (-0.9, 0.3)]
    cases = [{"start": np.array(start, "f4"), "limit": np.array(limit, "f4")} for start, limit in ends]
    check_each(["Range(start, limit, delta)"], cases, 11, None, {"delta": np.float32(0.1)}, max_extent=12)


def test_range_whose_span_is_past_an_index():
    weights = {"start": np.int64(0), "delta": np.int64(10**9)}
    check_each(["Range(start, limit, delta)"], [{"limit": np.array(7 * 10**9 + 1)}], 11, None, weights, max_extent=8)


def test_range_of_halves_is_computed_wider():
    ends = {"start": np.float16(0), "limit": np.float16(3000), "delta": np.float16(1)}
    nodes = [f"Range{stash}(start, limit, delta)" for stash in ("", "<stash_type=11>")]
    check(dict.fromkeys(nodes, np.arange(3000).astype(np.float16)), {}, 27, tolerance=0, **ends)
    assert_refused("Range<stash_type=6>(start, limit, delta)", {}, 27, "stash_type is i32", **ends)


def test_split_driven_by_data():
    cases = [{"x": normal(2, 5), "sizes": i64(*sizes)} for sizes in [(1, 2, 2), (0, 5, 0)]]
    session = check_each(["a, b, c = Split<axis=-1>(x, sizes)"], cases, 13)
    for sizes in [(1, 1, 1), (6, -1, 0)]:
        assert_status(session, cases[0] | {"sizes": i64(*sizes)}, Status.SHAPE)


@pytest.mark.parametrize("target", BOTH)
def test_blocks_on_bounded_extents(target):
    nodes = [f'DepthToSpace<blocksize=2,mode="{mode}">(x)' for mode in ("DCR", "CRD")]
    nodes += ["SpaceToDepth<blocksize=3>(x)", "CenterCropPad<axes=[-2,1]>(x, window)"]
    cases = [{"x": normal(2, 8, h, 6)} for h in (3, 6, 9)]
    session = check_each(
        nodes, cases, 18, {"x": [2, 8, "h", 6]}, {"window": i64(6, 5)}, dims={"h": (1, 9)}, target=target
    )
    assert_status(session, {"x": normal(2, 8, 4, 6)}, Status.SHAPE)


@pytest.mark.parametrize(
    "node",
    [
        "Gather<axis=1>(x, i)",
        "GatherElements<axis=1>(x, i)",
        "GatherND(x, i)",
        "GatherND<batch_dims=1>(x, i)",
        'ScatterElements<axis=1,reduction="mul">(x, i, like_i)',
        'ScatterND<reduction="max">(x, i, rows)',
    ],
)
def test_indices_are_checked(node):
    feeds = {"x": normal(4, 4, 4), "i": integers(-4, 4, 4, 3, 2), "like_i": normal(4, 3, 2), "rows": normal(4, 3, 4)}
    session = check_each([node], [feeds], 18, target="native")
    for wrong in (4, -5, 1 << 32, -HUGE):
        feeds["i"][3, 2, 1] = wrong
        assert_status(session, feeds, Status.INDEX)


def test_scattered_means_do_not_overflow():
    cases, feeds = {}, {"i": i64(0, 1, 0, -3, 1)}
    for name in ("int8", "int64", "uint64"):
        low, high = np.iinfo(name).min, np.iinfo(name).max
        feeds |= {f"x_{name}": np.array([high, low, 5], name), f"u_{name}": np.array([high, low, high, 1, 3], name)}
        means = np.array([(3 * high + 1) // 4, (2 * low + 3) // 3, 5], name)
        cases[f'ScatterElements<reduction="mean">(x_{name}, i, u_{name})'] = means
    check(cases, feeds, 29)


def test_circular_cache_takes_any_position():
    cache, new, expected = normal(1, 5, 2), normal(1, 2, 2), normal(1, 5, 2)
    expected[:, [4, 0]] = new
    feeds = {"cache": cache, "new": new, "start": i64(5 * 10**10 + 4)}
    check({'TensorScatter<mode="circular">(cache, new, start)': expected}, feeds, 24)


@pytest.mark.parametrize(("dtype", "target"), [("float32", "native"), ("int64", "generic")])
def test_top_k_with_ties(dtype, target):
    nodes = [f"v{a}{n}, i{a}{n} = TopK<axis={a},largest={n}>(x, k)" for a in (0, 1) for n in (0, 1)]
    sizes = [(1, 1, 1), (9, 40, 9), (9, 40, 0), (8, 33, 2), (7, 7, 6)]
    cases = [{"x": integers(-6, 6, m, n, dtype=dtype), "k": i64(k)} for m, n, k in sizes]
    session = check_each(nodes, cases, 11, {"x": ["m", "n"]}, dims={"m": (1, 9), "n": (1, 40)}, target=target)
    for k in (-1, 2):
        assert_status(session, cases[0] | {"k": i64(k)}, Status.SHAPE)


def test_nan_sorts_last():
    x = np.float32([1, np.nan, -np.inf, np.inf, np.nan, 1])
    session = load(model_of(["v, i = TopK(x, k)", "y, first, back, n = Unique(x)"], {"x": x}, 11, k=i64(4)))
    compare(session, {"x": x}, [x[[1, 4, 3, 0]], i64(1, 4, 3, 0), *np.unique(x, True, True, True)])


def test_sorts_of_a_size_that_quadratic_ones_would_not_finish():
    x = integers(0, 1 << 18, 500_000, dtype=np.int32)
    order = np.argsort(-x, kind="stable")
    session = load(model_of(["v, i = TopK(x, k)", "y, first, back, n = Unique(x)"], {"x": x}, 11, k=i64(x.size)))
    compare(session, {"x": x}, [x[order], order, *np.unique(x, True, True, True)])


@pytest.mark.parametrize("attributes", ["sorted=1", "sorted=0", "axis=0", "axis=-2,sorted=0"])
def test_unique(attributes):
    cases = [
        {"x": integers(0, top, n, 5, 1, dtype=np.float32)} for n, top in [(1, 1), (1, 3), (2, 2), (30, 2), (9, 50)]
    ]
    check_each([f"y, first, back, n = Unique<{attributes}>(x)"], cases, 11, {"x": ["m", 5, 1]}, dims={"m": (1, 30)})


@pytest.mark.parametrize("target", BOTH)
def test_selections_feed_other_nodes(target):
    nodes = ["places = NonZero(x)", "rows = Transpose(places)", "values = GatherND(x, rows)", "ReduceSum(values)"]
    nodes += ["Compress(x, marks)", "Compress<axis=-1>(x, marks)", "Shape(places)"]
    cases = [
        {"x": integers(0, top, n, 4, dtype=np.float32), "marks": integers(0, top, 3, dtype=bool)}
        for n, top in [(1, 1), (3, 2), (5, 9)]
    ]
    check_each(nodes, cases, 13, {"x": ["n", 4]}, dims={"n": (1, 5)}, target=target)


def test_selections_of_nothing_and_of_constants():
    feeds = {"scalar": np.array(2.0), "empty": normal(0, 3), "none": np.zeros(0, bool)}
    cases = {
        "NonZero(scalar)": np.zeros((0, 1), np.int64),
        "NonZero(empty)": np.zeros((2, 0), np.int64),
        "Unique(empty)": normal(0),
        "Unique(scalar)": np.array([2.0]),
        "Compress<axis=1>(empty, none)": normal(0, 0),
        "axes = Unique(twice)": i64(0, 2),
        "Unsqueeze(empty, axes)": normal(1, 0, 1, 3),
        "NonZero(twice)": i64([0, 2]),
    }
    check(cases, feeds, 13, twice=i64(2, 0, 2))


def test_selections_stay_within_their_bounds():
    feeds = {"x": normal(3), "marks": np.array([True, False, True, False])}
    session = load(model_of(["y = Compress(x, marks)"], feeds, 11), max_extent={"y": 2})
    compare(session, feeds, [feeds["x"][[0, 2]]])
    assert_status(session, feeds | {"marks": np.array([True, True, True, False])}, Status.BOUND)
    assert_status(session, feeds | {"marks": np.array([False, False, False, True])}, Status.INDEX)


@pytest.mark.parametrize(("centred", "target"), [(0, "generic"), (1, "native")])
def test_non_max_suppression(centred, target):
    operands = ["", ", most", ", most, iou", ", most, iou, floor"]
    nodes = [f"NonMaxSuppression<center_point_box={centred}>(boxes, scores{more})" for more in operands]
    cases = [
        {
            "boxes": integers(0, 8, 2, n, 4, dtype=np.float32),
            "scores": integers(0, 20, 2, 3, n, dtype=np.float32),
            "most": i64(most),
            "iou": np.float32([iou]),
            "floor": np.float32([5]),
        }
        for n, most, iou in [(1, 3, 0.5), (60, HUGE, 0.25), (60, 4, 0.5), (17, 0, 0.1), (33, 99, 1)]
    ]
    shapes = {"boxes": [2, "n", 4], "scores": [2, 3, "n"]}
    session = check_each(nodes, cases, 11, shapes, dims={"n": (1, 60)}, target=target)
    assert_status(session, cases[0] | {"iou": np.float32([1.5])}, Status.VALUE)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ('DepthToSpace<blocksize=1,mode="RDC">(x)', "must be one of 'DCR', 'CRD'"),
        ("DepthToSpace<blocksize=2>(x)", "no multiple of 4"),
        ("SpaceToDepth<blocksize=2>(x)", "multiples of 2"),
        ("SpaceToDepth<blocksize=0>(x)", "must be positive"),
        ('Pad<mode="mirror">(x, five)', "mirror"),
        ("v, i = TopK(x, five)", "k must be from 0 to 4"),
        ("Tile(x, five)", "repeats"),
        ('ScatterND<reduction="sum">(x, origin, x)', "reduction is 'sum'"),
        ("Expand(x, data)", "no upper bound"),
    ],
)
def test_refusals(node, message):
    assert_refused(
        node, {"x": normal(1, 2, 3, 4), "data": i64(1, 1, 1, 1, 1)}, 18, message, five=i64(5), origin=i64([0])
    )
