"""A small file cannot cost unbounded time or memory, and each limit can be raised."""

import os
import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnx_strata
from commands import compile_command, opt
from onnx_strata import CompileError
from onnx_strata.dialects.limits import LIMITS
from support import assert_matches, parse

OPSETS = 'opset_import: ["": 17, "my": 1]'


def with_functions(bodies):
    functions = [f'<domain: "my", {OPSETS}> F{n}(p) => (q) {{ {body} }}' for n, body in enumerate(bodies)]
    graph = "g (float[2] x) => (float[2] y) { y = my.F0(x) }"
    return onnx.parser.parse_model("\n".join([f"<ir_version: 10, {OPSETS}>", graph, *functions]))


def doubling(depth, last="q = Neg(p)"):
    return with_functions([*(f"t = my.F{n + 1}(p) q = my.F{n + 1}(t)" for n in range(depth)), last])


def chain(depth):
    return with_functions([*(f"q = my.F{n + 1}(p)" for n in range(depth)), "q = Neg(p)"])


def loops(depth, innermost="Neg({x})"):
    nodes = f"y{depth} = " + innermost.format(x=f"x{depth}")
    for n in reversed(range(depth)):
        body = f"b (int64 i{n}, bool c{n}, float[2] x{n + 1}) => (bool c{n}, float[2] y{n + 1}) {{ {nodes} }}"
        nodes = f'y{n} = Loop(trips, "", x{n}) <body = {body}>'
    return f"(float[2] x0, int64 trips) => (float y0) {{ {nodes} }}"


def squared(times):
    steps = " ".join(f"s{n + 1} = Mul(s{n}, s{n})" for n in range(times))
    return parse(f"(float[n] a) => (int64 s{times}) {{ s0 = Shape(a) {steps} }}")


def filled(nodes, *shape, **weights):
    fill = "big = ConstantOfShape<value = int64[1] {1}>(shape)"
    return parse(f"(float[1] x) => (float y) {{ {fill} {nodes} }}", shape=np.array(shape), **weights)


SUMMED = "n = ReduceMax<keepdims = 0>(big) axes = Sub(n, one) y = Unsqueeze(x, axes)"
ONE = np.array([1])
SHORTER = "Slice({x}, zero, one)"
KEPT = "k = Constant<value = float[2] {1, 2}>() q = Add(p, k)"
REGEX = '(string[1] x) => (bool y) { y = RegexFullMatch<pattern = "[ab]*a[ab]{3}">(x) }'


def test_the_table_lists_every_limit():
    page = (Path(__file__).parents[1] / "docs/limits.md").read_text("utf-8")
    rows = re.findall(r"(?m)^\| `([a-z-]+)` \| ([0-9,]+) \|", page)
    assert {name: int(n.replace(",", "")) for name, n in rows} == {name: v.default for name, v in LIMITS.items()}


