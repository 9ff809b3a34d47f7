"""Export: what comes out is valid, keeps the model's interface, and computes the same in ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnx import AttributeProto, helper

from onnx_strata import CompileError, GraphBuilder
from onnx_strata.dialects.core import graph_of
from onnx_strata.dialects.text import parse_module, print_module
from onnx_strata.export.exporter import export_model, write_onnx
from onnx_strata.passes.onnx.infer_types import infer_types
from onnx_strata.reading.input_shapes import set_input_shapes
from onnx_strata.reading.model_file import read_model
from support import assert_same, imported, parse, random_inputs, run_onnx_runtime

ONNX_PASSES = ("inline-functions", "fold-constants", "simplify-shapes", "merge-affine", "fold-scales")


def exported(module):
    """By way of printed IR, which must hold all that export needs."""
    model = export_model(parse_module(print_module(module)))
    onnx.checker.check_model(model, full_check=True)
    return model


def round_trip(model, passes=(), **extents):
    result, feeds = exported(imported(model, *passes)), random_inputs(model, **extents)
    assert_same(run_onnx_runtime(result, feeds), run_onnx_runtime(model, feeds))
    return result


def op_types(model):
    return [node.op_type for node in model.graph.node]


def test_the_interface_and_the_metadata_are_kept():
    g = GraphBuilder(name="net")
    g.input("unused", np.int8, [2])
    g.output(g.op.Relu(g.input("x", np.float32, ["n", None, 3]), name="act", outputs=["y"]))
    model = g.model()
    model.graph.output[0].type.tensor_type.shape.dim[1].dim_param = "m"
    model.graph.doc_string = "the graph"
    model.MergeFrom(onnx.ModelProto(doc_string='two\n"lines"', domain="org.example", model_version=7))
    model.producer_name, model.producer_version = "tool", "1.2"
    helper.set_model_props(model, {"labels": "café"})
    assert exported(imported(model)) == model


def test_a_fixed_dimension_reaches_the_outputs():
    module = imported(parse("(float[n,3] x) => (float[n,3] y) { y = Relu(x) }"))
    set_input_shapes(module, {"n": 4})
    infer_types(module)
    assert exported(module).graph.output[0] == helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [4, 3])


def test_an_output_may_be_an_input_or_a_constant():
    model = parse("(float[2] x) => (float[2] x, float[2] w, float[2] y) { y = Neg(w) }", w=(2,))
    assert op_types(round_trip(model, ONNX_PASSES)) == []


def test_outputs_that_a_pass_made_one_value_keep_their_names():
    model = exported(parse_module('strata.graph (%x: f32[2]) -> ("a", "b") { strata.return %x, %x }'))
    assert [(list(node.input), list(node.output)) for node in model.graph.node] == [(["x"], ["a"]), (["x"], ["b"])]


def test_initializers_of_ir_version_3_stay_constants():
    model = parse("(float[2] x, float[2] w) => (float[2] y) { y = Add(x, w) }", opset=8, w=(2,))
    model.ir_version = 3
    assert [value.name for value in exported(imported(model)).graph.input] == ["x"]


@pytest.mark.parametrize("passes", [(), ONNX_PASSES])
def test_subgraphs_with_captures_and_repeated_names(passes):
    model = parse(
        """(float[3] x, bool flag) => (float[3] last, float[4,3] all) <int64 trips = {4}, float half = {0.5}> {
            last, all = Loop(trips, "", x) <body = b (int64 i, bool go, float[3] s)
                                                   => (bool go, float[3] t, float[3] u) {
                t = If(flag) <
                    then_branch = a () => (float[3] r) { k = Neg(half) r = Mul(s, k) },
                    else_branch = c () => (float[3] r) { k = Constant<value = float[3] {1, 2, 3}>() r = Neg(k) }>
                u = Add(t, x)
            }>
        }"""
    )
    result = round_trip(model, passes)
    body, original = (each.graph.node[0].attribute[0].g for each in (result, model))
    assert [value.type for value in body.input] == [value.type for value in original.input]


FUNCTIONS = """
    (float[4] x) => (float[4] y) {
        a = local.Leak<slope = 0.5>(x)
        b = local.Leak<slope = 0.5>(a)
        y = local.Leak(b)
    }
    <domain: "local", opset_import: ["": 17]>
    Leak<slope: float = 0.25>(v) => (w) {
        one = Constant<value_float = 1.0>()
        s = Sub(v, one)
        w = LeakyRelu<alpha: float = @slope>(s)
    }
