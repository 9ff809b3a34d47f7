"""Loads the tensors that a model keeps in other files, which must lie in its own folder."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path

from onnx import TensorProto

from onnx_strata.dialects.diagnostics import CompileError
from onnx_strata.dialects.limits import LimitError, limit
from onnx_strata.dialects.tensor_protos import label, raw_size

LFS_POINTER = b"version https://git-lfs"


def load_external_data(tensors: Iterable[TensorProto], model: Path) -> list[Path]:
    """Moves the data into the tensors, and returns the files that it was in."""
    sizes: dict[Path, int] = {}
    loaded = 0
    for tensor in tensors:
        entries, length = {entry.key: entry.value for entry in tensor.external_data}, raw_size(tensor)
        location = entries.get("location", "")
        try:
            file = _locate(location, model)
            sizes[file] = file.stat().st_size
            if (loaded := loaded + min(length, sizes[file])) > sum(sizes.values()) + limit("bytes"):
                raise LimitError("bytes", f"with {label(tensor)}, the external data that tensors share")
            tensor.raw_data = _read(file, _number(entries, "offset"), _number(entries, "length"), length)
        except (OSError, ValueError) as cause:
            reason = getattr(cause, "strerror", None) or cause
            raise CompileError(
                f"cannot read the external data of {label(tensor)} from '{location}': {reason}"
            ) from cause
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")
    return list(sizes)


def _locate(location: str, model: Path) -> Path:
    """A link may lead to the folder that the model's own link leads to, as in a cache of files named by checksum."""
    if not location:
        raise ValueError("it names no file")
    file = model.parent / location
    real, folder, store = (Path(os.path.realpath(each)) for each in (file, model.parent, model))
    climbs = os.path.isabs(location) or Path(os.path.normpath(location)).parts[:1] == ("..",)
    if climbs or not (real.is_relative_to(folder) or real.parent == store.parent):
        raise ValueError(f"it {'lies' if climbs else 'links to a file'} outside the model's folder; copy it in")
    if file.exists() and not file.is_file():
        raise ValueError("it is no regular file")
    return file


def _number(entries: dict[str, str], key: str) -> int:
    if not re.fullmatch(r"[0-9]{1,20}", text := entries.get(key, "0").strip()):
        raise ValueError(f"its {key}, '{text}', is no count of bytes")
    return int(text)


def _read(file: Path, offset: int, stated: int, length: int) -> bytes:
    if stated not in (0, length):
        raise ValueError(f"its length is {stated} bytes, and its shape needs {length}")
    with file.open("rb") as stream:
        if stream.read(len(LFS_POINTER)) == LFS_POINTER:
            raise ValueError("it is a Git LFS pointer; fetch the data with 'git lfs pull'")
        if offset + length > (size := stream.seek(0, os.SEEK_END)):
            raise ValueError(f"it needs {length} bytes at offset {offset}, and the file has only {size}")
        stream.seek(offset)
        return stream.read(length)
