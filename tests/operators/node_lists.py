"""Models that hold many independent nodes, so that one C build checks them all."""

import json

import numpy as np
import onnx
import pytest

import onnx_strata
from onnx_strata.dialects.diagnostics import CompileError, RunError
from support import assert_same, load, parse, run_onnx_runtime

BOTH = ("generic", "native")
MS = "com.microsoft"


def spelt(op, operands, **attributes):
    """A node in ONNX's text syntax."""
    values = (f"{name} = {json.dumps(value, ensure_ascii=False)}" for name, value in attributes.items())
    return f"{op} <{', '.join(values)}> ({operands})" if attributes else f"{op} ({operands})"


def model_of(nodes, feeds, opset, shapes=None, **weights):
    """Every value is an output. A node without `name =` has one result; `shapes` names the inputs' dimensions."""
    lines = [node if " = " in node.split("<")[0] else f"out{n} = {node}" for n, node in enumerate(nodes)]
    domains = {MS: 1} if any(MS in node for node in nodes) else {}
    model = parse("() => () {" + "\n".join(lines) + "}", opset, domains, **weights)
    for name, array in feeds.items():
        element = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.input.append(
            onnx.helper.make_tensor_value_info(name, element, (shapes or {}).get(name, array.shape))
        )
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for node in model.graph.node for name in node.output)
    return model


def compare(session, feeds, expected, tolerance=2e-5):
    for port, ours, theirs in zip(session.get_outputs(), session.run(None, feeds), expected, strict=True):
        try:
            assert_same([ours], [np.asarray(theirs)], tolerance)
        except AssertionError as error:
            error.add_note(f"in output {port.name}")
            raise


def check(nodes, feeds, opset, targets=("generic",), tolerance=2e-5, **weights):
    """The nodes give ONNX Runtime's results; or, given as a dict, the arrays in it."""
    model = model_of(nodes, feeds, opset, **weights)
    expected = list(nodes.values()) if isinstance(nodes, dict) else run_onnx_runtime(model, feeds)
    for target in targets:
        compare(load(model, target), feeds, expected, tolerance)


def check_each(nodes, cases, opset, shapes=None, weights=None, **options):
    """One build gives ONNX Runtime's results for each case of inputs. Returns that build."""
    model = model_of(nodes, cases[0], opset, shapes, **weights or {})
    session = load(model, **options)
    for feeds in cases:
        compare(session, feeds, run_onnx_runtime(model, feeds))
    return session


def check_cases(model, cases, **options):
    """A build for each of two targets gives ONNX Runtime's results for each case of inputs. Returns the last build."""
    for target in BOTH:
        session = load(model, target, **options)
        for feeds in cases:
            assert_same(session.run(None, feeds), run_onnx_runtime(model, feeds))
    return session


def assert_status(session, feeds, status):
    with pytest.raises(RunError) as raised:
        session.run(None, feeds)
    assert raised.value.status is status


def assert_refused(node, feeds, opset, message, **weights):
    with pytest.raises(CompileError, match=message):
        onnx_strata.compile(model_of([node], feeds, opset, **weights))


def normal(*shape, dtype=np.float32):
    return np.asarray(np.random.default_rng([7, *shape]).standard_normal(shape)).astype(dtype)


def integers(low, high, *shape, dtype=np.int64):
    return np.asarray(np.random.default_rng([high - low, *shape]).integers(low, high, shape)).astype(dtype)


def i64(*values):
    return np.array(values, np.int64)
