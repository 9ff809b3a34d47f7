"""Reads a model from its file, in any of ONNX's formats."""

from __future__ import annotations

import hashlib
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import onnx
from google.protobuf.message import EncodeError

from onnx_strata.dialects.diagnostics import CompileError

ModelLike: TypeAlias = str | os.PathLike[str] | onnx.ModelProto

_OTHER_FILES = {
    (0, b"version https://git-lfs"): "it is a Git LFS pointer; fetch the model with 'git lfs pull'",
    (4, b"TFL3"): "it is a TensorFlow Lite model; convert it with tf2onnx",
    (0, b"PK\x03\x04"): "it is a ZIP archive, as PyTorch checkpoints are; export the model with torch.onnx.export",
    (0, b"\x80\x02"): "it is a Python pickle, as old PyTorch checkpoints are; export the model with torch.onnx.export",
    (0, b"\x89HDF"): "it is an HDF5 file, as Keras saves; convert it with tf2onnx",
}


@dataclass(frozen=True)
class ModelFile:
    """A model with its external data loaded. `path` is "" for one that was given in memory."""

    proto: onnx.ModelProto
    path: str
    sha256: str
    positions: Sequence[int] | None = None
    """Once the model has been cut down: where each of its nodes stands in the file."""
    unread: Sequence[str] = ()
    """The inputs that it has no use for since then."""


def read_model(model: ModelLike) -> ModelFile:
    if isinstance(model, onnx.ModelProto):
        try:
            return ModelFile(model, "", hashlib.sha256(model.SerializeToString(deterministic=True)).hexdigest())
        except (ValueError, EncodeError):  # past 2 GB it has no serialised form
            return ModelFile(model, "", "")
    path = Path(model)
    try:
        try:
            data = path.read_bytes()
        except OSError as cause:
            raise CompileError(f"cannot read it: {cause.strerror}") from cause
        proto = parse_model(data, onnx.serialization.registry.get_format_from_file_extension(path.suffix) or "protobuf")
        try:
            onnx.load_external_data_for_model(proto, str(path.absolute().parent))
        except (OSError, ValueError, onnx.checker.ValidationError) as cause:
            raise CompileError(f"cannot read its external data: {cause}") from cause
    except CompileError as error:
        error.file = str(path)
        raise
    return ModelFile(proto, str(path), hashlib.sha256(data).hexdigest())


def parse_model(data: bytes, format: str) -> onnx.ModelProto:
    """`format` is one of `onnx.serialization`'s."""
    reason = "it is empty" if not data else "it holds no graph"
    try:
        with warnings.catch_warnings(action="ignore"):  # that the text format is experimental
            content = data if format == "protobuf" else data.decode("utf-8-sig")
            proto = onnx.load_model_from_string(content, format)
        if proto.HasField("graph"):
            return proto
    except Exception as cause:  # each format's parser has error classes of its own
        text = cause.args[0].decode(errors="replace") if cause.args and isinstance(cause.args[0], bytes) else str(cause)
        reason = " ".join(text.split())[:300] if format != "protobuf" else "it is cut short, or is no ONNX file"
    reason = next((why for (at, magic), why in _OTHER_FILES.items() if data.startswith(magic, at)), reason)
    raise CompileError(f"not an ONNX model: {reason}")
