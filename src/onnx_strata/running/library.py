"""Builds a program's C as a shared library, and calls it in this process."""

from __future__ import annotations

import hashlib
import os
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import cffi

from onnx_strata.c.interface import Parameter
from onnx_strata.dialects.diagnostics import CompileError
from onnx_strata.dialects.settings import Settings
from onnx_strata.dialects.targets import c_compiler
from onnx_strata.running.library_cache import LibraryCache
from onnx_strata.running.own_functions import split_libraries
from onnx_strata.running.toolchain import build_library, host_compiler
from onnx_strata.writing.files import write_files


def _cache_key(files: Sequence[Path], compiler: Sequence[str]) -> str | None:
    """The preprocessor's output stands for the headers, the compiler's version and what `-march=native` means here."""
    names = [file.name for file in files if file.suffix == ".c"]
    try:
        expanded = subprocess.run(
            [*compiler, "-fPIC", "-E", "-P", "-dD", *names], cwd=files[0].parent, capture_output=True
        )
    except OSError:
        return None
    if expanded.returncode:
        return None
    programs = [os.stat(path) for word in c_compiler() if (path := shutil.which(word))]
    host = platform.system(), platform.machine(), platform.libc_ver()
    facts = compiler, host, [(each.st_size, each.st_mtime_ns) for each in programs], [file.name for file in files]
    key = hashlib.sha256(repr(facts).encode())
    for content in (expanded.stdout, *(file.read_bytes() for file in files)):
        key.update(hashlib.sha256(content).digest())
    return key.hexdigest()


def _fetch_or_build(files: Sequence[Path], library: Path, settings: Settings, cflags: Sequence[str]) -> None:
    cache = LibraryCache.from_environment()
    _, libraries = split_libraries(cflags)  # which may change without the key showing it
    key = _cache_key(files, host_compiler(settings, cflags)) if cache.limit and not libraries else None
    if key and (content := cache.get(key)):
        write_files(library.parent, {library.name: content})
        return
    build_library([file for file in files if file.suffix == ".c"], library, settings, cflags)
    if key:
        cache.put(key, library.read_bytes())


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
        self._ffi: Any = cffi.FFI()
        self._ffi.cdef(f"int {function}({', '.join(['void *'] * len(parameters))}); void net_reset(void *, uint64_t);")
        with tempfile.TemporaryDirectory(prefix="onnx-strata-") as folder:
            written, library = write_files(Path(folder), files), Path(folder, "net.so")
            _fetch_or_build(written, library, settings, cflags)
            # OpenMP's idle threads would crash if its library were unloaded under them.
            flags = os.RTLD_NOW | (os.RTLD_NODELETE if settings.threads > 1 else 0)
            try:
                self._library: Any = self._ffi.dlopen(str(library), flags)
            except OSError as error:
                raise CompileError(
                    "cannot load the library that the C compiler built",
                    note=str(error).partition("  Additionally")[0],
                    help="CC and CFLAGS must build for this machine, and TMPDIR must allow programs to run",
                ) from error
        self._function = getattr(self._library, function)
        self.lend: Any = self._ffi.from_buffer
        """Makes a buffer an argument of `run`, for any number of calls."""

    def run(self, arguments: Sequence[Any]) -> tuple[int, None]:
        """What the function returns for these buffers. Only a board has a measurement to go with it."""
        return self._function(*arguments), None

    def reset(self, state: Any, seed: int) -> None:
        self._library.net_reset(self._ffi.from_buffer(state), seed)
