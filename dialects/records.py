"""Frozen dataclasses that check their fields against their annotations, and that convert to and from plain data."""

from __future__ import annotations

from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from types import UnionType
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

from onnx_strata.dialects.diagnostics import CompileError, suggest
from onnx_strata.dialects.dtypes import BY_NAME, DType

RecordT = TypeVar("RecordT")

_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "a string", DType: "an element type"}


class _MisfitError(Exception):
    """A value is not of the annotated kind."""


@cache
def _annotations(kind: type) -> dict[str, Any]:
    """Of the fields that are data. Those that equality ignores say where a record came from."""
    hints = get_type_hints(kind)
    return {each.name: hints[each.name] for each in fields(kind) if each.compare}


def check_fields(record: Any) -> None:
    """Refuses a field of the wrong kind. Lists become tuples, dictionaries records, and names element types."""
    kind: type = type(record)
    for name, annotation in _annotations(kind).items():
        value = getattr(record, name)
        try:
            object.__setattr__(record, name, _converted(value, annotation))
        except _MisfitError:
            raise CompileError(f"{kind.__name__}.{name} must be {_described(annotation)}, not {value!r}") from None


def require_range(record: Any, name: str, lowest: float, highest: float) -> None:
    """Of a field that is a number or a tuple of them."""
    value = getattr(record, name)
    if not all(lowest <= each <= highest for each in (value if isinstance(value, tuple) else [value])):
        raise CompileError(f"{type(record).__name__}.{name} must be from {lowest} to {highest}, not {value}")


def as_data(value: Any) -> Any:
    """Dictionaries, lists, strings and numbers. A field that is None is left out."""
    if isinstance(value, DType):
        return value.name
    if isinstance(value, tuple):
        return [as_data(item) for item in value]
    if not is_dataclass(value):
        return value
    entries = {each.name: getattr(value, each.name) for each in fields(value) if each.compare}
    return {name: as_data(item) for name, item in entries.items() if item is not None}


def from_data(kind: type[RecordT], data: Any) -> RecordT:
    record: Any = kind
    known = _annotations(record)
    if not isinstance(data, dict):
        raise CompileError(f"a {kind.__name__} must be a dictionary, not {data!r}")
    if unknown := [name for name in data if name not in known]:
        raise CompileError(f"a {kind.__name__} has no field '{unknown[0]}'", help=suggest(str(unknown[0]), known))
    if missing := [each.name for each in fields(record) if each.default is MISSING and each.name not in data]:
        raise CompileError(f"a {kind.__name__} needs the field '{missing[0]}'")
    return kind(**data)


def _converted(value: Any, annotation: Any) -> Any:
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is UnionType:
        for part in parts:
            try:
                return _converted(value, part)
            except _MisfitError:
                continue
    elif origin is Literal:
        if value in parts:
            return value
    elif origin is tuple:
        if isinstance(value, list | tuple) and (parts[-1] is Ellipsis or len(value) == len(parts)):
            return tuple(_converted(item, parts[0]) for item in value)
    elif annotation is DType and isinstance(value, str) and value in BY_NAME:
        return BY_NAME[value]
    elif annotation is not DType and is_dataclass(annotation) and isinstance(value, dict):
        return from_data(annotation, value)  # type: ignore[arg-type]
    elif annotation in (int, float) and isinstance(value, bool):
        raise _MisfitError
    elif isinstance(value, int | float if annotation is float else annotation):
        return value
    raise _MisfitError


def _described(annotation: Any) -> str:
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is UnionType:
        return " or ".join(map(_described, parts))
    if origin is Literal:
        return " or ".join(map(repr, parts))
    if origin is tuple:
        return f"{'a tuple' if parts[-1] is Ellipsis else 'a pair'}, each item {_described(parts[0])}"
    return "None" if annotation is type(None) else _KINDS.get(annotation, f"a {annotation.__name__}")
