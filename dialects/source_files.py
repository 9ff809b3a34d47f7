"""The files that a target brings: those of `runtime_c` by name, and any other with its text."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from importlib import resources
from pathlib import Path
from typing import TypeAlias

from onnx_strata.dialects.diagnostics import CompileError
from onnx_strata.dialects.records import check_fields

_PLAIN_NAME = r"\w[\w.+-]*"


@dataclass(frozen=True)
class SourceFile:
    name: str
    text: str = field(repr=False)
    path: Path | None = field(default=None, compare=False)
    """Where it was read from."""

    def __post_init__(self) -> None:
        check_fields(self)
        if not re.fullmatch(_PLAIN_NAME, self.name):
            raise CompileError(f"a file's name must be letters, digits and . _ + -, not {self.name!r}")


FileLike: TypeAlias = str | Path | SourceFile
"""A string names a file of `runtime_c`."""


def source_file(file: FileLike) -> SourceFile:
    if isinstance(file, Path):
        try:
            return SourceFile(file.name, file.read_text("utf-8"), file.absolute())
        except OSError as cause:
            raise CompileError(f"cannot read {file}: {cause.strerror}") from cause
        except UnicodeDecodeError as cause:
            raise CompileError(f"cannot read {file}: it is not text in UTF-8") from cause
    return _runtime_file(file) if isinstance(file, str) else file


def without_paths(files: Iterable[FileLike]) -> tuple[FileLike, ...]:
    """Each path is replaced by what it holds now, and each name is checked."""
    read = [(file, source_file(file)) for file in files]
    return tuple(file if isinstance(file, str) else source for file, source in read)


@cache
def _runtime_file(name: str) -> SourceFile:
    file = resources.files("onnx_strata.runtime_c").joinpath(name)
    if not re.fullmatch(rf"(boards/)?{_PLAIN_NAME}", name) or len(name) > 100 or not file.is_file():
        raise CompileError(
            f"onnx-strata has no file named '{name}'",
            help="give a file of your own as a path, as in Path(__file__).with_name('mine.h')",
        )
    return SourceFile(file.name, file.read_text("utf-8"))
