"""The `onnx-opt` command."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from commands import compile_command, opt
from onnx_strata.dialects.targets import TARGETS
from onnx_strata.driver import ir_files
from support import assert_same, parse, random_inputs, run_onnx_runtime

ROOT = Path(__file__).parent.parent
RELU = 'strata.graph (%x: f32[2]) -> ("y") {\n  %y = onnx.Relu(%x) : f32[2]\n  strata.return %y\n}\n'
UNFIT = "strata.graph (%x: f32[2], %z: f32[3]) {\n  MARK\n  %y = onnx.Add(%x, %z) : f32[2]\n  strata.return %y\n}\n"
SEQ = "--dim=seq=1..5"


@pytest.fixture
def model(tmp_path):
    graph = "(float[batch,seq,12] x) => (float[batch,seq,20] y) { m = MatMul(x, w) s = Mul(m, c) y = Relu(s) }"
    onnx.save(parse(graph, w=(12, 20), c=(20,)), path := tmp_path / "model.onnx")
    return path


@pytest.mark.parametrize(
    "text",
    [
        "fold-constants{growth=8},merge-affine",
        "builtin.module(fold-constants{growth=8}, merge-affine)",
        "builtin.module(func.func(fold-constants{ growth=8 }),strata.graph(merge-affine))",
        "fold-constants{growth=8}\nmerge-affine\n",
    ],
)
def test_pipeline_syntax(text):
    assert opt("--print-pipeline", "-p", text).ok().out == "fold-constants{growth=8}\nmerge-affine\n"


def test_a_pass_is_a_flag():
    printed = opt("--print-pipeline", "--fold-constants=growth=8", "--plan-buffers=in-place=false").ok().out
    assert printed == "fold-constants{growth=8}\nplan-buffers{in_place=false}\n"
    opt("--fold-constant").refused("did you mean '--fold-constants'?", status=2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("fold-constant", "did you mean 'fold-constants'?"),
        ("fold-constants{grwth=1}", "did you mean 'growth'?"),
        ("fold-constants{growth=big}", "option 'growth' of pass 'fold-constants' takes int, and is given big"),
        ("fold-constants{growth=true}", "takes int"),
        ("plan-buffers{in-place=2}", "takes true or false"),
        ("merge-affine{x=1}", "it takes none"),
        ("fold-constants{growth = 1}", "none around '='"),
        ("fold-constants{growth=1", "not valid at '{growth=1'"),
        ("builtin.module(tile", "lacks a closing ')'"),
        ("tile(x)", "options in braces"),
        ("tile", "needs the loop level, and the IR is at the onnx level"),
    ],
)
def test_bad_pipeline(text, message):
    opt("-p", text, stdin=RELU).refused(message)


def test_list_passes():
    listed = opt("--list-passes").ok().out
    assert "fold-constants  [onnx, tensor]\n    Replaces each op" in listed
    assert "option growth=1024 (int)" in listed


def test_xdsl_passes():
    ir = RELU.replace("  strata.return %y", "%z = onnx.Relu(%x) : f32[2] %d = onnx.Neg(%x) : f32[2] strata.return %z")
    assert re.findall(r"= onnx\.(\w+)", opt("--dce", stdin=ir).ok().out) == ["Relu"]
    ir = ir.replace("Neg(%x)", "Add(%y, %z)").replace("return %z", "return %d")
    assert re.findall(r"= onnx\.(\w+)", opt("--cse", stdin=ir).ok().out) == ["Relu", "Add"]


@pytest.mark.parametrize("format", ["protobuf", "onnxtxt", "json", "textproto"])
def test_standard_input_in_each_format(model, format):
    data = onnx.serialization.registry.get(format).serialize_proto(onnx.load(model))
    assert re.findall(r"= onnx\.(\w+)", opt(stdin=data).ok().out) == ["MatMul", "Mul", "Relu"]


def test_ir_as_editors_save_it():
    expected = opt(stdin=RELU).ok().out
    for encoding in ("utf-8-sig", "utf-16"):
        assert opt(stdin=RELU.replace("\n", "\r\n").encode(encoding)).ok().out == expected


def test_bad_input(tmp_path):
    opt(stdin="").refused("<stdin>: it is empty")
    opt(tmp_path / "none.mlir").refused("none.mlir: cannot read it")
    opt(stdin=RELU.replace("Relu(%x)", "Relu(%x")).refused("<stdin>:2: ")
    opt("--emit=c", stdin=RELU).refused("run lower-to-tensor,lower-to-loops,plan-buffers first")


@pytest.mark.parametrize("target", ["generic", "x86-64-v4"])
@pytest.mark.parametrize("repeat_flags", [False, True])
def test_a_run_per_pass_gives_the_same_c(model, tmp_path, target, repeat_flags):
    flags = [f"--target={target}", SEQ]
    compile_command(model, *flags, "-o", tmp_path / "whole/net.c").ok()
    opt(model, *flags, "-o", file := tmp_path / "0.mlir").ok()
    assert "@batch" in file.read_text()
    notes = ""
    for number, each in enumerate(opt("--print-pipeline", *flags).out.splitlines(), 1):
        notes += opt(file, *flags * repeat_flags, "-p", each, "-o", file := tmp_path / f"{number}.mlir").ok().err
    opt(file, "--emit=c", "-o", tmp_path / "steps/net.c").ok()
    assert notes.count("'batch' of input 'x'") == 1
    for name in ("net.c", "net.h"):
        assert (tmp_path / "steps" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()


def test_flags_on_ir_must_agree(model):
    opt(model, "--lower-to-tensor", "--lower-to-loops").refused("dimension 'seq'", "--dim seq=1..N")
    bounded = opt(model, SEQ).ok().out
    assert "f32[@batch,3,20]" in opt("--dim=seq=3", stdin=bounded).ok().out
    opt("--dim=seq=1..9", stdin=bounded).refused("dimension 'seq' is 1..5 already, and cannot become 1..9")
    for passes in ("--lower-to-tensor", "--default-pipeline"):
        ir = opt(model, SEQ, passes).ok().out
        assert opt(SEQ, "--dim=batch=1", "--input-shape=x=1,1..5,12", stdin=ir).ok().out == ir
        opt("--dim=batch=2", stdin=ir).refused("dimension 'batch' is 1 already")
        opt("--input-shape=x=1,3,12", stdin=ir).refused("dimension 1 of input 'x' is 1..5 already")
        opt("--threads=2", stdin=ir).refused("--threads is too late")
        opt("--dim=sec=2", stdin=ir).refused("did you mean 'seq'?")
    opt("--target=x86-64-v3", stdin=opt(model, SEQ, "--default-pipeline", "--target=x86-64-v4").out).refused("too late")


def test_constants_survive_a_pipe(model):
    exported = opt("--emit=onnx", stdin=opt("--fold-scales", stdin=opt(model).ok().out).ok().out).ok().data
    feeds = random_inputs(original := onnx.load(model), batch=2, seq=3)
    assert_same(run_onnx_runtime(onnx.load_from_string(exported), feeds), run_onnx_runtime(original, feeds))
    opt(stdin=opt(model).out[:-40]).refused("<stdin>:", "cut short")


def test_large_constants_need_a_file(model, tmp_path, monkeypatch):
    monkeypatch.setattr(ir_files, "EMBED_LIMIT", 100)
    assert "keep them with -o or --constants" in (lost := opt(model).ok()).err
    assert re.search(r"<stdin>:\d+: its constants did not come with it", opt(stdin=lost.out).refused().err)
    flag = f"--constants={tmp_path / 'store'}"
    first = opt(model, flag).ok().out
    second = opt(flag, "--fold-scales", stdin=first).ok().out
    assert first != second
    assert [opt(flag, stdin=text).ok().out for text in (first, second)] == [first, second]


def test_missing_and_mismatched_side_file(model, tmp_path):
    opt(model, "-o", first := tmp_path / "a.mlir").ok()
    opt(first, "--fold-scales", "-o", tmp_path / "b.mlir").ok()
    line = next(n for n, text in enumerate(first.read_text().splitlines(), 1) if "constant f32[12,20]" in text)
    (tmp_path / "b.mlir.constants").replace(side := tmp_path / "a.mlir.constants")
    opt(first).refused(f"a.mlir:{line}: ", "is not in the constants file")
    side.unlink()
    opt(first).refused(f"a.mlir:{line}: ", "a.mlir.constants is missing")


def test_printing_around_passes(model):
    def dumps(*flags):
        return re.findall(r"IR Dump (\w+ [\w-]+)", opt(*flags, model, "-p", "inline-functions,fold-scales").ok().err)

    assert dumps("--print-ir-before=fold-scales") == ["Before fold-scales"]
    assert dumps("--mlir-print-ir-after-all") == ["After inline-functions", "After fold-scales"]
    assert dumps("--print-ir-after-change") == ["After fold-scales"]
    diff = opt(model, "--fold-scales", "--print-ir-after-change=diff").ok().err
    assert re.search(r"^-.*onnx\.Mul\(", diff, re.M) and not re.search(r"^\+.*onnx\.Mul\(", diff, re.M)
    opt(model, "--fold-scales", "--print-ir-after=fold-scale").refused("did you mean 'fold-scales'?")
    assert 'loc("<stdin>":2:' in opt("--mlir-print-debuginfo", stdin=RELU).ok().out


def test_folder_of_steps(model, tmp_path):
    last = opt(model, SEQ, "-p", "fold-scales,lower-to-tensor", "--print-ir-dir", tmp_path / "ir").ok().out
    files = sorted((tmp_path / "ir").glob("*.mlir"))
    assert [file.name for file in files] == ["00-input.mlir", "01-fold-scales.mlir", "02-lower-to-tensor.mlir"]
    assert [opt(file).ok().out for file in files][-1] == last


def test_statistics_and_timing(tmp_path):
    graph = "(float[4,8] x) => (float[4,16] y) { m = MatMul(x, w) y = Relu(m) }"
    data = parse(graph, w=np.ones((8, 16), np.float32) * np.arange(16, dtype=np.float32)).SerializeToString()
    err = opt("-p", "lower-to-tensor,fuse-elementwise,lower-to-loops", "--statistics", "--timing", stdin=data).ok().err
    rows = {row[0]: row[2:] for row in map(str.split, err.replace(",", "").splitlines()) if len(row) == 8}
    x, w, y = 4 * 4 * 8, 4 * 8 * 16, 4 * 4 * 16
    assert list(map(int, rows["(input)"])) == [2, 2, 4 * 8 * 16, x + w + 3 * y, y, w]
    assert list(map(int, rows["fuse-elementwise"])) == [1, 1, 4 * 8 * 16, x + w + y, 0, w]
    assert rows["lower-to-loops"] == rows["fuse-elementwise"]
    assert re.search(r"^fuse-elementwise +\d+\.\d+ +[\d.]+%$", err, re.M)


def test_split_input_goes_on_after_an_error():
    result = opt(
        "--split-input-file", "--infer-types", stdin="// -----\n".join([RELU, UNFIT.replace("MARK", ""), RELU])
    )
    assert result.refused("<stdin>:8: ").out.count("onnx.Relu") == 2


def test_verify_diagnostics():
    def check(mark, first=RELU):
        text = f"{first}// -----\n{UNFIT.replace('MARK', mark)}"
        return opt("--split-input-file", "--verify-diagnostics", "--infer-types", stdin=text)

    check("// expected-error @+1 {{broadcast}}").ok()
    check("// expected-error@below {{broadcast}}").ok()
    check("// expected-error @+2 {{broadcast}}").refused(":8: unexpected error", ':7: expected error "broadcast" was')
    check("// expected-error @+1 {{other}}").refused("unexpected error", "was not produced")
    check("// expected-error @+1 broadcast").refused(":7: write an expectation as")
    check("// expected-error @+1 {{broadcast}}", "// expected-error @+1 {{x}}\n" + RELU).refused(":1: expected error")


def test_other_modes(model, tmp_path):
    assert "f32[2]" in opt("--run", stdin=RELU).ok().out
    assert "the values agree" in opt(model, SEQ, "--check-each", "-o", tmp_path / "x.mlir").ok().err
    assert opt(model, "--emit=dot").ok().out.startswith("digraph")
    opt(model, "--reduce", "! grep -q Relu {}", "-o", small := tmp_path / "small.onnx").ok()
    assert [node.op_type for node in onnx.load(small).graph.node] == ["Relu"]


def test_help_imports_nothing_heavy():
    code = "import sys, atexit; atexit.register(lambda: print(*sys.modules))\n"
    code += "from onnx_strata.tools.onnx_opt import main; main(['--help'])"
    words = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "--pass-pipeline" in words and not {"onnx", "numpy", "xdsl"} & set(words)


def test_help_names_every_target():
    assert set(TARGETS) <= set(re.findall(r"[\w-]+", re.sub(r"-\n\s+", "-", opt("--help").out)))
