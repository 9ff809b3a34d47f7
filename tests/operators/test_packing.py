"""Pack, Unpack and the GGUF formats. ONNX Runtime has none of them, so onnx's reference gives the expected values."""

import re

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from node_lists import assert_refused, assert_status, compare, integers, model_of
from onnx_strata.dialects.diagnostics import Status
from support import load

FORMATS = re.findall(r"\| (gguf:\w+) \| \w+ \| (\d+) \| (\d+) \|", onnx.defs.get_schema("DequantizePacked").doc)


def test_pack_and_unpack():
    groupings = [(f"bits={bits}", 2**bits) for bits in (1, 3, 4, 7, 8)]
    groupings += [(f"radix={radix}, group_size={size}", radix) for radix, size in [(3, 5), (5, 3), (3, 39), (255, 7)]]
    nodes, feeds = [], {}
    for n, (options, radix) in enumerate(groupings):
        feeds[f"x{n}"] = integers(0, radix, 11, 43, dtype=np.uint8)
        for axis, word, count in [(0, onnx.TensorProto.UINT32, "rows"), (-1, onnx.TensorProto.UINT8, "columns")]:
            nodes.append(f"{count}{n} = Pack<{options}, axis={axis}, output_type={word}>(x{n})")
            nodes.append(f"Unpack<{options}, axis={axis}>({count}{n}, {count})")
    model = model_of(nodes, feeds, 29, rows=np.int64(11), columns=np.int64(43))
    compare(load(model), feeds, ReferenceEvaluator(model).run(None, feeds))


def test_codes_and_counts_at_run_time():
    feeds = {"x": np.uint8([1, 7, 2, 5, 3]), "count": np.array(5)}
    model = model_of(["p = Pack<bits=3>(x)", "Unpack<bits=3>(p, count)"], feeds, 29, {"x": ["n"]})
    session = load(model, dims={"n": (0, 9)})
    for n in (5, 2, 0):
        case = {"x": feeds["x"][:n], "count": np.array(n)}
        compare(session, case, ReferenceEvaluator(model).run(None, case))
    for count in (-1, 2, 6, 1 << 40):
        assert_status(session, feeds | {"count": np.array(count)}, Status.SHAPE)
    assert_status(session, feeds | {"x": np.uint8([1, 8, 2, 5, 3])}, Status.INDEX)


@pytest.mark.parametrize("target", ["generic", "native"])
def test_every_gguf_format_on_random_bytes(target):
    feeds = {f"x{n}": integers(0, 256, 64 * int(length), dtype=np.uint8) for n, (*_, length) in enumerate(FORMATS)}
    feeds[f"x{FORMATS.index(('gguf:mxfp4', '32', '17'))}"][:68:17] = [0, 1, 2, 255]
    nodes = [
        f'DequantizePacked<format="{name}", shape=[32, {2 * int(elements)}]>(x{n})'
        for n, (name, elements, _) in enumerate(FORMATS)
    ]
    model = model_of(nodes, feeds, 29)
    with np.errstate(all="ignore"):
        expected = ReferenceEvaluator(model).run(None, feeds)
    for (name, *_), ours, theirs in zip(FORMATS, load(model, target).run(None, feeds), expected, strict=True):
        np.testing.assert_array_equal(ours, theirs, name)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("Pack(x)", "either bits, or both radix and group_size"),
        ("Pack<bits=2, radix=3>(x)", "bits excludes radix"),
        ("Pack<bits=9>(x)", "must be from 1 to 8"),
        ("Pack<radix=3, group_size=40>(x)", "its power 40"),
        ("Unpack<bits=4>(x, count)", "the count of codes does not fit"),
        ('DequantizePacked<format="gguf:q9", shape=[32]>(x)', "gguf:q9"),
        ('DequantizePacked<format="gguf:q4_0", shape=[2, 16]>(x)', "whole blocks of 32"),
        ('DequantizePacked<format="gguf:q8_0", shape=[32]>(x)', r"must have shape \[34\]"),
    ],
)
def test_refusals(node, message):
    assert_refused(node, {"x": np.zeros(18, np.uint8)}, 29, message, count=np.int64(3))