"""


def test_calls_with_equal_bodies_share_a_function():
    result = round_trip(parse(FUNCTIONS, domains={"local": 1}), ["fold-constants"])
    assert op_types(result) == ["Leak", "Leak", "Leak_1"]
    assert len(result.functions) == 2


def test_inlined_functions_get_unique_names():
    model = parse(FUNCTIONS, domains={"local": 1})
    model.functions[0].node[1].name = "subtract"
    assert op_types(round_trip(model, ONNX_PASSES)) == ["Sub", "LeakyRelu"] * 3


def test_a_domain_that_only_a_function_imports_is_imported():
    text = """(float[1,2] x) => (float[1,2] y) { y = local.F(x) }
        <domain: "local", opset_import: ["ai.onnx.ml": 2]> F(v) => (w) { w = ai.onnx.ml.Binarizer(v) }"""
    result = exported(imported(parse(text, domains={"local": 1}), "inline-functions"))
    assert helper.make_opsetid("ai.onnx.ml", 2) in result.opset_import


def test_an_operator_that_means_something_else_at_the_models_opset_is_refused():
    text = """(float[2,2,2] x) => (float[2,2,2] y) { y = local.F(x) }
        <domain: "local", opset_import: ["": 11]> F(v) => (w) { w = Softmax(v) }"""
    with pytest.raises(CompileError, match=r"\(Softmax\): it is written for opset 11"):
        export_model(imported(parse(text, domains={"local": 1})))


def test_a_sequence_of_maps_keeps_its_declared_type():
    g = GraphBuilder()
    g.output(g.domain("ai.onnx.ml").ZipMap(g.input("x", np.float32, [2, 2]), classlabels_strings=["a", "b"]))
    assert round_trip(g.model()).graph.output == g.model().graph.output


def test_a_custom_operator_keeps_its_attribute_types_and_declared_results():
    g = GraphBuilder()
    kind = helper.make_tensor_type_proto(onnx.TensorProto.INT8, [2])
    custom = g.domain("org.example", 3).Odd(g.input("x", np.float32, ["n", 4]), kind=kind, table=np.int8([1, 2]))
    g.output(g.op.Transpose(g.declare(custom, np.float32, ["n", 2])))
    model = g.model()
    model.graph.node[0].attribute.add(name="none", type=AttributeProto.FLOATS)
    module = imported(model)
    assert str(graph_of(module).block.last_op.operands[0].type) == "f32[2,@n]"
    assert exported(module) == model


def test_a_sparse_attribute_stays_sparse():
    values, places = (onnx.numpy_helper.from_array(each) for each in (np.float32([5]), np.int64([2])))
    g = GraphBuilder()
    constant = g.op.Constant(sparse_value=helper.make_sparse_tensor(values, places, [4]))
    g.output(g.op.Add(g.input("x", np.float32, [4]), constant))
    round_trip(g.model())


@pytest.mark.parametrize("opset", [7, 11, 13, 18, 22])
def test_a_shape_is_computed_from_the_inputs(opset):
    elements = "@n*@m + 2, (@n - 5) floordiv 3, (@n - 5) mod 3, 7 floordiv @m, @n mod @m, min(@n, @m), max(@n, 3), 9"
    model = exported(
        parse_module(
            f"""builtin.module attributes {{onnx.opsets = {{ai.onnx = {opset}}}}} {{
              strata.graph symbols(@n in 0 to inf, @m in 0 to inf) (%x: f32[@n,@m]) -> ("all", "one") {{
                %all = strata.shape i32[2,4] [{elements}]
                %one = strata.shape i64[] [@m]
                strata.return %all, %one
              }}
            }}"""
        )
    )
    for n, m in [(0, 0), (1, 2), (4, 0), (5, 3), (9, 4)]:
        everything, one = run_onnx_runtime(model, {"x": np.zeros((n, m), np.float32)})
        expected = [n * m + 2, (n - 5) // 3, (n - 5) % 3, m and 7 // m, n % m if m else n, min(n, m), max(n, 3), 9]
        assert_same([everything, one], [np.int32(expected).reshape(2, 4), np.array(m)])


def test_a_simplified_shape_chain_works_at_any_extent():
    g = GraphBuilder()
    x = g.input("x", np.float32, ["n", "m", 6])
    rows = g.op.Mul(g.op.Shape(x, end=1), g.op.Shape(x, start=1, end=2))
    g.output(g.declare(g.op.Reshape(x, g.op.Concat(rows, [2, 3], axis=0)), np.float32, ["rows", 2, 3]))
    assert "strata.shape" in print_module(imported(g.model(), *ONNX_PASSES))
    round_trip(g.model(), ONNX_PASSES, n=3, m=5)


def test_large_tensors_go_to_a_file_beside_the_model(tmp_path):
    model = parse("(float[2,33] x) => (float[2,33] y) { a = MatMul(x, v) y = MatMul(a, w) }", v=(33, 33), w=(33, 33))
    assert write_onnx(imported(model), tmp_path / "small.onnx") == [tmp_path / "small.onnx"]
    written = write_onnx(imported(model), tmp_path / "large.onnx", threshold=5000)
    assert [path.name for path in written] == ["large.onnx.data", "large.onnx"]
    assert written[1].stat().st_size < 1000
    onnx.checker.check_model(written[1], full_check=True)
    feeds = random_inputs(model)
    assert_same(run_onnx_runtime(onnx.load(written[1]), feeds), run_onnx_runtime(model, feeds), 0)


@pytest.mark.parametrize("element", ["INT4", "BOOL", "BFLOAT16", "STRING"])
def test_every_kind_of_element_survives_external_data(element, tmp_path):
    dtype = helper.tensor_dtype_to_np_dtype(onnx.TensorProto.DataType.Value(element))
    numbers = np.arange(3001) % 5
    array = (numbers.astype(str) if element == "STRING" else numbers).astype(dtype)
    g = GraphBuilder()
    g.output(g.constant(array))
    *data, path = write_onnx(imported(g.model()), tmp_path / "model.onnx", threshold=0)
    assert len(data) == (element != "STRING")
    np.testing.assert_array_equal(onnx.numpy_helper.to_array(onnx.load(path).graph.initializer[0]), array)


def test_the_extension_chooses_the_format(tmp_path):
    model = parse("(float[5] x) => (float[5] y) { y = Add(x, w) }", w=(5,))
    (path,) = write_onnx(imported(model), tmp_path / "model.json")
    assert read_model(path).proto.graph.initializer == model.graph.initializer


def test_a_lower_level_is_refused_and_the_old_file_stays(tmp_path):
    (path := tmp_path / "model.onnx").write_text("old")
    with pytest.raises(CompileError, match="the IR is at the tensor level"):
        write_onnx(imported(parse("(float[2] x) => (float[2] y) { y = Relu(x) }"), "lower-to-tensor"), path)
    assert path.read_text() == "old"


def test_an_output_without_a_type_is_refused():
    module = parse_module('strata.graph (%x: f32[2]) -> ("y") { %y = onnx.my.Op(%x) : ?\n strata.return %y }')
    with pytest.raises(CompileError, match="output 'y' has no type"):
        export_model(module)
