"""Plugins that hand operators and tiles to C functions."""

import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnx_strata
from commands import compile_command, opt
from onnx_strata.dialects import loop
from support import assert_matches, assert_same, parse, random_inputs, run_onnx_runtime, run_program

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples/calls"
VENDOR, NPU = EXAMPLES / "vendor.py", EXAMPLES / "npu.py"
HEAD = "from onnx_strata.plugin import *\n"
FLOAT_TILES = """
multiply = CFunction(
    DECLARED := "void multiply(const float *x, const float *w, float *sums, int rows, int depth)",
    DECLARED + '''{
        for (int n = 0; n < rows * 8; n++) {
            sums[n] = 0;
            for (int k = 0; k < depth; k++) sums[n] += x[n / 8 * depth + k] * w[k * 8 + n % 8];
        }
    }''',
)

@calls_for_tiles(rows=4, columns=8, reentrant=True)
def mine(tile):
    return multiply(tile.x, tile.w, tile.sums, tile.rows, tile.depth)
"""
NEGATE = """
DECLARED = "void negate(const float *x, float *y, int n)"
negate = CFunction(DECLARED, DECLARED + "{ while (n--) y[n] = -x[n]; }")

@calls("Neg")
def take(node):
    return negate(*node.inputs, *node.outputs, node.inputs[0].size)
"""


@pytest.fixture
def plugin(tmp_path):
    def write(text):
        (path := tmp_path / "own.py").write_text(HEAD + text)
        return path

    return write


def saved(model, folder):
    onnx.save(model, path := folder / "m.onnx")
    return path


def calls_in(model, **options):
    kernels = loop.kernels_of(onnx_strata.compile(model, **options).module)
    return [op for kernel in kernels for op in loop.ops_in(kernel.statements(), loop.ExternOp)]


def layers(rows="3"):
    """The depth of the first two Gemms is a multiple of 4, and that of the last is not."""
    graph = f"""(float[{rows},8] x) => (float y) {{
        r = Relu(x)  a = Gemm<transB = 1>(r, u, bias)  s = Relu(a)  b = Gemm(s, v)  y = Gemm(b, w)
    }}"""
    return parse(graph, u=(12, 8), bias=(12,), v=(12, 5), w=(5, 2))


def convolution(batch="1"):
    graph = f"(float[{batch},3,5,5] x) => (float y) {{ c = Conv<pads = [1, 1, 1, 1]>(x, w, b)  y = Relu(c) }}"
    return parse(graph, w=(11, 3, 3, 3), b=(11,))


def test_an_operator_is_handed_off_where_the_condition_holds():
    model, options = layers("n"), {"plugins": VENDOR, "dims": {"n": (1, 9)}}
    assert len(calls_in(model, **options)) == 2
    assert_matches(model, random_inputs(model, n=7), **options)


def test_one_compilations_plugins_do_not_reach_the_next(plugin):
    assert calls_in(layers(), plugins=[VENDOR, plugin(FLOAT_TILES)])
    assert not calls_in(layers())


def test_constants_and_shapes_come_from_the_formula(plugin):
    graph = """(float[2,3] x) => (float y) <float[2] sizes = {-3, -2}> {
        n = Neg(sizes)  s = Cast<to = 7>(n)  r = Reshape(x, s)  y = Neg(r)
    }"""
    options = {"plugins": plugin(NEGATE), "disable_pass": "fold-constants"}
    model = parse(graph)
    assert len(calls_in(model, **options)) == 1
    assert_matches(model, targets=["generic"], **options)


def test_a_node_in_a_loop_is_handed_off(plugin):
    graph = """(float[3] x, int64 trips) => (float y) {
        y = Loop(trips, , x) <body = turn (int64 i, bool go, float[3] v) => (bool on, float[3] w) {
            on = Identity(go)  n = Neg(v)  w = Add(n, n)
        }>
    }"""
    model = parse(graph)
    assert len(calls_in(model, plugins=plugin(NEGATE))) == 1
    assert_matches(model, targets=["generic"], plugins=plugin(NEGATE))


