"""Pictures, checked in the text that Graphviz draws."""

from xml.etree import ElementTree

import numpy as np
import pytest

import onnx_strata
from onnx_strata import GraphBuilder
from onnx_strata.opt.picture import to_dot, to_svg
from support import imported, require


def layer(name="x"):
    g = GraphBuilder()
    product = g.op.MatMul(g.input(name, np.float32, [2, 3]), np.ones((3, 5), np.float32), name="dense")
    g.output(g.op.Relu(product, name="act", outputs=["y"]))
    return g.model()


def drawn_text(module):
    require("dot")
    return [each.text.strip() for each in ElementTree.fromstring(to_svg(module)).iterfind(".//{*}text")]


def test_nodes_have_their_names_and_edges_their_types():
    assert {"x", "onnx.MatMul", "dense", "onnx.Relu", "y", "f32[2,3]", "f32[2,5]"} <= {*drawn_text(imported(layer()))}


def test_fused_nodes_share_a_cluster():
    assert "subgraph" not in to_dot(imported(layer(), "lower-to-tensor"))
    _, rest = to_dot(imported(layer(), "lower-to-tensor", "fuse-elementwise")).split("subgraph")
    cluster = rest.partition("}")[0]
    assert "MatMul\\ndense" in cluster and "Relu\\nact" in cluster


def test_subgraphs_are_drawn():
    g = GraphBuilder()
    x, then, otherwise = g.input("x", np.float32, [2]), g.subgraph(), g.subgraph()
    then.output(then.op.Neg(x))
    otherwise.output(otherwise.op.Abs(x))
    g.output(g.op.If(g.input("flag", bool, []), then_branch=then, else_branch=otherwise))
    assert {"onnx.If", "then_branch", "onnx.Neg", "else_branch", "onnx.Abs"} <= {*drawn_text(imported(g.model()))}


@pytest.mark.parametrize(
    ("name", "shown"),
    [(name, name) for name in ('a"]; b [label="c', "<b>&lt;é</b>", "\\N\\", "{a|b}")] + [("a\n\0", "a\\n\\x00")],
)
def test_names_stay_text(name, shown):
    assert shown in drawn_text(imported(layer(name)))


def test_the_loop_level_is_refused():
    with pytest.raises(onnx_strata.CompileError, match="the IR is at the loop level"):
        to_dot(onnx_strata.compile(layer()).module)


def test_svg_without_graphviz_says_so(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(onnx_strata.CompileError, match="install Graphviz"):
        to_svg(imported(layer()))
