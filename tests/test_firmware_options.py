"""External weights, linker sections, several models in one program, and profiles."""

import subprocess
import zlib
from functools import partial

import numpy as np
import pytest

import onnx_strata
from onnx_strata.dialects.settings import WEIGHT_MODES
from support import (
    ISO_C99,
    WARNINGS,
    assert_matches,
    build_c,
    load,
    parse,
    random_inputs,
    require,
    run_onnx_runtime,
    run_program,
)

LAYERS = "(float[1,3] x) => (float[1,2] y) { [first] h = MatMul(x, v) r = Tanh(h) [second] y = MatMul(r, w) }"
X = np.float32([[1, 2, 3]])


def layers(scale=1.0):
    return parse(LAYERS, v=(3, 5), w=np.linspace(-scale, scale, 10, dtype=np.float32).reshape(5, 2))


@pytest.mark.parametrize("io_in_arena", [False, True])
def test_external_weights_come_between_dims_and_state(io_in_arena, tmp_path):
    model = parse("(float[n,3] x) => (float y, float z) { y = MatMul(x, w) z = RandomNormal<shape = [2]>() }", w=(3, 4))
    onnx_strata.compile(model, weights="external", dims={"n": (1, 2)}, io_in_arena=io_in_arena).write(tmp_path / "a.c")
    assert "a_run(void *arena, a_dims *dims, const void *weights, a_state *state" in (tmp_path / "a.h").read_text()
    assert_matches(layers(), targets=["native", "cortex-m55"], weights="external", io_in_arena=io_in_arena)


def test_a_model_without_weights_still_takes_the_file():
    assert_matches(parse("(float[3] x) => (float y) { y = Neg(x) }"), targets=["generic"], weights="external")


def test_only_the_right_weights_file_is_accepted(tmp_path):
    stale = onnx_strata.compile(layers(2), weights="external").write(tmp_path / "old/net.c")[-1].read_bytes()
    right = onnx_strata.compile(layers(), weights="external").write(tmp_path / "net.c")[-1].read_bytes()
    main = """#include "net.h"
    static _Alignas(64) char arena[NET_ARENA_SIZE], memory[NET_WEIGHTS_SIZE + 4];
    int main(int count, char **words) {
        float x[3] = {1, 2, 3}, y[2];
        char *weights = memory + 4 * (count > 2);
        if (count > 1 && !fread(weights, 1, NET_WEIGHTS_SIZE, fopen(words[1], "rb"))) return 1;
        int status = net_run(arena, count > 1 ? weights : NULL, x, y);
        printf("%d %d %u", status, NET_WEIGHTS_SIZE, NET_WEIGHTS_CRC32);
    }"""
    run = partial(run_program, build_c(tmp_path, *WARNINGS, main=main), cwd=tmp_path)
    assert run("net_weights.bin").split() == ["0", str(len(right)), str(zlib.crc32(right))]
    assert right.startswith(b"STRATAWT\1\0\0\0") and len(stale) == len(right)
    for wrong in (stale, right[:-9], right[:8] + b"\2" + right[9:], b"\xff" * len(right)):
        (tmp_path / "wrong").write_bytes(wrong)
        assert run("wrong").startswith("7 ")
    assert run("net_weights.bin", "misaligned").startswith("7 ") and run().startswith("7 ")


def test_a_stale_file_that_the_assembler_finds_first_is_refused(tmp_path):
    onnx_strata.compile(layers(), weights="incbin").write(tmp_path / "out/net.c")
    main = """#include "net.c"
    static _Alignas(64) char arena[NET_ARENA_SIZE];
    int main(void) { float x[3] = {1, 2, 3}, y[2]; printf("%d", net_run(arena, x, y)); }"""
    assert run_program(build_c(tmp_path, "-Iout", main=main)) == "0"
    stale = onnx_strata.compile(layers(2), weights="incbin").write(tmp_path / "old/net.c")[-1]
    stale.rename(tmp_path / stale.name)
    assert run_program(build_c(tmp_path, "-Iout", main=main)) == "7"


@pytest.mark.parametrize("weights", ["inline", "source", "incbin", "external"])
def test_macros_name_the_sections(weights, tmp_path):
    files = onnx_strata.compile(layers(), weights=weights, profile=True).write(tmp_path / "net.c")
    macros = ['-DNET_CODE_SECTION=".fast"', '-DNET_WEIGHTS_SECTION=".far"']
    sources = [file.name for file in files if file.suffix == ".c"]
    subprocess.run(["cc", "-O2", *WARNINGS, *macros, "-c", *sources], cwd=tmp_path, check=True)
    table = subprocess.check_output(["objdump", "-t", *tmp_path.glob("*.o")], text=True).splitlines()
    sections = {
        line.split()[-1]: line.split("\t")[0].split()[-1] for line in table if "\t" in line and "UND" not in line
    }
    placed = {name: section for name, section in sections.items() if name.startswith("net_") and section != "*ABS*"}
    constants = {name for name in placed if name.startswith("net_w") or name.endswith("_panels")}
    assert {placed[name] for name in constants} == (set() if weights == "external" else {".far"})
    assert {placed[name] for name in placed.keys() - constants} == {".fast"}


