"""Constant tensors: NumPy arrays that the IR holds by handle, and the side file that stores them."""

from __future__ import annotations

import hashlib
import json
import os
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np

from onnx_strata.dialects import dtypes
from onnx_strata.dialects.diagnostics import CompileError
from onnx_strata.dialects.dtypes import STRING, DType
from onnx_strata.dialects.limits import require_within

FILE_VERSION = 1
ARCHIVE_ERRORS = (OSError, EOFError, ValueError, OverflowError, RuntimeError, zipfile.BadZipFile, zlib.error)
"""What reading a damaged ZIP archive can raise."""


class Constant:
    """An array that nothing writes to. Two are equal when their types, shapes and bits are."""

    def __init__(self, array: Any) -> None:
        values = np.asarray(array, order="C")
        self.dtype: DType = dtypes.from_numpy(values.dtype)
        self.array = values.astype(object) if self.dtype is STRING else values.view()
        self.array.flags.writeable = False
        self.shape: tuple[int, ...] = self.array.shape

    def data(self) -> bytes | memoryview:
        """The elements as the side file stores them: little-endian, at least a byte each, strings as a JSON list."""
        if self.dtype is STRING:
            return json.dumps(self.array.ravel().tolist()).encode()
        return self.array.reshape(-1).view(np.uint8).data

    @staticmethod
    def from_data(data: bytes, dtype: DType, shape: tuple[int, ...]) -> Constant:
        flat = np.array(json.loads(data), object) if dtype is STRING else np.frombuffer(data, dtype.numpy)
        return Constant(flat.reshape(shape))

    @cached_property
    def handle(self) -> str:
        """The name that the IR knows it by: a checksum of its elements."""
        return hashlib.sha256(self.data()).hexdigest()[:24]

    def __hash__(self) -> int:
        return hash((self.dtype, self.shape, self.handle))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Constant):
            return NotImplemented
        return self is other or (self.dtype, self.shape, self.handle) == (other.dtype, other.shape, other.handle)


def save_constants(file: IO[bytes], constants: Iterable[Constant]) -> None:
    """Writes a side file: an uncompressed ZIP archive with a `version` member and one member per handle."""
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo("version"), str(FILE_VERSION))
        for handle, constant in {constant.handle: constant for constant in constants}.items():
            archive.writestr(zipfile.ZipInfo(handle), constant.data())


def load_constants(path: Path) -> Mapping[str, bytes]:
    try:
        with path.open("rb") as file:
            return read_constants(file, f"the constants file {path}")
    except OSError as error:
        raise CompileError(f"cannot read the constants file {path}: {error.strerror}") from error


def read_constants(file: IO[bytes], what: str) -> Mapping[str, bytes]:
    try:
        size = file.seek(0, os.SEEK_END)
        with zipfile.ZipFile(file) as archive:
            unpacked = sum(member.file_size for member in archive.infolist()) - size
            require_within("bytes", unpacked, f"what {what} unpacks to")
            members = {name: archive.read(name) for name in archive.namelist()}
    except ARCHIVE_ERRORS as error:
        raise CompileError(f"{what} is cut short or damaged: {error}") from error
    if (version := members.pop("version", b"none").decode(errors="replace")) != str(FILE_VERSION):
        raise CompileError(f"{what} has format version {version}; this release reads {FILE_VERSION}")
    return members
