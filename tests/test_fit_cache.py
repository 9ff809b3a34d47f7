"""Large tensors in strips of rows, and tensors that are only addressed, against ONNX Runtime."""

import numpy as np
import pytest

from onnx_strata.dialects import loop
from support import assert_matches, assert_same, load, parse, program_ops, random_inputs, run_onnx_runtime


def bottleneck(outputs="float y"):
    return parse(
        f"""(float[1, 5, 101, 93] x) => ({outputs}) {{
            a = Conv(x, expand)  wide = Relu(a)  turned = Transpose<perm = [0, 2, 3, 1]>(wide)
            b = Conv<group = 70, pads = [1, 1, 1, 1]>(wide, depthwise)
            p = MaxPool<kernel_shape = [3, 3], strides = [2, 2]>(b)
            y = Conv(p, project)
        }}""",
        expand=(70, 5, 1, 1),
        depthwise=(70, 1, 3, 3),
        project=(19, 70, 1, 1),
    )


def is_streamed(model, **options):
    return bool(program_ops(model, loop.WhileOp, **options))


@pytest.mark.parametrize("outputs", ["float y", "float y, float turned"])
def test_strips_give_the_bits_of_whole_tensors_on_threads(outputs):
    model = bottleneck(outputs)
    assert is_streamed(model) and not is_streamed(model, threads=2)
    feeds = random_inputs(model)
    streamed = load(model, "native").run(None, feeds)
    assert_same(streamed, run_onnx_runtime(model, feeds))
    assert_same(load(model, "native", threads=2).run(None, feeds), streamed, 0)


def test_winograd_keeps_its_convolutions():
    model = parse(
        """(float[1, 3, 96, 96] x) => (float y) {
            a = Conv(x, first)  b = Conv<pads = [1, 1, 1, 1]>(a, dense)
            p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(b)  y = Conv(p, last)
        }""",
        first=(48, 3, 1, 1),
        dense=(48, 48, 3, 3),
        last=(16, 48, 1, 1),
    )
    ops = program_ops(model, loop.Statement)
    assert any(isinstance(op, loop.BufferOp) and op.buffer.endswith("factors") for op in ops)
    assert not any(isinstance(op, loop.WhileOp) for op in ops)


ADDRESSED = {
    "channel shuffle": """b = Conv<group = 4>(a, grouped)
        c = Reshape(b, split)  d = Transpose<perm = [0, 2, 1, 3, 4]>(c)
        e = Reshape(d, plain)  f = Conv<group = 32, pads = [1, 1, 1, 1]>(e, depthwise)  y = Conv(f, w32)""",
    "branches": "b = Conv(a, w32)  c = Conv(a, other)  bc = Concat<axis = 1>(b, c)  y = Conv(bc, w64)",
    "dense block": """b = Conv(a, w32)  ab = Concat<axis = 1>(a, b)  c = Conv(ab, w64)
        abc = Concat<axis = 1>(ab, c)  y = Conv(abc, w96)""",
    "skip": """b = Conv<strides = [2, 2]>(a, w32)  c = ConvTranspose<strides = [2, 2]>(b, up)
        ac = Concat<axis = 1>(a, c)  y = Conv(ac, w64)""",
}


@pytest.mark.parametrize(("name", "copies"), [("channel shuffle", 0), ("branches", 0), ("dense block", 1), ("skip", 2)])
def test_shuffles_and_joins_are_addressing(name, copies):
    """An operand of a join that is read elsewhere too may be copied, and ConvTranspose spreads its result by a copy."""
    body = ADDRESSED[name]
    model = parse(
        f"(float[1, 3, 10, 10] x) => (float y) {{ a = Conv(x, first)  {body} }}",
        first=(32, 3, 1, 1),
        grouped=(32, 8, 1, 1),
        depthwise=(32, 1, 3, 3),
        other=(32, 32, 1, 1),
        up=(32, 32, 2, 2),
        split=np.array([1, 4, 8, 10, 10]),
        plain=np.array([1, 32, 10, 10]),
        **{f"w{n}": (32, n, 1, 1) for n in (32, 64, 96)},
    )
    assert len(program_ops(model, loop.CallOp)) <= body.count("Conv") + 1 + copies
    assert_matches(model, targets=["native"])
