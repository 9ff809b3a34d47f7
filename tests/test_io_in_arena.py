"""`--io-in-arena`: the caller keeps the inputs and outputs in the arena."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from test_tools_on_all_values import HEADER, MODELS

import onnx_strata
from commands import compile_command, opt
from support import (
    ISO_C99,
    assert_matches,
    assert_same,
    build_c,
    load,
    parse,
    random_inputs,
    run_onnx_runtime,
    run_program,
)

LAYER = "(float[4] unused, float[n,3] x) => (float[n,5] y) { m = MatMul(x, w) y = Softmax(m) }"
MAIN = """
#include "net.h"
int main(void) {
    static unsigned char memory[NET_ARENA_SIZE + NET_ARENA_ALIGN];
    unsigned char *arena = memory + (NET_ARENA_ALIGN - (uintptr_t)memory % NET_ARENA_ALIGN) % NET_ARENA_ALIGN;
    const float x[6] = {1, 2, 3, -1, 0, 1};
    float y[NET_OUTPUT_0_MAX_COUNT];
    net_dims dims = {{4}, {2, 3}, {0}};
    memset(memory, 0xff, sizeof memory);
    memcpy(arena + NET_INPUT_1_OFFSET, x, sizeof x);
    memset(arena + NET_INPUT_0_OFFSET, 0, 4 * sizeof(float));
    if (net_run(arena, &dims) != NET_OK) return 1;
    memcpy(y, arena + NET_OUTPUT_0_OFFSET, sizeof y);
    for (int i = 0; i < dims.output_0[0] * dims.output_0[1]; i++) printf("%.9g\\n", y[i]);
    return 0;
}
"""
CASES = [
    "broadcast_chain_intermediate_output",
    "if_captures_outer_values",
    "inplace_hazards",
    "input_is_output_and_unused_input",
    "loop_no_cond_scan_outputs",
    "loop_swap_carried_early_exit",
    "zero_size_tensors",
]


def test_a_c_program_calls_it_with_the_arena_alone(tmp_path):
    model = parse(LAYER, w=(3, 5))
    onnx_strata.compile(model, dims={"n": (1, 3)}, io_in_arena=True).write(tmp_path / "net.c")
    printed = run_program(build_c(tmp_path, *ISO_C99, main=MAIN))
    feeds = {"unused": np.zeros(4, np.float32), "x": np.float32([[1, 2, 3], [-1, 0, 1]])}
    np.testing.assert_allclose(np.float32(printed.split()), run_onnx_runtime(model, feeds)[0].ravel(), rtol=1e-5)


@pytest.mark.parametrize("case", CASES)
def test_hard_cases_give_onnx_runtimes_result(case):
    text = (Path(__file__).with_name("cases") / f"{case}.onnxtxt").read_text("utf-8")
    assert_matches(onnx.parser.parse_model(text), targets=["generic"], io_in_arena=True)


def test_an_output_that_is_ready_early_or_repeated_lasts_to_the_end():
    graph = """(float[8,8] x) => (float a, float b, float a, float[8,8] x) {
        a = MatMul(x, x)  c = MatMul(x, w)  b = MatMul(c, c)
    }"""
    model = parse(graph, w=(8, 8))
    feeds = random_inputs(model)
    assert_same(load(model, io_in_arena=True).run(None, feeds), run_onnx_runtime(model, feeds))


def test_an_output_takes_the_place_of_its_input():
    model = parse("(float[100] x) => (float y) { y = Relu(x) }")
    assert onnx_strata.compile(model, io_in_arena=True).summary.arena_bytes == 400
    assert_matches(model, io_in_arena=True)


@pytest.mark.parametrize("kind", ["sequence", "optional", "strings", "loop", "narrow"])
def test_verify_passes_on_every_kind_of_value(kind, tmp_path):
    onnx.save(onnx.parser.parse_model(HEADER + "graph " + MODELS[kind][0]), tmp_path / "m.onnx")
    bounds = ["--dim", "n=1..4"] if kind == "sequence" else ["--max-extent", "4"]
    compile_command(tmp_path / "m.onnx", "-o", tmp_path / "net.c", "--io-in-arena", "--verify", *bounds).ok()


def test_printed_ir_keeps_the_offsets(tmp_path):
    onnx.save(parse("(float[8] x) => (float y) { y = Relu(x) }"), tmp_path / "m.onnx")
    lowered = opt(tmp_path / "m.onnx", "--io-in-arena", "--pass-pipeline=lower-to-tensor,lower-to-loops").ok().out
    opt("--emit=c", stdin=lowered).refused("plan-buffers")
    planned = opt("--pass-pipeline=plan-buffers", stdin=lowered).ok().out
    assert "loop.buffer input_0 : f32[8] at 0" in planned
    assert opt("--pass-pipeline=plan-buffers", stdin=planned).ok().out == planned
    assert "int net_run(void *arena) {" in opt("--emit=c", stdin=planned).ok().out
    opt(stdin=planned.replace("input_0 : f32[8]", "input_0 : f32[4]")).refused("'input_0' is f32[8], not f32[4]")


def test_values_can_be_followed_through_the_passes(tmp_path):
    onnx.save(parse(LAYER, w=(3, 5)), tmp_path / "m.onnx")
    passes = "--pass-pipeline=lower-to-tensor,lower-to-loops,plan-buffers"
    opt(tmp_path / "m.onnx", "--dim", "n=2", "--io-in-arena", passes, "--check-each").ok()
