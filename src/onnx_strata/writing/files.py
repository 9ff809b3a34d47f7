"""Writes output files whole or not at all."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, TypeAlias

from onnx_strata.dialects.diagnostics import CompileError

Content: TypeAlias = bytes | bytearray


class _Move(NamedTuple):
    """A file that waits in `new` to replace `target`, which can be kept in `old` meanwhile."""

    target: Path
    new: Path
    old: Path


def is_stream(path: Path) -> bool:
    """Whether it is a device or a pipe, such as /dev/null, which is written to and never replaced."""
    return os.path.exists(path) and not (path.is_file() or path.is_dir())


def write_files(folder: Path, files: Mapping[str, Content], sources: Iterable[Path] = ()) -> list[Path]:
    return write_paths([(folder / name, content) for name, content in files.items()], sources)


def write_paths(files: Sequence[tuple[Path, Content]], sources: Iterable[Path] = ()) -> list[Path]:
    """Replaces nothing until all the files have been written, and then all of them or none.

    A symbolic link stays, and the file that it leads to is replaced. `sources` were read, and may not be replaced.
    """
    taken = {os.path.realpath(source): "one of the inputs" for source in sources}
    with ExitStack() as stack:
        moves = []
        for path, content in files:
            with _reported(path):
                if is_stream(path):
                    path.write_bytes(content)
                    continue
                target = Path(os.path.realpath(path))
                if what := "a folder" if target.is_dir() else taken.get(str(target)):
                    raise CompileError(f"cannot write to {path}: it is {what}", help="choose another name")
                taken[str(target)] = "the name of two outputs"
                target.parent.mkdir(parents=True, exist_ok=True)
                staging = stack.enter_context(tempfile.TemporaryDirectory(prefix=".onnx-strata-", dir=target.parent))
                moves.append(move := _Move(target, Path(staging, "new"), Path(staging, "old")))
                move.new.write_bytes(content)
        for folder in sorted({move.target.parent for move in moves}):
            _lock(folder, stack)
        _swap(moves)
    return [path for path, _ in files]


@contextmanager
def _reported(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CompileError(f"cannot write to {path}: {error.strerror or error}") from error


def _lock(folder: Path, stack: ExitStack) -> None:
    """Writers take turns, so that a header and its C file come from the same one."""
    if sys.platform != "win32":
        import fcntl

        with suppress(OSError):  # network file systems lock no folder
            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX)


def _swap(moves: Sequence[_Move]) -> None:
    """After a failure or an interrupt, what was there is back."""
    try:
        for target, new, old in moves:
            with _reported(target):
                if os.path.lexists(target):
                    try:
                        os.link(target, old, follow_symlinks=False)  # a reader never finds it missing
                    except OSError:
                        os.replace(target, old)
                os.replace(new, target)
    except BaseException:
        for target, new, old in moves:
            if os.path.lexists(old):
                os.replace(old, target)
            elif not new.exists():
                target.unlink()
        raise
