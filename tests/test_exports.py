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
