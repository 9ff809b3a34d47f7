"""How `native` chooses, and how a host runs code for AArch64 or x86 that its processor cannot."""

import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnx_strata
from commands import compile_command
from onnx_strata import CompileError
from onnx_strata.dialects.targets import find_target
from support import (
    EMULATED_TARGETS,
    HOST_TARGETS,
    assert_matches,
    assert_same,
    load,
    parse,
    random_inputs,
    require,
    require_emulator,
    run_onnx_runtime,
    run_program,
)

ARM = "__aarch64__ __AARCH64EL__ __ARM_NEON"
DOT = f"{ARM} __ARM_FEATURE_DOTPROD"
AVX2 = "__x86_64__ __AVX2__ __FMA__"
AARCH64 = [name for name in HOST_TARGETS + EMULATED_TARGETS if name.startswith("aarch64")]
emulated = pytest.mark.parametrize("target", EMULATED_TARGETS[:1])


@pytest.mark.parametrize(
    ("macros", "expected"),
    [
        ({"-march=native": f"{AVX2} __AVX512F__ __AVX512BW__ __AVX512DQ__ __AVX512VL__"}, "x86-64-v4"),
        ({"-march=native": f"{AVX2} __AVX512F__"}, "x86-64-v3"),
        ({"-march=native": "__x86_64__ __AVX2__"}, "generic"),
        ({"-march=native": DOT, "-dM": ARM}, "aarch64-dotprod"),
        ({"-march=native": ARM}, "aarch64"),
        ({"-mcpu=native": DOT, "-dM": ARM}, "aarch64-dotprod"),
        ({"-dM": f"{DOT} __APPLE__"}, "aarch64-dotprod"),
        ({"-march=native": "__arm__ __ARM_NEON __ARM_FEATURE_DOTPROD"}, "generic"),
        ({"-march=native": "__aarch64__ __AARCH64EB__ __ARM_NEON"}, "generic"),
        ({"-dM": "__riscv"}, "generic"),
        ({}, "generic"),
    ],
)
def test_native_follows_the_compilers_macros(macros, expected, tmp_path, monkeypatch):
    """The compiler knows only the first arguments that `macros` lists, and refuses the others."""
    script = f"import sys\nfor name in {macros}[sys.argv[1]].split(): print('#define', name, 1)"
    (tmp_path / "cc.py").write_text(script)
    monkeypatch.setenv("CC", f"{sys.executable} -S {tmp_path / 'cc.py'}")
    assert find_target("native").name == expected


@pytest.mark.parametrize("target", AARCH64)
@pytest.mark.parametrize("kind", ["int8", "uint8"])
def test_integer_products_are_exact_at_the_ends_of_their_range(target, kind):
    """A zero point takes the second weights past 8 bits. Expected values are NumPy's, as the specification has them."""
    rng, limits = np.random.default_rng(0), np.iinfo(kind)
    x = rng.choice([limits.min, limits.max, 3], (13, 67)).astype(kind)
    w = rng.choice([-128, 127, -5], (67, 23)).astype(np.int8)
    x[0], w[:, 0] = limits.min, -128
    model = parse(
        f"""({kind}[13, 67] x) => (int32 y, int32 z) {{
            y = MatMulInteger(x, w)
            z = MatMulInteger(x, w, x_zero, w_zero)
        }}""",
        w=w,
        x_zero=np.array(100, kind),
        w_zero=np.int8(77),
    )
    wide_x, wide_w = x.astype(np.int32), w.astype(np.int32)
    assert_same(load(model, target).run(None, {"x": x}), [wide_x @ wide_w, (wide_x - 100) @ (wide_w - 77)])


@pytest.mark.parametrize("target", AARCH64)
def test_clang_builds_it_without_a_warning(target, monkeypatch):
    require("clang")
    monkeypatch.setenv("AARCH64_CC", "clang --target=aarch64-linux-gnu")
    monkeypatch.setenv("CC", "clang")
    model = parse(
        """(float[n, 19] x, int8[n, 19] q) => (float y, int32 z, int8 r) {
            p = MatMul(x, w)
            e = Erf(p)
            y = Softmax(e)
            z = MatMulInteger(q, v)
            r = QuantizeLinear(x, scale, zero)
        }""",
        w=(19, 21),
        v=np.arange(19 * 21).reshape(19, 21).astype(np.int8),
        scale=np.float32(1 / 64),
        zero=np.int8(3),
    )
    assert_matches(model, random_inputs(model, n=7), [target], dims={"n": (1, 9)})


@emulated
def test_verify_runs_in_qemu_and_claims_no_count(target, tmp_path):
    require_emulator()
    onnx.save(parse("(float[2,5] x) => (float[2,7] y) { y = MatMul(x, w) }", w=(5, 7)), tmp_path / "m.onnx")
    result = compile_command(tmp_path / "m.onnx", "-o", tmp_path / "m.c", f"--target={target}", "--verify").ok()
    assert "ok  output 'y'" in result.out and "instructions" not in result.out


