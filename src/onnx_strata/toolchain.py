"""Runs the C compiler."""

from __future__ import annotations

import os
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path

from onnx_strata.dialects.diagnostics import CompileError
from onnx_strata.dialects.targets import Target, c_compiler


def build_library(sources: Sequence[Path], library: Path, target: Target, cflags: Sequence[str] = ()) -> None:
    """Builds a shared library from C files that stand in its folder."""
    flags = ["-O2", *target.cflags, *shlex.split(os.environ.get("CFLAGS", "")), *cflags]
    command = [
        *c_compiler(),
        *flags,
        "-shared",
        "-fPIC",
        *(source.name for source in sources),
        "-o",
        library.name,
        "-lm",
    ]
    try:
        built = subprocess.run(command, cwd=library.parent, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise CompileError(f"cannot run the C compiler: {error}", help="install one, or name it in CC") from error
    if built.returncode:
        raise CompileError(
            f"the C compiler failed: {shlex.join(command)}", note="\n".join(built.stderr.splitlines()[:20])
        )
