"""Inputs to try a model on, with the outputs to expect, and how test data stores them."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from onnx_strata.dialects.core import Port
from onnx_strata.dialects.diagnostics import CompileError
from onnx_strata.dialects.tensor_protos import array_of
from onnx_strata.dialects.types import MapType, OptionalType, SequenceType
from onnx_strata.running.descriptions import PortInfo
from onnx_strata.verifying.numpy_data import SUFFIXES, read_arrays


class Sample(NamedTuple):
    label: str
    feeds: dict[str, Any]
    expected: list[Any]
    continues: bool = False
    """Whether it is the call after the sample before it, and not the first after a reset."""


def passed_to(inputs: Iterable[Port | PortInfo], feeds: Mapping[str, Any]) -> dict[str, Any]:
    """The feeds without the states, which only the references are given."""
    return {port.name: feeds[port.name] for port in inputs if port.name in feeds}


def read_test_data(path: Path, inputs: Sequence[Port], outputs: Sequence[Port]) -> Iterator[Sample]:
    """`path` is one set, or a folder of sets. A set may leave out all the expected outputs."""
    archives = [] if any(path.glob("input_*")) else sorted(path.glob("*.npz"), key=lambda each: (_number(each), each))
    for each in sorted(path.glob("test_data_set_*"), key=_number) or archives or [path]:
        if not each.exists():
            raise CompileError(f"the test data {each} does not exist")
        if each.suffix in SUFFIXES or (any(each.glob("*.npy")) and not any(each.glob("input_*.pb"))):
            feeds, expected = read_arrays(each, inputs, outputs)
        elif each.is_dir():
            feeds = _read_side(each, "input", inputs)
            expected = _read_side(each, "output", outputs) if any(each.glob("output*")) or not inputs else []
        else:
            raise CompileError(f"the test data {each} is no folder, .npy or .npz file")
        yield Sample(each.name, dict(zip((port.name for port in inputs), feeds)), expected)


def files_of_test_data(path: Path) -> list[Path]:
    """All that `read_test_data` may read."""
    found = [path, *path.glob("*"), *path.glob("test_data_set_*/*")]
    return sorted(file for file in found if file.suffix in (".pb", *SUFFIXES))


def _number(path: Path) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", path.stem)]


def _read_side(folder: Path, side: str, ports: Sequence[Port]) -> list[Any]:
    """The values in the ports' order: by name where the files carry the ports' names, and otherwise by number."""
    files = sorted(folder.glob(f"{side}_*.pb"), key=_number)
    named: dict[str, Path] = {}
    kinds = {port.name: _message_class(port.type) for port in ports}
    for file, kind in itertools.product(files, dict.fromkeys(kinds.values())):
        with suppress(OSError, DecodeError):
            if kinds.get(name := kind.FromString(file.read_bytes()).name) is kind:
                named.setdefault(name, file)
    if all(port.name in named for port in ports):
        files = [named[port.name] for port in ports]
    if len(files) != len(ports):
        raise CompileError(f"{folder} has {len(files)} {side}_N.pb files, and the model has {len(ports)} {side}s")
    return [_read_value(file, port.type) for file, port in zip(files, ports)]


def _message_class(own: Any) -> Any:
    """A file does not say which message it holds, so the port's type does."""
    if isinstance(own, MapType):
        return onnx.SequenceProto if len(own.dims) > 1 else onnx.MapProto
    return {SequenceType: onnx.SequenceProto, OptionalType: onnx.OptionalProto}.get(type(own), onnx.TensorProto)


def _read_value(file: Path, own: Any) -> Any:
    try:
        return _value_of(_message_class(own).FromString(file.read_bytes()))
    except (OSError, DecodeError, CompileError, ValueError) as error:
        kind = _message_class(own).__name__.removesuffix("Proto").lower()
        raise CompileError(f"{file} is no ONNX {kind}: {error}") from error


def _value_of(message: Any) -> Any:
    if isinstance(message, onnx.TensorProto):
        return array_of(message)
    if len(UnknownFieldSet(message)):
        raise ValueError("it holds another kind of value")
    if isinstance(message, onnx.MapProto):
        keys = [*message.keys, *(key.decode() for key in message.string_keys)]
        return dict(zip(keys, (np.asarray(value).item() for value in _value_of(message.values)), strict=True))
    if isinstance(message, onnx.SequenceProto):
        return [_value_of(item) for item in (*message.tensor_values, *message.map_values)]
    held = [getattr(message, field) for field in ("tensor_value", "sequence_value") if message.HasField(field)]
    return _value_of(held[0]) if held else None
