"""The plugins in examples/passes, through the commands that the docs give."""

import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

from support import parse, random_inputs, run_onnx_runtime

ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "examples/passes"
TUTORIAL = "--load-plugin=drop_dead_channels.py --insert-pass-after fold-scales=drop-dead-channels"


def shell(command, status=0):
    done = subprocess.run(["bash", "-o", "pipefail", "-c", command], cwd=EXAMPLES, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def save_test_data(folder, given, expected):
    onnx.save_tensor(onnx.numpy_helper.from_array(given), folder / "input_0.pb")
    onnx.save_tensor(onnx.numpy_helper.from_array(expected), folder / "output_0.pb")


@pytest.fixture
def sparse_model(tmp_path):
    """Of 8 channels that pass through a depthwise layer, the last Conv reads 3."""
    last = np.random.default_rng(2).standard_normal((4, 8, 1, 1), np.float32)
    last[:, [0, 2, 3, 5, 7]] *= 1e-20
    graph = """(float[1,3,6,6] x) => (float y) {
        a = Conv(x, w0, b0)  r = Relu(a)  d = Conv<group = 8>(r, w1, b1)  s = Relu(d)  y = Conv(s, w2, b2)
    }"""
    model = parse(graph, w0=(8, 3, 1, 1), b0=(8,), w1=(8, 1, 3, 3), b1=(8,), w2=last, b2=(4,))
    onnx.save(model, tmp_path / "m.onnx")
    feeds = random_inputs(model)
    save_test_data(tmp_path, feeds["x"], run_onnx_runtime(model, feeds)[0])
    return shlex.quote(str(tmp_path))


def test_the_tutorials_filecheck_test():
    (command,) = re.findall(r"^// RUN: (.*)$", (EXAMPLES / "drop_dead_channels.mlir").read_text(), re.M)
    shell(command.replace("%s", "drop_dead_channels.mlir").replace("%S", "."))


def test_the_tutorials_pass_keeps_the_values_and_saves_work(sparse_model):
    per_channel = 3 * 36 + 9 * 16 + 4 * 16
    command = f"onnx-compile {sparse_model}/m.onnx {TUTORIAL} --test-data {sparse_model} -o {sparse_model}/net.c"
    assert f" {3 * per_channel} multiply-adds" in shell(command)
    assert f" {8 * per_channel} multiply-adds" in shell(f"{command} --strict-float")


def test_the_tutorials_check_and_benchmark(sparse_model):
    shell(f"onnx-opt {sparse_model}/m.onnx --default-pipeline {TUTORIAL} --check-each")
    printed = shell(f"onnx-opt {sparse_model}/m.onnx --default-pipeline {TUTORIAL} --benchmark")
    assert re.search(r"multiply-adds .* 0\.375", printed) and "the results agree" in printed


def test_check_each_catches_the_wrong_pass():
    printed = shell("onnx-opt pools.onnxtxt --load-plugin=relu_after_pool.py -p relu-after-pool --check-each", 3)
    assert "node 4 (AveragePool): values diverge here after pass 'relu-after-pool'" in printed


def test_the_added_operator(tmp_path):
    save_test_data(tmp_path, np.float32([[3, 9], [-4, -3], [3, 4]]), np.float32([[5], [5], [0]]))
    folder = shlex.quote(str(tmp_path))
    flags = f"--load-plugin=distance.py --dim n=1..64 --verify --test-data {folder} -o {folder}/net.c"
    assert shell(f"onnx-compile nearest.onnxtxt {flags}").count("ok  output 'gap'") == 4


@pytest.mark.parametrize(
    ("page", "example"),
    [
        ("write-a-pass.md", "drop_dead_channels.py"),
        ("write-a-pass.md", "drop_dead_channels.mlir"),
        ("add-an-operator.md", "distance.py"),
    ],
)
def test_the_docs_show_the_code_that_runs(page, example):
    text = (ROOT / "docs" / page).read_text()
    assert [line for line in (EXAMPLES / example).read_text().splitlines()[1:] if line not in text] == []
