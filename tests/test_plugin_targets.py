"""Plugins register targets, and a target that is not built in travels whole in the IR."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnx_strata
from commands import compile_command, opt
from onnx_strata import CompileError
from onnx_strata.dialects.targets import TARGETS
from onnx_strata.dialects.text import parse_module, print_module
from onnx_strata.plugin import Costs, Settings, Target
from support import WARNINGS, imported, parse, require, run_program

EXAMPLE = Path(__file__).parents[1] / "examples/targets/simd128.py"
LOAD, TARGET = f"--load-plugin={EXAMPLE}", "--target=simd128"
RELU = parse("(float[4] x) => (float[4] y) { y = Relu(x) }")
UNTRUSTED = "with C, flags or tools of its own, so its code is not built"


@pytest.fixture
def model(tmp_path):
    graph = (
        "(int8[3,9] q, float[7] x) => (int32[3,6] y, float[7] z) { y = MatMulInteger(q, w)  a = Abs(x)  z = Sqrt(a) }"
    )
    onnx.save(parse(graph, w=np.arange(-27, 27, dtype=np.int8).reshape(9, 6)), tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


def printed(target):
    return print_module(imported(RELU, target=target))


def test_the_example_is_short_and_right(model, tmp_path):
    assert sum(len(file.read_text().splitlines()) for file in EXAMPLE.parent.glob("simd128.*")) < 150
    result = compile_command(model, "-o", tmp_path / "m.c", LOAD, TARGET, "--verify", "--depfile", tmp_path / "d").ok()
    assert "ok  output 'y'" in result.out and "ok  output 'z'" in result.out
    assert "_mm_madd_epi16" in (tmp_path / "m.c").read_text() and "simd128.h" in (tmp_path / "d").read_text()
    require("aarch64-linux-gnu-gcc")
    run_program("aarch64-linux-gnu-gcc", *WARNINGS, "-fsyntax-only", tmp_path / "m.c")


def test_every_flag_knows_a_plugins_target(model):
    assert "vectorize" in opt(LOAD, TARGET, "--print-pipeline").ok().out
    assert "no faults" in compile_command(model, LOAD, TARGET, "--check").ok().out
    for command in (opt, compile_command):
        assert "simd128" in command("--help", LOAD).ok().out and "simd128" not in command("--help").ok().out
        command(model, LOAD, "--target=simd129").refused("did you mean 'simd128'?")
        command(model, TARGET).refused("unknown target 'simd128'")


def test_a_target_lasts_for_its_program_and_reaches_no_other():
    program = onnx_strata.compile(RELU, target="simd128", plugins=EXAMPLE)
    with pytest.raises(CompileError, match="unknown target 'simd128'"):
        onnx_strata.compile(RELU, target="simd128")
    assert Settings.of(program.module).target == "simd128"
    assert program.load().run(None, {"x": np.float32([-1, 2, -3, 4])})[0].tolist() == [0, 2, 0, 4]


def test_printed_ir_gives_the_same_c_without_the_plugin(model, tmp_path):
    compile_command(model, "-o", tmp_path / "net.c", LOAD, TARGET).ok()
    opt(model, LOAD, TARGET, "-o", tmp_path / "m.mlir").ok()
    lowered = opt(tmp_path / "m.mlir", TARGET, "--default-pipeline").ok().out
    opt("--emit=c", "-o", tmp_path / "later/net.c", stdin=lowered).ok()
    for name in ("net.c", "net.h"):
        assert (tmp_path / "later" / name).read_text() == (tmp_path / name).read_text()
    opt("--run", stdin=lowered).refused(UNTRUSTED, "--load-plugin")
    opt("--run", LOAD, stdin=lowered).ok()
    opt("--run", LOAD, stdin=lowered.replace("_mm_sqrt_ps", "_mm_rcp_ps")).refused(UNTRUSTED)
    opt(LOAD, TARGET, stdin=lowered.replace("registers = 16", "registers = 8")).refused("another description")


@pytest.mark.parametrize("name", TARGETS)
def test_a_changed_target_reads_back_exactly(name, tmp_path):
    assert f'target = "{name}"' in printed(TARGETS[name])
    (tmp_path / "odd.h").write_text('/* "é" \\ \t{ */\n// -----\n')
    costs, headers = Costs(latency=0.1 + 0.2, loads=1 / 3, weight_load=1e-20), (tmp_path / "odd.h",)
    changed = replace(TARGETS[name], costs=costs, headers=TARGETS[name].headers + headers)
    assert Settings.of(parse_module(printed(changed))).machine == changed


def test_ir_that_changes_only_numbers_is_built():
    opt("--default-pipeline", "--run", stdin=printed(Target("mine", vector_bits=128))).ok()


def test_ir_alone_chooses_no_program_and_no_flag(tmp_path):
    (tool := tmp_path / "tool").write_text(f"#!/bin/sh\ntouch {tmp_path}/ran\n")
    tool.chmod(0o700)
    board = TARGETS["cortex-m4"]
    for target in (
        Target("mine", cflags=("-wrapper", str(tool))),
        replace(board, platform=replace(board.platform, compiler=str(tool), emulator=str(tool))),
    ):
        opt("--default-pipeline", "--run", stdin=printed(target)).refused(UNTRUSTED)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("description", "message"),
    [
        ("3", "a Target must be a dictionary"),
        ("{}", "a Target needs the field 'name'"),
        ('{name = "a", trusted = true}', "a Target has no field 'trusted'"),
        ('{name = "a", registers = "many"}', "Target.registers must be a whole number, not 'many'"),
        ('{name = "a", registers = -1}', "Target.registers must be"),
        ('{name = "a", priority = [1]}', "Target.priority must be"),
        ('{name = "a", costs = {loads = nan}}', "Costs.loads must be from"),
        ('{name = "a", matrices = [{activations = "i9", weights = "i8", depth = 2}]}', "must be an element type"),
        ('{name = "a", headers = ["/etc/hostname"]}', "no file named"),
        ('{name = "a", headers = [{name = "../x.h", text = ""}]}', "a file's name must be"),
        ('{name = "a", platform = {name = "p"}}', "a Platform needs the field 'variable'"),
        ('{name = "a" registers', "error: "),
    ],
)
def test_a_malformed_description_in_ir_is_refused(description, message):
    text = printed("generic").replace('"generic"', f"#strata.target<{description}>")
    opt(stdin=text).refused(message, ":1:")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('T = Target("generic", registers=8)', "p.py: there is a target named 'generic' already"),
        ('T, U = Target("a"), Target("a", registers=8)', "there is a target named 'a' already"),
        ('T = Target("a", vector_bits=96)', "p.py:3: the plugin failed to load: target 'a': vector_bits must be"),
        ('T = Target("a", headers=(Path(__file__).with_name("no.h"),))', "no.h: No such file"),
    ],
)
def test_a_plugins_wrong_target_is_refused(line, message, tmp_path):
    (tmp_path / "p.py").write_text(f"from pathlib import Path\nfrom onnx_strata.plugin import Target\n{line}\n")
    opt("--load-plugin", tmp_path / "p.py", "--print-pipeline").refused(message)


def test_an_edited_header_is_read_again(tmp_path):
    folder = shutil.copytree(EXAMPLE.parent, tmp_path / "targets")
    for mark in ("/* first */", "/* second */"):
        (folder / "simd128.h").write_text(mark)
        program = onnx_strata.compile(RELU, target="simd128", plugins=folder / "simd128.py")
        assert mark in print_module(program.module)


def test_the_tutorial_shows_the_example():
    page = (EXAMPLE.parents[2] / "docs/add-a-target.md").read_text()
    assert EXAMPLE.read_text().split("\n\n", 1)[1] in page
    assert all(block in EXAMPLE.with_suffix(".h").read_text() for block in re.findall(r"(?ms)^```c\n(.*?)^```", page))
