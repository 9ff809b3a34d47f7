"""Builds C for this machine, and loads it."""

from __future__ import annotations

import os
import shlex
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import cffi

from onnx_strata.c.interface import Parameter
from onnx_strata.dialects.diagnostics import CompileError
from onnx_strata.dialects.settings import Settings
from onnx_strata.dialects.targets import c_compiler, runs_here
from onnx_strata.files import write_files


def build_library(sources: Sequence[Path], library: Path, settings: Settings, cflags: Sequence[str] = ()) -> None:
    """Builds a shared library from C files that stand in its folder."""
    run_compiler(sources, library, settings, [*cflags, "-shared", "-fPIC"])


def run_compiler(sources: Sequence[Path], output: Path, settings: Settings, cflags: Sequence[str]) -> None:
    """Builds and links C files that stand in the output's folder."""
    flags = ["-O2", *settings.cflags, *shlex.split(os.environ.get("CFLAGS", "")), *cflags]
    command = [*c_compiler(), *flags, *(source.name for source in sources), "-o", output.name, "-lm"]
    try:
        built = subprocess.run(command, cwd=output.parent, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise CompileError(f"cannot run the C compiler: {error}", help="install one, or name it in CC") from error
    if built.returncode:
        raise CompileError(
            f"the C compiler failed: {shlex.join(command)}", note="\n".join(built.stderr.splitlines()[:20])
        )


class Library:
    """A model's functions in this process. `files` are those of a model named `net`."""

    def __init__(
        self,
        files: Mapping[str, bytes | bytearray],
        parameters: Sequence[Parameter],
        settings: Settings,
        cflags: Sequence[str] = (),
        function: str = "net_run",
    ) -> None:
        if not runs_here(settings.machine):
            raise CompileError(f"this machine cannot run code for {settings.target}", help="use --target=native")
        self._ffi: Any = cffi.FFI()
        self._ffi.cdef(f"int {function}({', '.join(['void *'] * len(parameters))}); void net_reset(void *, uint64_t);")
        with tempfile.TemporaryDirectory(prefix="onnx-strata-") as folder:
            written, library = write_files(Path(folder), files), Path(folder, "net.so")
            build_library([file for file in written if file.suffix == ".c"], library, settings, cflags)
            # OpenMP's idle threads would crash if its library were unloaded under them.
            flags = os.RTLD_NOW | (os.RTLD_NODELETE if settings.threads > 1 else 0)
            self._library: Any = self._ffi.dlopen(str(library), flags)
        self._function = getattr(self._library, function)
        self.lend: Any = self._ffi.from_buffer
        """Makes a buffer an argument of `run`, for any number of calls."""

    def run(self, arguments: Sequence[Any]) -> tuple[int, None]:
        """What the function returns for these buffers. Only a board has a measurement to go with it."""
        return self._function(*arguments), None

    def reset(self, state: Any, seed: int) -> None:
        self._library.net_reset(self._ffi.from_buffer(state), seed)
