"""Reads RE2's syntax. Python's parser finds the structure, but the two differ in what an escape, a class or a flag
means, so each atom is read here, and Python sees a placeholder for it."""

from __future__ import annotations

import re
import sys
import unicodedata
from collections import defaultdict
from functools import cache, reduce
from itertools import groupby
from operator import or_
from re import _parser  # type: ignore[attr-defined]
from typing import Any, NoReturn, TypeAlias

from onnx_strata.dialects.diagnostics import CompileError

Atom: TypeAlias = int | str
"""A set of code points, one bit for each; or an assertion: A, z, b or B as in the escapes, ^ or $ for a line."""

FIRST_PLACEHOLDER = 0x100
_ANY = (1 << sys.maxunicode + 1) - 1
_NAMED = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "ascii": "\0-\x7f",
    "blank": "\t ",
    "cntrl": "\0-\x1f\x7f",
    "digit": "0-9",
    "graph": "!-~",
    "lower": "a-z",
    "print": " -~",
    "punct": "!-/:-@[-`{-~",
    "space": "\t-\r ",
    "upper": "A-Z",
    "word": "0-9A-Za-z_",
    "xdigit": "0-9A-Fa-f",
}
_PERL = {"d": _NAMED["digit"], "s": "\t\n\f\r ", "w": _NAMED["word"]}
_CONTROLS = dict(zip("afnrtv", "\a\f\n\r\t\v"))

_GROUP = r"\\[dswDSW]|\\[pP](?:\{[^}]*\}|.)"
_CHARACTER = r"\\x\{[0-9A-Fa-f]+\}|\\x[0-9A-Fa-f]{2}|\\0[0-7]{0,2}|\\[1-7][0-7]{1,2}|\\.|[^\\]"
_MEMBER = re.compile(rf"(\[:\^?\w*:\]|{_GROUP})|({_CHARACTER})(?:-(?!\Z)({_CHARACTER}))?", re.DOTALL)
_TOKEN = re.compile(
    r"\\Q(?P<quoted>.*?)(?:\\E|\Z)"
    r"|\(\?(?=[-imsU:])(?P<on>[imsU]*)(?:-(?P<off>[imsU]+))?(?P<flags>[:)])"
    r"|(?P<open>\(\?P?<\w+>|\((?!\?))"
    r"|(?P<structure>[|)*+?]|\{(?:0|[1-9][0-9]*)(?:,(?:0|[1-9][0-9]*)?)?\})"
    r"|\[(?P<negated>\^?+)(?P<members>\]?+(?:\[:\^?\w*:\]|\\.|[^]\\])*+)\]"
    r"|(?P<assertion>[$^]|\\[AzbB])"
    rf"|(?P<single>{_GROUP}|(?![(\[])(?:{_CHARACTER}))"
    r"|(?P<other>.{1,4})",
    re.DOTALL,
)


def refuse(reason: str, help: str = "") -> NoReturn:
    raise CompileError(f"its pattern cannot be compiled: {reason}", help=help)


def span(first: int, last: int) -> int:
    return (2 << last) - (1 << first)


@cache
def _categories() -> dict[str, int]:
    """Unicode's general categories, such as L and Lu."""
    found, start = defaultdict(int, Any=_ANY), 0
    for name, run in groupby(map(unicodedata.category, map(chr, range(sys.maxunicode + 1)))):
        count = len(list(run))
        for key in (name, name[0]) if name != "Cn" else ():
            found[key] |= span(start, start + count - 1)
        start += count
    return dict(found)


@cache
def _case_orbits() -> list[int]:
    """The sets of letters that differ only in case. They all lie in the first two planes."""
    orbits: dict[str, list[int]] = defaultdict(list)
    for point in range(0x20000):
        orbits[chr(point).casefold()].append(point)
    return [sum(1 << point for point in orbit) for orbit in orbits.values() if len(orbit) > 1]


def _code_point(text: str) -> int:
    if len(text) == 1 or (text[1].isascii() and not text[1].isalnum()):
        return ord(text[-1])
    if text[1] in _CONTROLS:
        return ord(_CONTROLS[text[1]])
    if len(text) == 2 and text != r"\0":
        refuse(f"the escape {text} is not supported")
    point = int(text[2:].strip("{}"), 16) if text[1] == "x" else int(text[1:], 8)
    return point if point <= sys.maxunicode else refuse(f"{text} is past the last code point")


def _folded(points: int, fold: bool) -> int:
    return reduce(or_, (orbit for orbit in _case_orbits() if orbit & points), points) if fold else points


def _named_class(text: str, fold: bool) -> int:
    r"""One such as \d, \p{Lu} or [:alpha:]."""
    name = text[2:].strip("{}:]^")
    if text[1] in "pP" and name in _categories():
        points = _folded(_categories()[name], fold)
    elif text[1] in "pP" or (text[1] == ":" and name not in _NAMED):
        refuse(f"the class {text} is not supported", help="write its ranges out")
    else:
        points = _members(_NAMED[name] if name else _PERL[text[1].lower()], fold)
    return _ANY ^ points if text[1].isupper() != ("^" in text) else points


@cache
def _members(text: str, fold: bool) -> int:
    """What stands between the brackets of a class."""
    points = 0
    for named, first, last in _MEMBER.findall(text):
        if last and _code_point(last) < _code_point(first):
            refuse(f"the range {first}-{last} runs backwards")
        points |= _named_class(named, fold) if named else _folded(span(*map(_code_point, (first, last or first))), fold)
    return points


def _atoms(token: re.Match[str], flags: set[str]) -> list[Atom]:
    fold, text = "i" in flags, token[0]
    if token["other"]:
        refuse(f"RE2 has no syntax that starts with {text!r}")
    if token["quoted"] is not None:
        return [_folded(1 << ord(character), fold) for character in token["quoted"]]
    if token["assertion"]:
        return [text[-1] if "m" in flags else {"^": "A", "$": "z"}.get(text, text[-1])]
    if text == ".":
        return [_ANY if "s" in flags else _ANY ^ 1 << ord("\n")]
    points = _members(token["single"] or token["members"], fold)
    return [_ANY ^ points if token["negated"] else points]


def parse(pattern: str) -> tuple[Any, list[Atom]]:
    """Python's tree for the pattern, in which the literal FIRST_PLACEHOLDER + n stands for atom n."""
    atoms: list[Atom] = []
    structure, scopes = "", [set[str]()]
    for token in _TOKEN.finditer(pattern):
        if token["open"] or token["flags"] == ":":
            structure += "(?:"
            scopes.append(scopes[-1])
        if token["flags"]:
            scopes[-1] = (scopes[-1] | set(token["on"])) - set(token["off"] or "")
        elif token["structure"]:
            structure += token[0]
            scopes = scopes[:-1] if token[0] == ")" and len(scopes) > 1 else scopes
        elif not token["open"]:
            for atom in _atoms(token, scopes[-1]):
                structure += chr(FIRST_PLACEHOLDER + len(atoms))
                atoms.append(atom)
    try:
        return _parser.parse(structure), atoms
    except re.error as error:
        refuse(error.msg)
    except (OverflowError, RecursionError):
        refuse("it repeats too often, or nests too deeply")
