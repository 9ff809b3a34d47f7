"""What PyTorch's exporters write, in small, at several sizes within the bounds."""

import numpy as np
import pytest

from support import assert_same, load, parse, random_inputs, run_onnx_runtime


def assert_matches_at(model, target, sizes):
    """`sizes` gives each dimension's extent in each run."""
    session = load(model, target, dims={name: (min(own), max(own)) for name, own in sizes.items()})
    for extents in zip(*sizes.values()):
        feeds = random_inputs(model, **dict(zip(sizes, extents)))
        assert_same(session.run(None, feeds), run_onnx_runtime(model, feeds))


@pytest.mark.parametrize("target", ["generic", "native"])
@pytest.mark.parametrize("stride", [1, 2])
def test_group_norm_reduces_over_a_product_of_open_extents(target, stride):
    model = parse(
        f"""(float[1,3,h,w] x) => (float y) {{
            c = Conv <strides = [{stride}, {stride}]> (x, filters)
            grouped = Reshape(c, groups)
            normal = InstanceNormalization(grouped, scale, bias)
            shape = Shape(c)
            y = Reshape(normal, shape)
        }}""",
        filters=(32, 3, 2, 2),
        groups=np.array([0, 2, -1]),
        scale=(2,),
        bias=(2,),
    )
    assert_matches_at(model, target, {"h": (4, 7, 12), "w": (12, 9, 4)})


@pytest.mark.parametrize("target", ["generic", "native"])
def test_argmax_over_shuffled_channels(target):
    """The channels are contiguous in another order than that of their numbers."""
    model = parse(
        """(float[n,2,8] x) => (int64 y) {
            shuffled = Transpose <perm = [0, 2, 1]> (x)
            rows = Flatten(shuffled)
            y = ArgMax <axis = 1> (rows)
        }"""
    )
    assert_matches_at(model, target, {"n": (1, 30)})


def test_a_count_of_a_mask_is_bounded_by_its_size():
    """x[x < 0] = 1"""
    model = parse(
        """(float[n,40] x) => (float y) {
            mask = Less(x, zero)
            found = NonZero(mask)
            places = Transpose(found)
            flat = Reshape(mask, all)
            ones = Cast <to = 7> (flat)
            count = ReduceSum(ones)
            values = Expand(one, count)
            y = ScatterND(x, places, values)
        }""",
        zero=np.float32([0]),
        one=np.float32([1]),
        all=np.array([-1]),
    )
    assert_matches_at(model, "generic", {"n": (1, 5)})
    assert load(model, dims={"n": 5}).run(None, {"x": np.full((5, 40), -1, np.float32)})[0].min() == 1
