"""What build systems and scripts rely on: the CMake package, dependency files and plain output."""

import os
import pty
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest

from commands import compile_command, opt
from onnx_strata.writing.messages import say
from support import parse, require, run_program

ROOT = Path(__file__).parent.parent
LTO = "-DCMAKE_INTERPROCEDURAL_OPTIMIZATION=ON"
PROJECT = """cmake_minimum_required(VERSION 3.20)
project(app C)
find_package(OnnxStrata REQUIRED)
onnx_strata_add_model(net "my models/m.onnx" --input-value k=@k.npy --load-plugin plugin.py {})
add_executable(app main.c)
target_link_libraries(app PRIVATE net)
"""
MAIN = """#include <stdio.h>
#include "net.h"
static _Alignas(NET_ARENA_ALIGN) char arena[NET_ARENA_SIZE + 1];
int main(void) {
    float x[4] = {1, 1, 1, 1}, y[4];
    return net_run(arena, x, y) || printf("%g", y[3]) < 0;
}
"""


def save_model(folder, data="w #1.bin"):
    """y = (x + w) * k, where w is 0, 1, 2, 3 in a file of its own."""
    model = parse("(float[4] x, float[1] k) => (float[4] y) { a = Add(x, w) y = Mul(a, k) }", w=np.arange(4, dtype="f"))
    folder.mkdir(exist_ok=True)
    onnx.save(model, folder / "m.onnx", save_as_external_data=True, location=data, size_threshold=0)
    return folder / "m.onnx", folder / data


@pytest.mark.parametrize(
    ("generator", "tool", "flags"),
    [("Unix Makefiles", "make", "--weights=incbin"), ("Ninja", "ninja", "--weights source --threads 2")],
)
def test_cmake_compiles_a_model_again_when_what_it_read_changes(generator, tool, flags, tmp_path):
    require("cmake", tool)
    _, data = save_model(tmp_path / "my models", "w 1.bin")
    for name, text in {"CMakeLists.txt": PROJECT.format(flags), "main.c": MAIN}.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "plugin.py").write_bytes(min((ROOT / "examples/passes").glob("[a-z]*.py")).read_bytes())
    np.save(tmp_path / "k.npy", np.float32([2]))
    package, out = compile_command("--cmake-dir").ok().out.strip(), tmp_path / "the build"
    run_program("cmake", "-G", generator, "-S", tmp_path, "-B", out, f"-DOnnxStrata_DIR={package}", LTO)

    def build():
        return "Compiling ONNX model" in run_program("cmake", "--build", out), run_program(out / "app")

    assert build() == (True, "8")
    assert build() == (False, "8")
    data.write_bytes(np.float32([0, 1, 2, 9]).tobytes())
    assert build() == (True, "20")
    np.save(tmp_path / "k.npy", np.float32([3]))
    assert build() == (True, "30")
    (tmp_path / "plugin.py").touch()
    assert build() == (True, "30")


def test_make_reads_the_dependency_file(tmp_path):
    require("make")
    model, data = save_model(tmp_path / "$(here)")
    compile_command(model, "-o", tmp_path / "net.c", "--depfile", tmp_path / "net.d").ok()
    (tmp_path / "Makefile").write_text(f"{tmp_path / 'net.c'}:\n\t@echo stale\ninclude net.d\n")
    assert "stale" not in run_program("make", cwd=tmp_path)
    os.utime(data, (0, (tmp_path / "net.c").stat().st_mtime + 1))
    assert "stale" in run_program("make", cwd=tmp_path)
    data.unlink()
    assert "stale" in run_program("make", cwd=tmp_path)


@pytest.mark.parametrize("name", ["a;b", "a\nb", "a:b", "a=b", "a$b", "a`b"])
def test_a_name_that_make_would_misread_is_refused(name, tmp_path):
    model, _ = save_model(tmp_path, name)
    compile_command(model, "-o", tmp_path / "o/net.c", "--depfile", tmp_path / "o/net.d").refused("cannot name")
    assert not (tmp_path / "o").exists()


def test_both_commands_state_the_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["version"]
    assert compile_command("--version").ok().out.startswith(f"onnx-compile {version} ")
    assert opt("--version").ok().out.startswith(f"onnx-opt {version} ")


def test_quiet_leaves_only_errors(tmp_path):
    onnx.save(parse("(float[n,3] x) => (float[n,3] y) { y = Relu(x) }"), model := tmp_path / "m.onnx")
    assert "note: " in compile_command(model, "-o", tmp_path / "loud.c").ok().err
    assert compile_command(model, "-o", tmp_path / "m.c", "--verify", "--quiet") == (0, b"", "")
    assert (tmp_path / "m.c").exists() and compile_command(model, "--check", "-q") == (0, b"", "")
    assert opt(model, "--lower-to-tensor").ok().err and not opt(model, "--lower-to-tensor", "-q").ok().err
    assert "\033" not in compile_command(tmp_path / "absent.onnx", "-q").refused("error: ").err


@pytest.mark.parametrize(
    ("term", "no_color", "coloured"), [("xterm", "", True), ("xterm", "1", False), ("dumb", "", False)]
)
def test_colour_on_a_terminal(term, no_color, coloured, monkeypatch):
    monkeypatch.setenv("TERM", term)
    monkeypatch.setenv("NO_COLOR", no_color)
    screen, device = pty.openpty()
    with open(screen, "rb", 0) as reader, open(device, "w") as terminal:
        say("error: no", terminal)
        assert reader.readline().rstrip() == (b"\033[1;31merror\033[0m: no" if coloured else b"error: no")
