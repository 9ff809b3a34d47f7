"""Outputs whose size depends on data, and that the model declares at the size that its exporter saw."""

import numpy as np
import onnx
import pytest

import onnx_strata
from commands import compile_command, opt
from onnx_strata import CompileError, RunError, Status
from support import assert_matches, load, parse

POSITIVES = "(float[6] x) => (float[2] y) { p = Greater(x, zero)  y = Compress(x, p) }"
TWO, FOUR = ({"x": np.float32(x)} for x in ([1, 0, 0, 2, 0, 0], [1, 2, 0, 3, 0, 4]))
NUMBERS = {"zero": np.float32(0), "one": np.float32(1)}


def test_a_declared_size_is_checked_with_a_note():
    program = onnx_strata.compile(model := parse(POSITIVES, **NUMBERS))
    assert len(program.notes) == 1 and "output 'y' must have shape [2]" in program.notes[0]
    assert_matches(model, TWO)
    with pytest.raises(RunError, match=r"output 'y' must have shape \[2\].*--open-outputs") as raised:
        program.load().run(None, FOUR)
    assert raised.value.status is Status.SHAPE


def test_the_error_names_the_flag_among_many_checks():
    sums = "  ".join(f"x{k + 1} = Add(x{k}, v{k})" for k in range(6))
    inputs = ", ".join(f"float[n{k}] v{k}" for k in range(6))
    model = parse(
        f"(float[6] x0, {inputs}) => (float[2] y) {{ {sums}  p = Greater(x6, zero)  y = Compress(x6, p) }}", **NUMBERS
    )
    session = load(model, dims={f"n{k}": (1, 6) for k in range(6)})
    with pytest.raises(RunError, match="--open-outputs"):
        session.run(None, {"x0": FOUR["x"]} | {f"v{k}": np.zeros(6, np.float32) for k in range(6)})


def test_the_flag_ignores_it():
    model = parse(POSITIVES, **NUMBERS)
    assert onnx_strata.compile(model, open_outputs=True).notes == []
    for feeds in TWO, FOUR:
        assert_matches(model, feeds, open_outputs=True)


def test_sizes_that_follow_from_shapes_get_no_note():
    assert onnx_strata.compile(parse("(float[n] x) => (float[2] y) { y = Neg(x) }"), dims={"n": (1, 6)}).notes == []


def test_a_declared_size_is_no_bound_with_the_flag():
    model = parse("(float[1] x) => (float[2] y) { n = Squeeze(x)  y = Range(zero, n, one) }", **NUMBERS)
    with pytest.raises(RunError, match=r"past its bound of 2.*--open-outputs"):
        load(model).run(None, feeds := {"x": np.float32([5])})
    with pytest.raises(CompileError, match="--max-extent y=N"):
        onnx_strata.compile(model, open_outputs=True)
    assert_matches(model, feeds, open_outputs=True, max_extent=8)


def test_both_commands(tmp_path):
    onnx.save(parse(POSITIVES, **NUMBERS), path := tmp_path / "m.onnx")
    header, output = tmp_path / "net.h", ["-o", tmp_path / "net.c"]
    for command, flags in (compile_command, output), (opt, [*output, "--default-pipeline", "--emit=c"]):
        assert "--open-outputs" in command(path, *flags).ok().err and "net_dims" not in header.read_text()
        assert command(path, *flags, "--open-outputs").ok().err == "" and "net_dims" in header.read_text()
    assert "--open-outputs" in compile_command(path, "--check").ok().out
    opt("--open-outputs", stdin=opt(path, "--lower-to-tensor").ok().out).refused("--open-outputs is too late")


def test_a_declared_size_that_cannot_be_reached_names_the_flag():
    with pytest.raises(CompileError, match=r"(?s)output 'y' must have shape \[9\].*--open-outputs"):
        onnx_strata.compile(parse(POSITIVES.replace("[2]", "[9]"), **NUMBERS))
