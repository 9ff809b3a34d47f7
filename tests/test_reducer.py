"""The reducer, with commands that look for an operator's name in the file."""

import re
import tempfile

import numpy as np
import onnx
import pytest

from onnx_strata import CompileError, GraphBuilder
from onnx_strata.opt.reducer import reduce_model
from support import parse, random_inputs, run_onnx_runtime


def chain(length, **others):
    """Relu nodes, with other operators at the given positions."""
    g, at = GraphBuilder(), {position: op_type for op_type, position in others.items()}
    value = g.op.MatMul(g.input("x", np.float32, ["n", 3]), np.ones((3, 5), np.float32))
    for position in range(length):
        value = getattr(g.op, at.get(position, "Relu"))(value)
    g.output(value)
    return g.model()


def reduced(model, command):
    """The operators left, the number of runs, and the model."""
    log = []
    small = reduce_model(model, command, log.append)
    onnx.checker.check_model(small, full_check=True)
    return [node.op_type for node in small.graph.node], int(re.search(r"(\d+) runs", log[-1])[1]), small


def test_one_node_is_found_in_a_logarithmic_number_of_runs():
    op_types, runs, small = reduced(chain(255, Tanh=100), "! grep -q Tanh {}")
    assert op_types == ["Tanh"]
    assert runs <= 2 * 8 + 3
    assert len(small.graph.input) == 1 and not small.graph.initializer
    assert run_onnx_runtime(small, random_inputs(small, n=2))[0].shape == (2, 5)


def test_two_distant_nodes_are_both_kept():
    op_types, runs, _ = reduced(chain(255, Tanh=10, Cosh=200), "! (grep -q Tanh {} && grep -q Cosh {})")
    assert op_types == ["Tanh", "Cosh"]
    assert runs <= 4 * 8 + 6


@pytest.mark.parametrize(
    "command",
    [
        "grep -q Tanh {} && exit 3; exit 4",
        "grep -q Tanh {} && echo error: tanh >&2 || echo error: invalid model >&2; exit 1",
        "grep -q Tanh {} || exit 0; echo note: $(grep -ao Relu {}) >&2; echo error: /$$/a.c: $(wc -c <{}) >&2; exit 1",
    ],
)
def test_the_failure_stays_the_same_apart_from_numbers_and_paths(command):
    assert reduced(chain(9, Tanh=6), command)[0] == ["Tanh"]


@pytest.mark.parametrize("command", ["! grep -q Tanh", "! grep -q Tanh '{}'"])
def test_the_file_is_quoted_and_appended_if_need_be(command, tmp_path, monkeypatch):
    (folder := tmp_path / "it's a folder").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    assert reduced(chain(4, Tanh=1), command)[0] == ["Tanh"]


def test_a_subgraphs_captures_become_inputs_and_unused_functions_go():
    text = """(float[2] x, bool flag) => (float[2] y) {
        a = local.F(x)
        y = If(flag) <then_branch = t () => (float[2] r) { r = Tanh(a) },
                      else_branch = e () => (float[2] s) { s = Neg(a) }>
    }
    <domain: "local", opset_import: ["": 17]> F(v) => (w) { w = Abs(v) }"""
    op_types, _, small = reduced(parse(text, domains={"local": 1}), "! grep -q Tanh {}")
    assert (op_types, [value.name for value in small.graph.input], len(small.functions)) == (["If"], ["flag", "a"], 0)


def test_a_node_whose_result_has_no_type_stays_with_its_reader():
    model = parse("(float[2] x) => (float[2] y) { a = Abs(x) b = my.Odd(a) y = Tanh(b) }", domains={"my": 1})
    assert reduced(model, "! grep -q Tanh {}")[0] == ["Odd", "Tanh"]


@pytest.mark.parametrize(
    ("command", "message"), [("true", "the command succeeds"), ("./no-such-program", "cannot run the command")]
)
def test_the_command_must_run_and_fail(command, message):
    with pytest.raises(CompileError, match=message):
        reduce_model(chain(1), command)
