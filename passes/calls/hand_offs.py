"""What a plugin declares to hand work to its C functions, and which of those declarations hold."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from onnx import defs

from onnx_strata.dialects import dtypes
from onnx_strata.dialects.diagnostics import CompileError, suggest
from onnx_strata.dialects.dtypes import DType
from onnx_strata.dialects.settings import Settings
from onnx_strata.dialects.targets import Matrix
from onnx_strata.passes.calls.functions import Buffer, Call
from onnx_strata.passes.formulas.language import Tensor

_LARGEST_TILE = 1 << 12
"""Rows, columns, or steps that a tile's depth is a multiple of."""
_SMALL_INTEGERS = (dtypes.I8, dtypes.U8, dtypes.I16)


class NodeView(NamedTuple):
    """A node as a plugin sees it. An input or an output that is left out is None."""

    op_type: str
    inputs: Sequence[Tensor | None]
    outputs: Sequence[Buffer | None]
    attributes: Mapping[str, Any]
    """With the schema's defaults."""
    settings: Settings


class ProductView(NamedTuple):
    """A whole product, at its largest shapes."""

    rows: int
    columns: int
    depth: int
    settings: Settings


class TileView(NamedTuple):
    """sums = x w. The buffers are those of a whole tile, of which the first `rows` and `columns` count."""

    x: Buffer
    w: Buffer
    sums: Buffer
    rows: int
    columns: int
    depth: int


@dataclass(frozen=True, eq=False)
class HandOff:
    """`describe` is the plugin's function that gives the call."""

    describe: Callable[[Any], Call | None]

    @property
    def name(self) -> str:
        return self.describe.__name__

    def call_for(self, view: NodeView | TileView) -> Call | None:
        with self.reported():
            call = self.describe(view)
        if call is not None and not isinstance(call, Call):
            raise CompileError(f"the plugin's '{self.name}' must return a call of a CFunction, and returns {call!r}")
        return call

    @contextmanager
    def reported(self) -> Iterator[None]:
        """For the plugin's own code."""
        try:
            yield
        except CompileError as cause:
            raise CompileError(f"the plugin's '{self.name}' failed: {cause.message}", help=cause.help) from cause
        except Exception as cause:
            raise CompileError(f"the plugin's '{self.name}' failed: {type(cause).__name__}: {cause}") from cause


@dataclass(frozen=True, eq=False)
class OperatorHandOff(HandOff):
    domain: str
    op_types: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class TileHandOff(HandOff):
    tile: tuple[int, int]
    matrix: Matrix
    """Its types, and the multiple that its depth is filled up to."""
    when: Callable[[ProductView], object]
    reentrant: bool


def calls(*op_types: str, domain: str = "") -> Callable[[Callable[[NodeView], Call | None]], OperatorHandOff]:
    """Offers each node of these operators to a function, which returns a call of a `CFunction`, or None to decline."""
    if not op_types or not all(isinstance(each, str) for each in op_types):
        raise CompileError('calls needs the names of operators, as in @calls("MatMul")')
    if not domain and (unknown := [each for each in op_types if not defs.has(each)]):
        near = suggest(unknown[0], [schema.name for schema in defs.get_all_schemas()])
        raise CompileError(f"ONNX has no operator '{unknown[0]}'", help=near)
    return lambda describe: OperatorHandOff(describe, domain, op_types)


def calls_for_tiles(
    *,
    rows: int,
    columns: int,
    activations: DType = dtypes.F32,
    weights: DType = dtypes.F32,
    depth_multiple: int = 1,
    when: Callable[[ProductView], object] = lambda _: True,
    reentrant: bool = False,
) -> Callable[[Callable[[TileView], Call]], TileHandOff]:
    """Makes a function an algorithm, by its name, for the products with constant weights that `when` accepts.

    It returns the call of a `CFunction` for one tile. Threads share the tiles only if that is `reentrant`.
    """
    for name, size in (("rows", rows), ("columns", columns), ("depth_multiple", depth_multiple)):
        if type(size) is not int or not 0 < size <= _LARGEST_TILE:
            raise CompileError(f"a tile's {name} must be from 1 to {_LARGEST_TILE}, and not {size!r}")
    is_float = activations is weights is dtypes.F32
    if not is_float and not (activations in _SMALL_INTEGERS and weights in _SMALL_INTEGERS):
        raise CompileError(
            f"a tile cannot multiply {activations} by {weights}", help="both must be F32, or each one of I8, U8 and I16"
        )
    matrix = Matrix(activations, weights, depth_multiple, sums=dtypes.F32 if is_float else dtypes.I32)
    return lambda describe: TileHandOff(describe, (rows, columns), matrix, when, reentrant)


HandOffT = TypeVar("HandOffT", bound=HandOff)
_IN_USE: ContextVar[tuple[HandOff, ...]] = ContextVar("hand-offs", default=())


@contextmanager
def use_hand_offs(hand_offs: Iterable[HandOff]) -> Iterator[None]:
    """These and no others hold for all that this thread does inside the block."""
    token = _IN_USE.set(tuple(dict.fromkeys(hand_offs)))
    try:
        yield
    finally:
        _IN_USE.reset(token)


def hand_offs_in_use(kind: type[HandOffT]) -> list[HandOffT]:
    """In the order of their declaration, which is the order in which they are asked."""
    return [each for each in _IN_USE.get() if isinstance(each, kind)]
