"""What a wheel holds."""

import shutil
import sys
import tarfile
import tomllib
import zipfile
from pathlib import Path

import pytest

from support import run_program

ROOT = Path(__file__).parent.parent


def test_the_source_distribution_gives_a_whole_wheel_that_works_elsewhere(tmp_path):
    def python(folder, script, *arguments):
        return run_program(sys.executable, "-c", script, *arguments, cwd=folder)

    pytest.importorskip("setuptools", minversion="77")
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "out")
    checkout = shutil.copytree(ROOT, tmp_path / "checkout", ignore=ignored)
    folders = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["setuptools"]["package-dir"]
    wanted = {
        Path(*name.split("."), file.relative_to(checkout / folder)).as_posix()
        for name, folder in folders.items()
        for file in (checkout / folder).rglob("*")
        if file.is_file()
    }
    python(checkout, "from setuptools import build_meta; build_meta.build_sdist('..')")
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(tmp_path / "source")
    (source,) = (tmp_path / "source").iterdir()
    python(source, "from setuptools import build_meta; build_meta.build_wheel('../..')")
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == wanted
        wheel.extractall(tmp_path / "site")
    script = "from onnx_strata.tools import onnx_compile as c; print(c.__file__); raise SystemExit(c.main())"
    printed = python(tmp_path / "site", script, source / "examples/digits/model.onnx", "--verify", "--report=r.html")
    assert printed.startswith(str(tmp_path / "site")) and "onnx_strata/py.typed" in wanted
