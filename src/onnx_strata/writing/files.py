"""Writes output files whole or not at all."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from onnx_strata.dialects.diagnostics import CompileError


def write_files(folder: Path, files: Mapping[str, bytes | bytearray]) -> list[Path]:
    """Replaces nothing in `folder` until all the files have been written, and then all of them or none."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if taken := [name for name in files if (folder / name).is_dir()]:
            raise CompileError(f"cannot write {folder / taken[0]}: it is a folder")
        with tempfile.TemporaryDirectory(prefix=".onnx-strata-", dir=folder) as staging:
            (new := Path(staging, "new")).mkdir()
            (old := Path(staging, "old")).mkdir()
            for name, content in files.items():
                (new / name).write_bytes(content)
            with _locked(folder):
                _swap(list(files), folder, new, old)
    except OSError as error:
        raise CompileError(f"cannot write to {folder}: {error.strerror or error}") from error
    return [folder / name for name in files]


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Writers take turns, so that a header and its C file come from the same one."""
    with ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            with suppress(OSError):  # network file systems lock no folder
                stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def _swap(names: Sequence[str], folder: Path, new: Path, old: Path) -> None:
    """Moves the files from `new` into `folder`. After a failure or an interrupt, what was there is back."""
    try:
        for name in names:
            if os.path.lexists(folder / name):
                try:
                    os.link(folder / name, old / name, follow_symlinks=False)  # a reader never finds it missing
                except OSError:
                    os.replace(folder / name, old / name)
            os.replace(new / name, folder / name)
    except BaseException:
        for name in names:
            if os.path.lexists(old / name):
                os.replace(old / name, folder / name)
            elif not (new / name).exists():
                (folder / name).unlink()
        raise
