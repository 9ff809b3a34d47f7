"""Small models, each of a kind that other ONNX compilers get wrong. A file's first line names the fault."""

from pathlib import Path

import onnx
import pytest

from support import assert_matches


@pytest.mark.parametrize("path", sorted(Path(__file__).with_name("cases").iterdir()), ids=lambda path: path.stem)
def test_case_gives_onnx_runtimes_result(path):
    assert_matches(onnx.parser.parse_model(path.read_text("utf-8")))