def test_a_narrow_processor_is_refused(tmp_path):
    require("clang")
    onnx_strata.compile(layers()).write(tmp_path / "net.c")
    for target, refused in {"avr": True, "msp430": True, "riscv32": False}.items():
        command = ["clang", f"--target={target}", "-ffreestanding", "-fsyntax-only", "net.c"]
        built = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert ("needs a processor of at least 32 bits" in built.stderr) == refused


def test_models_link_together_and_share_an_arena(tmp_path):
    modes = {f"{mode}{n}": mode for mode in WEIGHT_MODES[1:] for n in (1, 2)}
    expected, calls = [], []
    for scale, (name, mode) in enumerate(modes.items(), 1):
        onnx_strata.compile(layers(scale), weights=mode, profile=True).write(tmp_path / f"{name}.c")
        expected.append(run_onnx_runtime(layers(scale), {"x": X})[0])
        if mode == "external":
            calls.append(f'if (!fread(file, 1, sizeof file, fopen("{name}_weights.bin", "rb"))) return 1;')
        calls.append(f"if ({name}_run(&arena, {'file, ' * (mode == 'external')}x, y)) return 1;")
        calls.append('printf("%.9g %.9g ", y[0], y[1]);')
    main = "".join(f'#include "{name}.h"\n' for name in modes)
    members = "".join(f"char {name}[{name.upper()}_ARENA_SIZE];" for name in modes)
    main += f"static _Alignas(64) union {{ {members} }} arena; static _Alignas(64) char file[999];"
    main += f"int main(void) {{ float x[3] = {{1, 2, 3}}, y[2]; {' '.join(calls)} }}"
    np.testing.assert_allclose(
        np.float32(run_program(build_c(tmp_path, main=main), cwd=tmp_path).split()), np.ravel(expected), rtol=1e-5
    )


def test_the_profile_adds_up_a_clock_that_wraps(tmp_path):
    model = layers()
    model.graph.node[0].name = 'fi"rst %s */'
    onnx_strata.compile(model, profile=True).write(tmp_path / "net.c")
    main = """#include "net.h"
    static uint32_t now = 0xfffffff0u;
    static uint32_t tick(void) { return now += 10; }
    static float arena[NET_ARENA_SIZE] __attribute__((aligned(64))), x[3], y[2];
    int main(void) {
        static net_profile profile;
        profile.clock = tick;
        if (net_run_profiled(&profile, arena, x, y) || net_run(arena, x, y) || net_run_profiled(&profile, arena, x, y))
            return 1;
        for (int n = 0; net_profile_kernel(n); n++)
            printf("%d %d %s\\n", (int)profile.ticks[n], (int)profile.runs[n], net_profile_nodes(n));
        return 0;
    }"""
    first, second = run_program(build_c(tmp_path, *ISO_C99, main=main)).splitlines()
    assert first.startswith('20 2 "fi\\"rst %s */" (MatMul)') and second == '20 2 "second" (MatMul)'
    subprocess.run(["cc", "-O2", "-fno-pic", "-c", "net.c"], cwd=tmp_path, check=True)
    listing = subprocess.check_output(["nm", "net.o"], cwd=tmp_path, text=True)
    assert not [line for line in listing.splitlines() if line.split()[-2] in "bBdDC"]


def test_a_profile_counts_the_turns_of_a_loop():
    graph = """(float[4] x, int64 n) => (float[4] y) { y = Loop(n, , x) <body = b (int64 i, bool c, float[4] a)
        => (bool d, float[4] e) { d = Identity(c) [step] e = Sin(a) }> }"""
    timings = load(parse(graph), profile=True).profile({"x": np.ones(4, np.float32), "n": np.array(5)})
    assert [each.runs for each in timings if '"step"' in each.nodes] == [5]


def test_a_board_profile_counts_instructions():
    model = parse("(float[8,30] x) => (float y) { h = MatMul(x, v) y = MatMul(h, w) }", v=(30, 40), w=(40, 4))
    session, feeds = load(model, "cortex-m4", profile=True), random_inputs(model)
    first, second = session.profile(feeds)
    assert first.ticks > 8 * 30 * 40 > second.ticks
    assert first.ticks + second.ticks == pytest.approx(session.measure(feeds).instructions, abs=100)


def test_a_profile_needs_the_flag_and_may_be_empty():
    model = parse("(float[0] x) => (float[0] y) { y = Neg(x) }")
    with pytest.raises(onnx_strata.CompileError, match="profile=True"):
        load(model).profile({})
    assert len(load(model, profile=True).profile(random_inputs(model))) <= 1