@pytest.mark.parametrize(
    ("name", "low", "model"),
    [
        ("nodes", 10, doubling(3)),
        ("nesting", 2, chain(3)),
        ("rank", 2, parse("(float[1,2,3] x) => (float y) { y = Neg(x) }")),
        ("bytes", 40, doubling(2, KEPT)),
        ("folding", 100, filled(SUMMED, 1000, one=ONE)),
        ("list", 2, filled("y = Expand(x, big)", 3)),
        ("retraces", 1, parse(loops(2, SHORTER), zero=[0], one=[1])),
        ("regex-states", 5, parse(REGEX, 20)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_limit_can_be_set(tmp_path, name, low, model):
    onnx.save(model, path := tmp_path / "m.onnx")
    compile_command(path, f"--limit={name}={low}").refused(str(path), f"limit of {low} ", f"--limit {name}=")
    with pytest.raises(CompileError, match=f"--limit {name}="):
        onnx_strata.compile(model, limits={name: low})
    compile_command(path, "-o", tmp_path / "net.c").ok()


def test_deep_calls_compile_once_the_limit_is_raised(tmp_path):
    onnx.save(chain(200), path := tmp_path / "m.onnx")
    opt(path).refused("--limit nesting=")
    opt(path, "--limit", "nesting=300").ok()
    program = onnx_strata.compile(path, limits={"nesting": 300})
    assert program.load().run(None, {"x": np.float32([1, 2])})[0].tolist() == [-1, -2]


def test_products_of_open_extents():
    with pytest.raises(CompileError, match="--limit factors="):
        onnx_strata.compile(squared(40), dims={"n": (0, 1)})
    with pytest.raises(CompileError, match="limit of 10 factors"):
        onnx_strata.compile(squared(4), dims={"n": (0, 2)}, limits={"factors": 10})
    assert onnx_strata.compile(squared(4), dims={"n": (0, 2)}).load().run(None, {"a": np.float32([0, 0])})[0] == 2**16


def test_a_high_rank_evaluates_and_compiles_once_the_limit_is_raised():
    model, x = one_node("y = Transpose(x)", "2," + "1," * 38 + "3"), np.arange(6, dtype=np.float32)
    feeds = {"x": x.reshape(2, *[1] * 38, 3)}
    with onnx_strata.use_limits({"rank": 40}):
        for runner in (onnx_strata.Evaluator(model), onnx_strata.compile(model).load()):
            assert runner.run(None, feeds)[0].ravel().tolist() == [0, 3, 1, 4, 2, 5]
    with pytest.raises(CompileError, match="--limit rank=40"):
        onnx_strata.compile(model)


@pytest.mark.parametrize(
    "fields", [{"shape": ",".join("1" * 65)}, {"node": "y = Unsqueeze(w, axes)", "w": (1,), "axes": np.arange(64)}]
)
def test_no_flag_raises_numpys_limit_on_rank(fields):
    with pytest.raises(CompileError, match=r"(?s)at 65, is past NumPy's limit of 64.*help: no flag"):
        onnx_strata.compile(one_node(**{"node": "y = Neg(x)"} | fields), limits={"rank": 99})


def test_the_limits_of_the_formats_say_what_to_do(tmp_path):
    onnx.save(one_node("y = Neg(x)", "65536,65536"), path := tmp_path / "m.onnx")
    compile_command(path).refused("limit of 2147483647 elements", "split the tensor")
    compile_command(path, "--max-string=99999999999").refused("limit of 2**30")
    os.truncate(path, 1 << 31)
    compile_command(path).refused("limit of 2 GB", "save the weights as external data")
    graph = (model := one_node("y = Neg(x)")).graph
    for _ in range(40):
        graph = graph.node.add().attribute.add(name="body").g
    path.write_bytes(model.SerializeToString())
    compile_command(path).refused("limit of ONNX's own parser", "into functions")


def test_an_unknown_limit():
    compile_command("m.onnx", "--limit", "node=5").refused("did you mean 'nodes'?")


def one_node(node, shape="1,1,4", opset=17, **weights):
    return parse(f"(float[{shape}] x) => (float y) {{ {node} }}", opset, **weights)


HUGE = 1 << 29
NGRAMS = f"""mode = "TF", min_gram_length = 1, max_gram_length = 2, max_skip_count = 0, ngram_counts = [0, {HUGE}],
    ngram_indexes = [0], pool_int64s = [1]"""
REFUSED = {
    "self-call": (with_functions(["q = my.F0(p)"]), "function 'F0' calls itself"),
    "mutual calls": (with_functions(["q = my.F1(p)", "q = my.F0(p)"]), "calls itself"),
    "doubling calls": (doubling(30), "--limit nodes="),
    "deep doubling calls": (doubling(300), "limit"),
    "deep calls": (chain(3000), "--limit nesting="),
    "nested loops": (parse(loops(12, "Concat<axis = 0>({x}, {x})")), "--limit retraces="),
    "input's rank": (one_node("y = Neg(x)", ",".join("1" * 50)), "--limit rank=50"),
    "input's huge rank": (one_node("y = Neg(x)", ",".join("1" * 5000)), "limit of 64 dimensions"),
    "Unsqueeze's rank": (one_node("y = Unsqueeze(x, axes)", axes=np.arange(40)), "--limit rank=43"),
    "Reshape's rank": (filled("y = Reshape(x, big)", 900), "limit of 64 dimensions"),
    "Expand's rank": (filled("y = Expand(x, big)", 900), "limit of 64 dimensions"),
    "long shape": (filled("y = Reshape(x, big)", 1 << 22), "--limit list="),
    "long axes": (filled("y = Unsqueeze(x, big)", 1 << 22), "--limit list="),
    "huge axes": (filled("y = Unsqueeze(x, big)", HUGE), "--limit folding="),
    "axis from a huge sum": (filled(SUMMED, HUGE, 2, one=ONE), "--limit folding="),
    "ConstantOfShape": (filled("y = Cast<to = 1>(big)", HUGE, HUGE), "limit"),
    "Range": (one_node("y = Range(a, b, a)", a=np.float32(1), b=np.float32(1e18)), "limit"),
    "n-grams": (parse(f"(int64[4] x) => (float y) {{ y = TfIdfVectorizer<{NGRAMS}>(x) }}"), "whole 1-grams"),
    "Tile": (one_node("y = Tile(x, n)", n=np.array([HUGE, HUGE, 1])), "limit"),
}
LEFT_TO_THE_C = {
    "sum": filled("n = ReduceSum(big) y = Cast<to = 1>(n)", HUGE, 3),
    "sum of a Range": one_node("r = Range(a, b, a) y = ReduceSum(r)", a=np.float32(1), b=np.float32(HUGE)),
    "sum of a Tile": one_node("t = Tile(w, n) y = ReduceMax(t)", w=(2,), n=np.array([HUGE // 2])),
    "pool": one_node(f"y = MaxPool<kernel_shape = [{HUGE}], pads = [{HUGE // 2}, {HUGE // 2}]>(w)", w=(1, 1, 4)),
    "mean": one_node(f"y = AveragePool<kernel_shape = [{HUGE}], pads = [{HUGE // 2}, {HUGE // 2}]>(x)"),
    "LRN": one_node(f"y = LRN<size = {HUGE}>(w)", w=(1, 3, 2, 2)),
    "trips": parse(loops(1).replace(", int64 trips", "").replace("float[2] x0", ""), x0=(2,), trips=np.int64(HUGE)),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refused_at_once(case):
    model, words = REFUSED[case]
    with pytest.raises(CompileError, match=words) as caught:
        onnx_strata.compile(model, max_extent=50 if case == "nested loops" else None)
    assert len(str(caught.value)) < 2000


@pytest.mark.parametrize("case", LEFT_TO_THE_C)
def test_long_work_on_constants_is_left_to_the_c(case):
    summary = onnx_strata.compile(LEFT_TO_THE_C[case]).summary
    assert summary.kernels and summary.weight_bytes < 1000


def test_what_is_not_folded_has_the_same_value():
    assert_matches(filled("n = ReduceSum(big) y = Cast<to = 1>(n)", 30, 3), targets=["generic"], limits={"folding": 0})


@pytest.mark.parametrize("depth", [40, 20_000])
def test_deeply_nested_text(depth):
    nested = "y = If(c) <then_branch = g () => (float y) {" * depth + "}>" * depth
    opt(stdin=f"<ir_version: 10, {OPSETS}> g (bool c) => (float y) {{ {nested} }}").refused("limit")
    opt(stdin='{"graph": ' + '{"node": [{"attribute": [{"g": ' * depth + "{}" + "}]}]}" * depth + "}").refused("limit")
    opt(stdin="graph { output {} " + "node { attribute { type: GRAPH g {" * depth + "}}}" * depth + "}").refused(
        "limit"
    )
