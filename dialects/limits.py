"""The limits that keep a small file from costing unbounded time or memory, and the one way to raise them."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from onnx_strata.dialects.diagnostics import CompileError, suggest


class Limit(NamedTuple):
    default: int
    unit: str


LIMITS = {
    "nodes": Limit(100_000, "nodes"),
    "nesting": Limit(32, "nested subgraphs and calls"),
    "rank": Limit(24, "dimensions"),
    "bytes": Limit(500_000_000, "bytes beyond those in the files"),
    "folding": Limit(1 << 24, "steps at compile time"),
    "list": Limit(10_000, "entries"),
    "factors": Limit(10_000, "factors"),
    "retraces": Limit(256, "visits to one node"),
    "regex-states": Limit(10_000, "states"),
    "threads": Limit(1024, "threads"),
    "reference": Limit(30, "seconds"),
}

_NUMPY_RANK = 64
_FRAMES_PER_LEVEL = 30
"""Python's frames for each level of nesting, in the deepest of the walks over the IR."""
_CHOSEN: ContextVar[Mapping[str, int] | None] = ContextVar("limits", default=None)


class LimitError(CompileError):
    """The model may be valid, and is past a limit that the user can raise."""

    def __init__(self, name: str, what: str, needed: int | None = None) -> None:
        super().__init__(
            f"{what} is past the limit of {limit(name)} {LIMITS[name].unit}",
            help=f"if you trust the model, raise it with --limit {name}={needed or 'N'}",
        )
        self.flags = (f"--limit={name}={needed}",) if needed else ()


def limit(name: str) -> int:
    return (_CHOSEN.get() or {}).get(name, LIMITS[name].default)


def require_within(name: str, found: int, what: str) -> None:
    """`found` is the whole amount, so the help can give a number that is enough."""
    if found > limit(name):
        raise LimitError(name, f"{what}, at {found},", found)


def require_rank(rank: int, spare: bool = False, what: str = "a tensor's rank") -> None:
    """With `spare`, it is that of a step inside a formula, which may cut each axis in two."""
    if rank > _NUMPY_RANK:
        raise CompileError(
            f"{what}, at {rank}, is past NumPy's limit of {_NUMPY_RANK} dimensions",
            help="no flag raises it; merge axes in the model, or drop those of extent 1",
        )
    if not spare or rank > 2 * limit("rank") + 2:
        require_within("rank", rank, what)


@contextmanager
def use_limits(limits: Mapping[str, int] | None) -> Iterator[None]:
    """Sets limits, by name, for all that this thread does inside the block."""
    for name, value in (limits or {}).items():
        if name not in LIMITS:
            raise CompileError(f"there is no limit named '{name}'", help=suggest(str(name), LIMITS))
        if not isinstance(value, int) or value < 0:
            raise CompileError(f"a limit must be a whole number that is not negative, and {value!r} is not")
    token = _CHOSEN.set({**(_CHOSEN.get() or {}), **(limits or {})})
    sys.setrecursionlimit(max(sys.getrecursionlimit(), min(_FRAMES_PER_LEVEL * limit("nesting"), 1 << 20)))
    try:
        yield
    finally:
        _CHOSEN.reset(token)
