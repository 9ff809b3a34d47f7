"""Which formula an operator has at an opset."""

from __future__ import annotations

import importlib
import inspect
import pkgutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any, TypeAlias, TypeVar

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])


@dataclass(frozen=True)
class Definition:
    function: Callable[..., Any]
    since: int
    widen: bool
    containers: bool

    @cached_property
    def parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.function).parameters.values())


Definitions: TypeAlias = dict[tuple[str, str], list[Definition]]

_DEFINITIONS: Definitions = defaultdict(list)
_APART: dict[str, Definitions] = {}
"""By the name of a plugin's module: its formulas, which hold only where they are asked for."""
_IN_USE: ContextVar[tuple[str, ...]] = ContextVar("formulas", default=())


def lowers(
    *op_types: str, since: int = 1, domain: str = "", widen: bool = True, containers: bool = False
) -> Callable[[FunctionT], FunctionT]:
    """Makes a function the formula of these operators, from opset `since` until a later formula takes over.

    It takes the operands in order, None for one left out, and the attributes by name, with the schema's defaults. A
    parameter may be both, for an attribute that became an operand. The keywords `outputs` and `opset` receive the
    node's output count and its opset. An attribute that has no default is None when it is left out; where the operator
    has no schema, it is required. The function returns a value or a sequence of them, with None for one not produced.

    With `widen`, operands of a type that C has no arithmetic on, such as float16, arrive as float32 or as bytes, and
    results that the schema gives the same type are narrowed again. With `containers`, operands may be sequences.
    """

    def register(function: FunctionT) -> FunctionT:
        if not function.__module__.startswith(f"{__package__}."):
            _load()  # so that a plugin's formula comes later, and wins
        own = _APART.get(function.__module__, _DEFINITIONS)
        for op_type in op_types:
            own[domain, op_type].append(Definition(function, since, widen, containers))
        return function

    return register


lowers_contrib = partial(lowers, domain="com.microsoft")
lowers_ml = partial(lowers, domain="ai.onnx.ml")


@cache
def _load() -> None:
    package = importlib.import_module(__package__)
    for module in pkgutil.walk_packages(package.__path__, f"{__package__}."):
        importlib.import_module(module.name)


def definitions() -> Definitions:
    """Every formula that always holds, by domain and operator."""
    _load()
    return _DEFINITIONS


def keep_apart(module: str) -> None:
    """The formulas that this module goes on to define will hold only inside `use_formulas_of`."""
    _APART[module] = defaultdict(list)


@contextmanager
def use_formulas_of(modules: Iterable[str]) -> Iterator[None]:
    """For all that this thread does inside the block."""
    token = _IN_USE.set((*_IN_USE.get(), *modules))
    try:
        yield
    finally:
        _IN_USE.reset(token)


def find_definition(domain: str, op_type: str, opset: int) -> Definition | None:
    tables = [definitions(), *(_APART[module] for module in _IN_USE.get())]
    usable = [each for table in tables for each in table.get((domain, op_type), ()) if each.since <= opset]
    return max(reversed(usable), key=lambda each: each.since, default=None)
