"""Inputs to try a model on: seeded random ones, or test data in ONNX's layout."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from onnx_strata.dialects import index
from onnx_strata.dialects.core import Port
from onnx_strata.dialects.diagnostics import CompileError, RunError
from onnx_strata.dialects.dtypes import DType
from onnx_strata.dialects.expr import Expr
from onnx_strata.dialects.onnx_protos import array_of
from onnx_strata.dialects.types import dims_of

INTEGER_RANGES = ((1, 4), (0, 1), (1, 1), (0, 0))
"""Wide integers are mostly indices, masks or counts, so these ranges are tried in turn until the model takes one."""
SMALL_EXTENTS = (5, 33, 224, 1)
"""Open dimensions take these in turn, since strided layers refuse an input that is too small."""

ResultT = TypeVar("ResultT")


class Sample(NamedTuple):
    label: str
    feeds: dict[str, Any]
    expected: list[Any]


def sizes_to_try(inputs: Sequence[Port]) -> list[dict[Expr, int]]:
    """The highest extents, the lowest, and odd ones in between."""
    symbols = index.symbols(dims_of(port.type for port in inputs))
    picks = [[s.hi for s in symbols], [s.lo for s in symbols], [min((s.lo + s.hi) // 2 | 1, s.hi) for s in symbols]]
    return [dict(zip(symbols, pick)) for pick in dict.fromkeys(map(tuple, picks))]


def small_sizes(inputs: Sequence[Port]) -> list[dict[Expr, int]]:
    """Extents that keep a run short, within their bounds. The batch of an image or a sequence stays at 2."""
    symbols = index.symbols(dims_of(port.type for port in inputs))
    batches = [port.type.dims[0] for port in inputs if len(port.type.dims) > 1]
    picks = [[int(max(s.lo, min(n, s.hi, 2 if s in batches else n))) for s in symbols] for n in SMALL_EXTENTS]
    return [dict(zip(symbols, pick)) for pick in dict.fromkeys(map(tuple, picks))]


def _random_array(rng: np.random.Generator, dtype: DType, shape: Sequence[int], integers: tuple[int, int]) -> Any:
    if dtype.kind == "string":
        return rng.choice(np.array(["a", "b", "cat", "1", ""], object), shape)
    if dtype.kind in ("float", "complex"):
        return np.asarray(rng.standard_normal(shape)).astype(dtype.numpy)
    lo, hi = dtype.limits if dtype.bits <= 8 else integers
    return np.asarray(rng.integers(lo, hi, shape, endpoint=True)).astype(dtype.numpy)


def random_feeds(
    inputs: Sequence[Port], sizes: Mapping[Expr, int], integers: tuple[int, int] = (0, 1)
) -> dict[str, Any]:
    """Floats from a standard normal, bytes from their whole range, and wider integers from `integers`."""
    rng, feeds = np.random.default_rng(0), {}
    for port in inputs:
        own = port.type.parts()[""]
        feeds[port.name] = _random_array(
            rng, own.dtype, [n if isinstance(n, int) else sizes[n] for n in own.shape], integers
        )
    return feeds


def first_accepted(
    inputs: Sequence[Port], sizes: Iterable[Mapping[Expr, int]], run: Callable[[dict[str, Any]], ResultT]
) -> tuple[dict[str, Any], ResultT]:
    """The first random feeds on which `run` raises no `RunError`, and its result."""
    refusal = ""
    for each in sizes:
        for integers in INTEGER_RANGES:
            feeds = random_feeds(inputs, each, integers)
            try:
                return feeds, run(feeds)
            except RunError as error:
                refusal = str(error)
    raise CompileError(
        "the model does not accept random inputs", note=refusal, help="fix open dimensions with --dim or --input-shape"
    )


def read_test_data(folder: Path, inputs: Sequence[Port], outputs: Sequence[Port]) -> Iterator[Sample]:
    """`folder` holds input_0.pb, ..., output_0.pb, ..., or folders named test_data_set_N that do."""
    sets = sorted(folder.glob("test_data_set_*"), key=_number) or [folder]
    for each in sets:
        if not each.is_dir():
            raise CompileError(f"the test data folder {each} does not exist")
        feeds, expected = _read_side(each, "input", inputs), _read_side(each, "output", outputs)
        yield Sample(each.name, dict(zip((port.name for port in inputs), feeds)), expected)


def _number(path: Path) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", path.stem)]


def _read_side(folder: Path, side: str, ports: Sequence[Port]) -> list[Any]:
    """The arrays in the ports' order: by name where the files carry the ports' names, and otherwise by number."""
    files, tensors = sorted(folder.glob(f"{side}_*.pb"), key=_number), []
    for file in files:
        try:
            tensor = onnx.load_tensor(file)
            tensors.append((tensor.name, array_of(tensor)))
        except (OSError, DecodeError, CompileError) as error:
            raise CompileError(f"{file} is no ONNX tensor: {error}") from error
    if all(port.name in dict(tensors) for port in ports):
        return [dict(tensors)[port.name] for port in ports]
    if len(files) != len(ports):
        raise CompileError(f"{folder} has {len(files)} {side}_N.pb files, and the model has {len(ports)} {side}s")
    return [array for _, array in tensors]