@emulated
def test_state_and_external_weights_cross_to_qemu(target):
    model = parse("(float[9] x, float[9] h) => (float[9] y) { t = Mul(x, w) y = Add(t, h) }", w=(9,))
    model.graph.node.add(op_type="Identity", input=["y"], output=["next"])
    model.graph.output.append(onnx.helper.make_tensor_value_info("next", onnx.TensorProto.FLOAT, [9]))
    session, feeds = load(model, target, state={"next": "h"}, weights="external"), random_inputs(model)
    feeds["h"][:] = 0
    for _ in range(2):
        expected, feeds["h"] = run_onnx_runtime(model, feeds)
        assert_same(session.run(None, {"x": feeds["x"]}), [expected])


@emulated
@pytest.mark.parametrize(("variable", "package"), [("AARCH64_CC", "gcc-aarch64"), ("QEMU_AARCH64", "qemu-user")])
def test_a_missing_tool_is_named(target, variable, package, monkeypatch):
    require_emulator()
    monkeypatch.setenv(variable, "no-such-tool")
    with pytest.raises(CompileError, match=f"(?s)needs no-such-tool, which is not installed.*{package}.*{variable}"):
        onnx_strata.compile(parse("(float[4] x) => (float[4] y) { y = Relu(x) }"), target=target).load()


@pytest.fixture
def without_avx(monkeypatch):
    """The C compiler says that this processor has no AVX, whichever it is."""
    require("x86_64-linux-gnu-gcc", "qemu-x86_64")
    monkeypatch.setenv("CC", "x86_64-linux-gnu-gcc -mno-avx")


def test_avx2_runs_in_qemu_on_a_host_without_it(without_avx, tmp_path, monkeypatch):
    (tmp_path / "qemu").write_text(f'#!/bin/sh\ncp "$1" {tmp_path}/last\nexec qemu-x86_64 "$@"\n')
    (tmp_path / "qemu").chmod(0o700)
    monkeypatch.setenv("QEMU_X86_64", str(tmp_path / "qemu"))
    model = parse(
        """(float[n,19] x, int8[n,19] q) => (float y, int32 z) {
            p = MatMul(x, w)  y = Softmax(p)  z = MatMulInteger(q, v)
        }""",
        w=(19, 21),
        v=np.arange(19 * 21).reshape(19, 21).astype(np.int8),
    )
    assert_matches(model, random_inputs(model, n=7), ["x86-64-v3"], dims={"n": (1, 9)})
    assert b"net_run" in (tmp_path / "last").read_bytes()


@pytest.mark.parametrize(
    ("qemu", "reason"),
    [("qemu-x86_64 -cpu Nehalem", "the installed QEMU lacks avx2, fma"), ("no-such-tool", "needs no-such-tool")],
)
def test_an_x86_target_that_qemu_cannot_run_is_refused(qemu, reason, without_avx, monkeypatch):
    monkeypatch.setenv("QEMU_X86_64", qemu)
    with pytest.raises(CompileError, match=f"(?s)cannot run code for x86-64-v3.*{reason}.*--target=native"):
        load(parse("(float[4] x) => (float[4] y) { y = Relu(x) }"), "x86-64-v3")


def test_the_suite_names_the_targets_that_it_skips(without_avx, monkeypatch):
    monkeypatch.setenv("QEMU_X86_64", "qemu-x86_64 -cpu Haswell")
    tests = Path(__file__).with_name("test_vector_math.py")
    printed = run_program(sys.executable, "-m", "pytest", "--collect-only", "-q", "-p", "no:cacheprovider", tests)
    assert "x86-64-v3]" in printed and "x86-64-v4]" not in printed and "target x86-64-v3 was" not in printed
    assert "target x86-64-v4 was skipped: this processor cannot run it, and the installed QEMU lacks avx512f" in printed


@pytest.mark.parametrize("optimize", ["speed", "size"])
@pytest.mark.parametrize("level", ["-O2", "-O3"])
def test_generic_sums_of_few_columns_survive_the_c_compiler(level, optimize):
    """GCC 12 vectorises these wrongly once it has unrolled the loop over the columns."""
    widths = (2, 3, 4, 8, 16)
    inputs, outputs = ", ".join(f"int8[64, {n}] x{n}" for n in widths), ", ".join(f"float y{n}" for n in widths)
    nodes = "c@ = Cast<to = 6>(x@) d@ = Sub(c@, zero) s@ = ReduceSum(d@, axes) m@ = Mul(s@, k) y@ = Cast<to = 1>(m@) "
    body = "".join(nodes.replace("@", str(n)) for n in widths)
    model = parse(f"({inputs}) => ({outputs}) {{ {body} }}", zero=np.int32(-23), axes=[0], k=np.int32(134))
    feeds = {f"x{n}": np.random.default_rng(n).integers(-128, 128, (64, n), np.int8) for n in widths}
    session = onnx_strata.compile(model, optimize=optimize).load([level])
    assert_same(session.run(None, feeds), run_onnx_runtime(model, feeds), 0)