def test_the_formulas_checks_run_before_the_call(plugin):
    text = """
DECLARED = "void pick(const float *x, const int64_t *at, float *y)"
pick = CFunction(DECLARED, "#include <stdint.h>\\n" + DECLARED + "{ *y = x[*at]; }")
take = calls("Gather")(lambda node: pick(*node.inputs, *node.outputs))
"""
    model = parse("(float[4] x, int64[1] at) => (float y) { y = Gather(x, at) }")
    session = onnx_strata.compile(model, plugins=plugin(text)).load()
    x = np.arange(4, dtype=np.float32)
    assert session.run(None, {"x": x, "at": np.array([2])})[0] == 2
    with pytest.raises(onnx_strata.RunError):
        session.run(None, {"x": x, "at": np.array([4])})


def test_float_tiles_with_padding_remainders_and_open_rows(plugin):
    model, options = convolution("n"), {"plugins": plugin(FLOAT_TILES), "dims": {"n": (1, 3)}}
    assert calls_in(model, **options) and not calls_in(model, strict_float=True, **options)
    assert_matches(model, random_inputs(model, n=2), **options)


def test_integer_tiles_with_zero_points_are_exact():
    graph = "(uint8[1,3,4,5] x, uint8 zero) => (int32 y) { y = ConvInteger<pads = [1, 0, 0, 1]>(x, w, zero) }"
    rng = np.random.default_rng(0)
    model = parse(graph, w=rng.integers(0, 128, (19, 3, 2, 3), np.uint8))
    feeds = {"x": rng.integers(0, 256, (1, 3, 4, 5), np.uint8), "zero": np.array(77, np.uint8)}
    assert calls_in(model, plugins=NPU)
    assert_matches(model, feeds, plugins=NPU)


@pytest.mark.parametrize("reentrant", [False, True])
def test_threads_share_only_reentrant_tiles(plugin, reentrant):
    tiles = plugin(FLOAT_TILES.replace("True", str(reentrant)))
    options = {"disable_pass": "use-threads", "insert_pass_before": {"plan-buffers": "use-threads{cycles=0}"}}
    program = onnx_strata.compile(model := layers("64"), plugins=[VENDOR, tiles], threads=2, **options)
    teams = {
        op.prototype.name: kernel.statements()[0].extent
        for kernel in loop.kernels_of(program.module)
        for op in loop.ops_in(kernel.statements(), loop.ExternOp)
    }
    assert teams == {"vendor_dense": 1, "multiply": 2 if reentrant else 1}
    assert_same(program.load().run(None, feeds := random_inputs(model)), run_onnx_runtime(model, feeds))


def test_a_schedule_file_names_the_plugins_algorithm(plugin, tmp_path):
    model, flag = saved(convolution(), tmp_path), f"--load-plugin={plugin(FLOAT_TILES)}"
    (file := tmp_path / "s.json").write_text(opt(model, flag, "--emit=schedule").ok().out)
    assert calls_in(model, plugins=plugin(FLOAT_TILES), schedule=file)
    opt(model, "--default-pipeline", "--schedule", file).refused("'algorithm' cannot be \"mine\"")
    document = json.loads(file.read_text())
    document["kernels"] = {name: {"algorithm": "direct"} for name in document["kernels"]}
    file.write_text(json.dumps(document))
    assert not calls_in(model, plugins=plugin(FLOAT_TILES), schedule=file)


@pytest.mark.parametrize("passes", ["lower-to-tensor", "lower-to-tensor,lower-to-loops,use-tile-functions"])
def test_saved_ir_gives_the_same_c_without_the_plugin(plugin, tmp_path, passes):
    model, ir = saved(layers("n"), tmp_path), tmp_path / "saved.mlir"
    flags = ["--dim=n=1..5", f"--load-plugin={VENDOR}", f"--load-plugin={plugin(FLOAT_TILES)}"]
    rest = "plan-buffers" if "loops" in passes else "lower-to-loops,plan-buffers"
    opt(model, *flags, "-p", passes, "-o", ir).ok()
    expected = opt(model, *flags, "-p", f"{passes},{rest}", "--emit=c").ok().out
    assert "    vendor_dense(" in expected and opt(ir, "-p", rest, "--emit=c").ok().out == expected
    opt(ir, "-p", rest, "--run").ok()
    ir.write_text(ir.read_text().replace("flags = []", 'flags = ["-DOTHER"]'))
    opt(ir, "-p", rest, "--run").refused("with C or flags of its own, so its code is not built")


