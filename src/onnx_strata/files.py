"""Writes output files whole or not at all."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

from onnx_strata.dialects.diagnostics import CompileError


def write_files(folder: Path, files: Mapping[str, bytes | bytearray]) -> list[Path]:
    """Replaces nothing in `folder` until all the files have been written."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if taken := [name for name in files if (folder / name).is_dir()]:
            raise CompileError(f"cannot write {folder / taken[0]}: it is a folder")
        with tempfile.TemporaryDirectory(prefix=".onnx-strata-", dir=folder) as staging:
            for name, content in files.items():
                Path(staging, name).write_bytes(content)
            for name in files:
                os.replace(Path(staging, name), folder / name)
    except OSError as error:
        raise CompileError(f"cannot write to {folder}: {error.strerror or error}") from error
    return [folder / name for name in files]
