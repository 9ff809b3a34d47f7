"""Finds the definitions in `runtime_c` that a piece of C uses."""

from __future__ import annotations

import re
from functools import cache
from importlib import resources

from onnx_strata.dialects.targets import Target

_COMMON = ("scalar.h", "formats.h", "strings.h", "vector.h", "vector_math.h", "plain_math.h", "threads.h")
_NAME = re.compile(r"\b(?:strata|STRATA)_\w+")
_DEFINED = re.compile(r"#define (\w+)|^typedef .*?(strata_\w+)(?: __attr.*)?;$|(strata_\w+)\(|\((strata_\w+),", re.M)
_PAIR = re.compile(r"STRATA_\w+\(strata_\w+, (strata_\w+),")
"""A macro's use that defines a second function."""
_COMMENT = re.compile(r"/\*.*?\*/", re.S)


@cache
def _definitions(headers: tuple[str, ...]) -> dict[str, str]:
    """Each definition's text by the name that it defines. An earlier header's wins."""
    found: dict[str, str] = {}
    for header in headers:
        for text in resources.files("onnx_strata.runtime_c").joinpath(header).read_text("utf-8").strip().split("\n\n"):
            if match := _DEFINED.search(_COMMENT.sub("", text)):
                found.setdefault(next(filter(None, match.groups())), text)
            if match := _PAIR.match(text):
                found.setdefault(match[1], text)
    return found


def support_for(code: str, target: Target) -> list[str]:
    return definitions_for(code, target.headers + _COMMON)


def rounding_rules(code: str) -> list[str]:
    """What must stand before code that has floats."""
    has_floats = re.search(r"\b(float|double)\b", _COMMENT.sub("", code))
    return definitions_for("STRATA_ROUNDING", ("rounding.h",)) if has_floats else []


def definitions_for(code: str, headers: tuple[str, ...]) -> list[str]:
    """The definitions that `code` needs, each after those that it needs itself."""
    definitions = _definitions(headers)
    seen: set[str] = set()
    ordered: list[str] = []

    def include(text: str) -> None:
        for name in _NAME.findall(_COMMENT.sub("", text)):
            if name in definitions and name not in seen:
                seen.add(name)
                include(definitions[name])
                ordered.append(definitions[name])

    include(code)
    return list(dict.fromkeys(ordered))