@pytest.mark.parametrize(
    ("text", "blamed"),
    [
        (NEGATE.replace("-x[n]", "x[n]"), "lower-to-loops"),
        (FLOAT_TILES.replace("k = 0", "k = 1"), "use-tile-functions"),
    ],
    ids=["operator", "tile"],
)
def test_a_wrong_function_is_caught(plugin, tmp_path, text, blamed):
    model = saved(parse("(float[5,6] x) => (float y) { n = Neg(x)  y = MatMul(n, w) }", w=(6, 7)), tmp_path)
    flag = f"--load-plugin={plugin(text)}"
    verified = compile_command(model, flag, "--verify", "-o", tmp_path / "net.c")
    assert verified.status and "MISMATCH" in verified.out + verified.err
    checked = opt(model, flag, "--check-each", "-p", "lower-to-tensor,lower-to-loops,use-tile-functions")
    assert checked.status and f"after pass '{blamed}'" in checked.err


def test_flags_link_a_library(plugin, tmp_path):
    (tmp_path / "lib.c").write_text("void negate(const float *x, float *y, int n) { while (n--) y[n] = -x[n]; }")
    run_program("cc", "-fPIC", "-c", "lib.c", cwd=tmp_path)
    run_program("ar", "rc", "libown.a", "lib.o", cwd=tmp_path)
    model, bare = parse("(float[3] x) => (float y) { y = Neg(x) }"), re.sub(r", DECLARED \+ .*", ")", NEGATE)
    with pytest.raises(onnx_strata.CompileError, match="cannot be built without its definition"):
        onnx_strata.compile(model, plugins=plugin(bare)).load()
    linked = bare.replace("(DECLARED)", f"(DECLARED, flags={[f'-L{tmp_path}', '-lown']})")
    assert_matches(model, targets=["generic"], plugins=plugin(linked))


@pytest.mark.parametrize(
    ("text", "old", "new", "message"),
    [
        (NEGATE, "void negate", "int negate", "does not declare a C function that returns void"),
        (NEGATE, "void negate", "void strata_negate", "keeps the name 'strata_negate'"),
        (NEGATE, "int n", "struct s n", "cannot have the parameter 'struct s n'"),
        (NEGATE, "const float", "const double", "'const double *x' of negate cannot take read-only elements of f32"),
        (NEGATE, "const float", "float", "'float *x' of negate cannot take read-only"),
        (NEGATE, '"Neg"', '"Negg"', "ONNX has no operator 'Negg'"),
        (NEGATE, '("Neg")', "", "calls needs the names of operators"),
        (NEGATE, ", node.inputs[0].size", "", "negate takes 3 arguments, and is given 2"),
        (NEGATE, "node.inputs[0].size", "'text'", "cannot take 'text'"),
        (NEGATE, "node.inputs[0].size", "1 << 40", "cannot take the number"),
        (NEGATE, "*node.outputs", "None", "is not given the node's output 0"),
        (NEGATE, "*node.outputs", "Buffer('f32', 3)", "needs an element type and a shape"),
        (NEGATE, "inputs[0].size", "missing", "the plugin's 'take' failed: AttributeError"),
        (NEGATE, "return negate", "return 1, negate", "must return a call of a CFunction"),
        (NEGATE, "DECLARED + ", "'negate.c' or ", "give a file as a Path"),
        (NEGATE, "DECLARED + ", "__import__('pathlib').Path('absent.c') or ", "cannot read the source of negate"),
        (FLOAT_TILES, "rows=4", "rows=0", "a tile's rows must be from 1"),
        (FLOAT_TILES, "reentrant=True", "weights=dtypes.I8", "cannot multiply f32 by i8"),
        (FLOAT_TILES, "reentrant=True", "when=lambda p: 1 / 0", "'mine' failed: ZeroDivisionError"),
        (FLOAT_TILES, "def mine", "def direct", "there is an algorithm named 'direct' already"),
        (FLOAT_TILES, "return multiply", "multiply", "must return a call with the tile's x, w and sums"),
    ],
    ids=lambda value: value[:24].strip(),
)
def test_a_faulty_plugin_is_refused(plugin, tmp_path, text, old, new, message):
    model = saved(parse("(float[5,6] x) => (float y) { n = Neg(x)  y = MatMul(n, w) }", w=(6, 7)), tmp_path)
    flag = f"--load-plugin={plugin(text.replace(old, new))}"
    assert "Traceback" not in compile_command(model, flag, "-o", tmp_path / "net.c").refused(message).err


@pytest.mark.parametrize("file", [VENDOR, NPU], ids=lambda file: file.name)
def test_the_manual_shows_the_examples(file):
    assert f"```python\n{file.read_text()}```" in (ROOT / "docs/call-your-own-c.md").read_text()
