"""Makes a schedule one field at a time. One procedure so gives the usual choice, checks a user's, and lists others."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any, TypeVar

from onnx_strata.dialects.diagnostics import CompileError, suggest
from onnx_strata.dialects.schedule import Schedule

T = TypeVar("T")
FIELDS = [field.name for field in fields(Schedule)]


class ScheduleError(CompileError):
    """A given field breaks a rule."""


class Choices:
    """`given` has the fields that a user has set. With `lenient`, one that breaks a rule is chosen as usual.

    `made` gets the value of each field, and `options` those worth trying, the best by the cost model first.
    """

    def __init__(self, given: Mapping[str, Any] = {}, lenient: bool = False) -> None:
        self.given = {key: tuple(value) if isinstance(value, list) else value for key, value in given.items()}
        self.lenient = lenient
        self.made: dict[str, Any] = {}
        self.options: dict[str, Sequence[Any]] = {}

    def pick(self, field: str, ranked: Iterable[T], rule: str = "", allows: Callable[[T], bool] | None = None) -> T:
        """The given value, or the first of `ranked`. A value that is not among those is legal if `allows` says so."""
        options = self.options[field] = list(dict.fromkeys(ranked))
        value = self.given.get(field, options[0])
        if not (_is_like(value, options[0]) and (value in options or (allows and allows(value)))):
            if not self.lenient:
                rule = rule or f"here it must be {' or '.join(map(json.dumps, options))}"
                raise ScheduleError(f"'{field}' cannot be {json.dumps(value, default=str)}: {rule}")
            value = options[0]
        self.made[field] = value
        return value

    def schedule(self) -> Schedule:
        if (unused := [field for field in self.given if field not in self.made]) and not self.lenient:
            message = f"with the algorithm '{self.made['algorithm']}', it has no field '{unused[0]}'"
            raise ScheduleError(message, help="leave it out" if unused[0] in FIELDS else suggest(unused[0], self.made))
        return Schedule(**self.made)


def _is_like(value: object, usual: object) -> bool:
    """Whether it has the same type, and so have its items."""
    if isinstance(value, tuple) and isinstance(usual, tuple):
        return len(value) == len(usual) and all(map(_is_like, value, usual))
    return type(value) is type(usual)
