"""The verifier refuses unsafe programs before any C is written, whichever pass made them."""

import pytest

from commands import compile_command, opt
from support import parse

PLUGIN = """
from onnx_strata import plugin
from onnx_strata.plugin import loop

class Crowd(plugin.Pass):
    name = "crowd"
    levels = ("loop",)

    def run(self, module):
        for op in loop.descend(loop.program_of(module).statements()):
            if isinstance(op, loop.BufferOp):
                op.set_offset(0)
"""


def test_a_plugins_plan_that_overlaps_live_buffers_gives_no_c(tmp_path):
    graph = """(float[8,8] x) => (float y) {
        ["first"] a = MatMul(x, x)  ["second"] b = MatMul(a, x)  ["third"] y = MatMul(a, b) }"""
    (model := tmp_path / "m.onnx").write_bytes(parse(graph).SerializeToString())
    (plugin := tmp_path / "crowd.py").write_text(PLUGIN)
    flags = [model, f"--load-plugin={plugin}", "--insert-pass-after=plan-buffers=crowd"]
    texts = ["m.onnx", "buffers 't0' and 't1' overlap while both are live, in @", "'second' (MatMul)", "'third'"]
    compile_command(*flags, "-o", tmp_path / "net.c").refused(*texts)
    opt(*flags, "-o", stored := tmp_path / "stored.mlir").ok()
    opt(stored, "--emit=c", "-o", tmp_path / "net.c").refused("stored.mlir", *texts[1:])
    assert not (tmp_path / "net.c").exists()


def emit(kernels, body, *flags):
    program = f'loop.program symbols(@n in 1 to 8) (f32[8] as "x", f32[@n] as "v") -> (f32[8] as "y") {{ {body} }}'
    return opt("--emit=c", *flags, stdin=f"{kernels}\n{program}")


def kernel(name, body, x="", y=""):
    return f"loop.kernel @{name} symbols(@n in 1 to 8) (in x: f32[8] {x}, out y: f32[8] {y}) {{ {body} }}\n"


def chain(a, b, between=""):
    return f"""loop.buffer a : f32[8] at {a}  loop.buffer b : f32[8] at {b}
        loop.call @k(input_0, a) {between} loop.call @k(a, b) {between} loop.call @k(b, output_0)"""


COPY = "loop.for i < 8 { loop.store y[i] = x[i] }"
HALVES = "loop.for t < 2 threads { loop.for i < 4 { loop.store y[t * 4 + i] = x[t * 4 + i] } }"
ALONE = f"loop.for t < 1 threads {{ {COPY} }}"
BARRIER = "loop.barrier"


def test_offsets():
    emit(kernel("k", COPY), chain(0, 36)).ok()
    emit(kernel("k", COPY), chain(0, 34)).refused("'b', which @k uses, is at offset 34", "not aligned to 4 bytes")
    emit(kernel("k", COPY), chain(-32, 0)).refused("at offset -32, before the arena")


def test_an_input_in_the_arena_has_the_arenas_alignment():
    program = 'loop.program (f32[1] as "x") -> () { loop.buffer input_0 : f32[1] at 4 }'
    text = f"builtin.module attributes {{strata.settings = {{io_in_arena = true}}}} {{ {program} }}"
    opt("--emit=c", stdin=text).refused("'input_0', which the caller uses", "not aligned to 16")


def test_a_result_may_cover_only_what_its_kernel_is_done_with():
    emit(kernel("k", COPY), chain(16, 0)).ok()
    emit(kernel("k", COPY), chain(0, 16)).refused("'a' and 'b' overlap", "bytes 16 to 31")
    emit(kernel("k", HALVES), chain(16, 0, BARRIER), "--threads=2").refused("'a' and 'b' overlap")
    emit(kernel("k", HALVES, y="reuses(x)"), chain(0, 0, BARRIER), "--threads=2").ok()


def test_what_a_loop_uses_from_outside_is_live_in_all_its_steps():
    body = """loop.buffer a : f32[8] at 0  loop.call @k(input_0, a)
        loop.for step < 2 { loop.buffer b : f32[8] at 0
            loop.call @k(a, output_0)  loop.call @k(input_0, b)  loop.call @k(b, output_0) }"""
    emit(kernel("k", COPY), body).refused("'a' and 'b' overlap")


def test_restrict():
    emit(kernel("k", COPY, x="restrict"), chain(32, 0)).ok()
    emit(kernel("k", COPY, x="restrict"), chain(16, 0)).refused("parameter 'x' of @k is restrict", "'b' and 'a'")


def test_barriers():
    kernels = kernel("k", HALVES) + kernel("one", ALONE)
    emit(kernels, chain(0, 32, BARRIER), "--threads=2").ok()
    emit(kernels, chain(0, 32).replace("@k", "@one"), "--threads=2").ok()
    emit(kernels, chain(0, 32), "--threads=2").refused("@k reads 'a' with no barrier after @k writes 'a'")
    reused = """loop.buffer a : f32[8] at 0  loop.buffer b : f32[8] at 0
        loop.call @k(input_0, a)  loop.barrier  loop.call @k(a, output_0)  loop.call @one(input_0, b)"""
    emit(kernels, reused, "--threads=2").refused("@one writes 'b' with no barrier after @k reads 'a'", "share memory")


def test_a_barrier_is_needed_between_the_steps_of_a_loop():
    steps = "loop.call @k(input_0, a)  loop.barrier  loop.call @k(a, output_0)"
    body = "loop.buffer a : f32[8] at 0  loop.for step < 2 {{ {} }}".format
    emit(kernel("k", HALVES), body(f"{steps} {BARRIER}"), "--threads=2").ok()
    emit(kernel("k", HALVES), body(steps), "--threads=2").refused("@k writes 'a' with no barrier after @k reads 'a'")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("loop.for i < 4 { loop.store y[i * 2 + t] = x[i] }", None),
        ("loop.if t == 0 { loop.store y[0] = x[0] } else { loop.store y[1] = x[0] }", None),
        ("loop.for i < @n { loop.store y[t * 4 + i] = x[i] }", None),
        ("loop.for i < @n { loop.store y[i] = x[i] }", "writes element 0 of 'output_0'"),
        (
            "loop.for i < 4 { loop.store y[t * 3 + i] = x[i] }",
            "element 3 of 'output_0', which thread 1 writes",
        ),
        ("loop.store y[t * 2 : 4] = x[0 : 4]", "writes element 2"),
        ("loop.store y[t + 1] = y[t]", "which thread 1 reads too"),
    ],
)
def test_the_steps_of_a_threads_loop(body, message):
    done = emit(kernel("k", f"loop.for t < 2 threads {{ {body} }}"), "loop.call @k(input_0, output_0)", "--threads=2")
    done.refused("a race: in @k", message) if message else done.ok()


def test_a_store_that_every_thread_does():
    kernels = kernel("k", HALVES) + kernel("all", COPY)
    emit(kernels, "loop.call @all(input_0, output_0)", "--threads=2").refused("every thread writes 'output_0' in @all")
    emit(kernels, "loop.store output_0[0] = 1.0", "--threads=2").refused("every thread writes 'output_0' in loop.store")


def test_the_pass_needs_a_plan():
    opt("-p", "verify-memory", stdin="loop.program () -> () { loop.buffer a : f32[1] }").refused("run plan-buffers")
