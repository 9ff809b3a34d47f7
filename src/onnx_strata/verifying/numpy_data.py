"""Test data in NumPy's files: a .npy, a .npz, or a folder of .npy files."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from onnx_strata.dialects.core import Port
from onnx_strata.dialects.diagnostics import CompileError
from onnx_strata.dialects.types import TensorType
from onnx_strata.reading.arrays import converted, load_numpy

SUFFIXES = (".npy", ".npz")


def read_arrays(path: Path, inputs: Sequence[Port], outputs: Sequence[Port]) -> tuple[list[Any], list[Any]]:
    """The inputs and the expected outputs in the ports' order. The second list is empty if no output is given."""
    if path.suffix == ".npy" and len(inputs) != 1:
        raise CompileError(f"{path} is one array, and the model has {len(inputs)} inputs", help="put them in a .npz")
    arrays = _load(path, inputs[0].name) if path.suffix in SUFFIXES else _load_folder(path)
    given, expected = _keys(arrays, "input", inputs), _keys(arrays, "output", outputs)
    if not any(key in arrays and key not in given for key in expected):
        expected = []
    for key, port in zip([*given, *expected], [*inputs, *outputs]):
        if key not in arrays:
            raise CompileError(
                f"{path} has no array for '{port.name}'",
                note=f"it holds: {', '.join(arrays) or 'nothing'}",
                help=f"name it '{port.name}' or '{key}'",
            )
    if spare := [key for key in arrays if key not in (*given, *expected)]:  # else a misspelt output would go unchecked
        raise CompileError(f"{path} has an array '{spare[0]}', which is no input or output of the model")
    return (
        [_fitted(arrays[key], port, path) for key, port in zip(given, inputs)],
        [_fitted(arrays[key], port, path) for key, port in zip(expected, outputs)],
    )


def _keys(arrays: Mapping[str, Any], side: str, ports: Sequence[Port]) -> list[str]:
    return [port.name if port.name in arrays else f"{side}_{n}" for n, port in enumerate(ports)]


def _load_folder(folder: Path) -> dict[str, Any]:
    return {name: array for file in sorted(folder.glob("*.npy")) for name, array in _load(file, file.stem).items()}


def _load(file: Path, name: str) -> dict[str, Any]:
    try:
        loaded = load_numpy(file)
    except ValueError as error:
        raise CompileError(f"cannot read the test data {file}: {error}") from error
    return loaded if isinstance(loaded, dict) else {name: loaded}


def _fitted(array: Any, port: Port, path: Path) -> Any:
    if not isinstance(port.type, TensorType):
        raise CompileError(f"'{port.name}' is {port.type}, which no NumPy file holds", help="give it as a .pb file")
    try:
        return converted(array, port.type.dtype)
    except ValueError as error:
        raise CompileError(f"{path}: the {array.dtype} array does not fit '{port.name}': {error}") from error
