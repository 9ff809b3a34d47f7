"""A process that compiles many models keeps none of them."""

import gc

import numpy as np
import pytest

import onnx_strata
from onnx_strata.dialects.core import ConstantOp
from support import parse


def constants_alive():
    while gc.collect():  # an interned expression lets go of its tensor only once it has been collected itself
        pass
    return sum(isinstance(each, ConstantOp) for each in gc.get_objects())


@pytest.mark.parametrize("target", ["generic", "x86-64-v3"])
def test_a_model_with_a_uint8_input_leaves_no_weights_behind(target):
    graph = "(uint8[4,64] x) => (float y) { c = Cast<to = 1>(x)  d = Sub(c, mean)  y = MatMul(d, w) }"
    before = constants_alive()
    onnx_strata.compile(parse(graph, mean=(64,), w=np.ones([64, 64], np.float32)), target=target)
    assert constants_alive() <= before
