"""The manual's recipes for Zephyr and Arduino build beside the names that those systems have."""

import re
from pathlib import Path

import onnx_strata
from support import parse, run_program

PAGE = (Path(__file__).parents[1] / "docs/firmware.md").read_text("utf-8")
ZEPHYR = "enum net_verdict { NET_OK, NET_CONTINUE, NET_DROP };\n"
ARDUINO = """#define INPUT 0
#define OUTPUT 1
enum { A0 };
int analogRead(int);
extern struct Port { void begin(long); void println(float); } Serial;
"""


def follow(title, folder):
    """Writes a model to where the recipe says. Returns the recipe's text and the C file."""
    recipe = PAGE.partition(f"## {title}\n")[2].partition("\n## ")[0]
    file = folder / re.search(r"`-o (\S+\.c)", recipe)[1]
    onnx_strata.compile(parse("(float[4] x) => (float[4] y) { y = Relu(x) }")).write(file)
    return recipe, file


def test_zephyrs_network_headers_may_follow_the_models(tmp_path):
    recipe, file = follow("Zephyr", tmp_path)
    function, success = re.search(r"`(\w+_run)`, which returns `(\w+)`", recipe).groups()
    call = f"int infer(void *arena, float *x, float *y) {{ return {function}(arena, x, y) == {success}; }}"
    file.with_name("main.c").write_text(f'#include "{file.stem}.h"\n{ZEPHYR}{call}\n')
    run_program("cc", "-Wall", "-Werror", "-fsyntax-only", file.with_name("main.c"))


def test_the_arduino_sketch_builds(tmp_path):
    recipe, file = follow("Arduino", tmp_path)
    sketch = re.search(r"(?s)```cpp\n(.*?)```", recipe)[1]
    (source := file.parents[1] / "sketch.cpp").write_text(ARDUINO + sketch + ZEPHYR)
    run_program("g++", "-Wall", "-Werror", "-fsyntax-only", source)
