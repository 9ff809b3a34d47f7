"""The operators that join, split and clean strings."""

from __future__ import annotations

import re
from functools import cache

from onnx_strata.dialects.dtypes import BOOL, I32, I64, INDEX, STRING, U8
from onnx_strata.dialects.expr import Dim, Expr
from onnx_strata.dialects.scalar import const
from onnx_strata.dialects.strings import encoded
from onnx_strata.passes.formulas.builder import current
from onnx_strata.passes.formulas.language import Tensor, cast, clamp, compute, elementwise, equal, full, require, where
from onnx_strata.passes.formulas.operands import chosen
from onnx_strata.passes.formulas.registry import lowers
from onnx_strata.passes.formulas.routine import Routine, Variable
from onnx_strata.passes.formulas.structure.lookup import look_up, positions
from onnx_strata.passes.formulas.structure.selection import largest_count, true_positions
from onnx_strata.passes.formulas.text.conversion import (
    byte,
    char,
    concat,
    length,
    require_bounded,
    require_fits,
    substring,
)


@lowers("StringConcat")
def string_concat(x: Tensor, y: Tensor) -> Tensor:
    require_fits(elementwise(lambda a, b: length(a) + length(b), x, y))
    return elementwise(concat, x, y)


def _is_space(text: Expr, k: Expr) -> Expr:
    value = byte(text, k)
    return equal(value, ord(" ")) | ((value >= ord("\t")) & (value <= ord("\r")))


def _advance(r: Routine, k: Variable, condition: Expr, step: int = 1) -> None:
    with r.repeat(condition):
        k.set(k.get + step)


def _split(x: Tensor, delimiter: bytes, most: int, width: Dim) -> list[Tensor]:
    """The first `width` of each string's pieces, and their number, which is at most `most`."""
    r = Routine()
    pieces, counts = r.copy(full([*x.shape, width], "", STRING)), r.array(I64, x.shape)
    for i in r.ranges(x.shape):
        text, start, count = x.at(*i), r.variable(0), r.variable(0)
        end = r.variable(cast(length(text), INDEX))
        if not delimiter:
            _advance(r, end, (end.get > 0) & _is_space(text, end.get - 1), -1)
        with r.repeat((start.get <= end.get) & (end.get > 0)):
            if not delimiter:
                _advance(r, start, _is_space(text, start.get))
            stop = r.variable(where(count.get + 1 < most, start.get, end.get))
            is_cut = const(True, BOOL) if delimiter else _is_space(text, stop.get)
            for k, value in enumerate(delimiter):
                is_cut &= equal(byte(text, stop.get + k), value)
            _advance(r, stop, (stop.get < end.get) & ~is_cut)
            pieces[(*i, count.get)] = substring(text, start.get, stop.get)
            count.set(count.get + 1)
            start.set(stop.get + (len(delimiter) or 1))
        counts[i] = count.get
    return r.finish(pieces, counts)


@lowers("StringSplit")
def string_split(x: Tensor, *, delimiter: str | None, maxsplit: int = -1) -> list[Tensor]:
    """White space is that of ASCII. An empty string has no pieces, as in ONNX Runtime."""
    require_bounded(x)
    separator = encoded(delimiter or "")
    most = current().settings.max_string // (len(separator) or 2) + 1
    most = min(most, maxsplit + 1) if maxsplit >= 0 else most
    _, counts = _split(x, separator, most, 0)
    return _split(x, separator, most, largest_count(counts, most))


@cache
def _case_table(upper: bool, locale: str) -> dict[str, str]:
    """Unicode's simple mapping, of one letter to one letter. Letters with a case all lie in the first two planes."""
    table = {}
    for letter in map(chr, range(0x80 if locale in ("C", "POSIX") else 0x20000)):
        forms = (letter.upper(), letter.title(), letter) if upper else (letter.lower()[0],)
        table[letter] = next(form for form in forms if len(form) == 1)
    if re.match(r"(tr|az|turkish)(?![a-z])", locale, re.IGNORECASE):
        table |= {"i": "\u0130"} if upper else {"I": "\u0131"}
    return {old: new for old, new in table.items() if old != new}


def _next_letter(r: Routine, text: Expr, k: Variable) -> Expr:
    """The number that the UTF-8 bytes of the letter at k spell. It moves k past them."""
    code = r.variable(cast(byte(text, k.get), I64))
    k.set(k.get + 1)
    with r.repeat(equal(byte(text, k.get) >> 6, 0b10) & (code.get < 1 << 24)):
        code.set(code.get << 8 | cast(byte(text, k.get), I64))
        k.set(k.get + 1)
    return code.get


def _recased(x: Tensor, table: dict[str, str]) -> Tensor:
    """Each append copies the string, so letters that stay are appended in runs. A letter's other case may be longer."""
    require_bounded(x)
    codes = {int.from_bytes(encoded(old)): int.from_bytes(encoded(new)) for old, new in table.items()}
    r = Routine()
    y, lengths = r.copy(full(x.shape, "", STRING)), r.array(I32, x.shape)
    for i in r.ranges(x.shape):
        text, k, copied, growth = x.at(*i), r.variable(0), r.variable(0), r.variable(0)
        with r.repeat(byte(text, k.get) > 0):
            start = r.let(k.get)
            other = look_up(r, _next_letter(r, text, k), codes, I64)
            with r.when(other >= 0):
                with r.when(copied.get < start):
                    y[i] = concat(y[i], substring(text, copied.get, start))
                for place in r.range(4):
                    value = r.let(cast(other >> cast(24 - 8 * place, I64), U8))
                    with r.when(value > 0):
                        y[i] = concat(y[i], char(value))
                        growth.set(growth.get + 1)
                growth.set(growth.get - (k.get - start))
                copied.set(k.get)
        y[i], lengths[i] = concat(y[i], substring(text, copied.get, k.get)), k.get + growth.get
    recased, needed = r.finish(y, lengths)
    require_fits(needed)
    return recased


def _kept(x: Tensor, found: Tensor) -> Tensor:
    """The elements of a vector where `found` is negative, or one empty string if there are none."""
    places = true_positions(elementwise(lambda position: position < 0, found))
    count = places.size
    return compute([clamp(count, 1, x.type.capacity)], lambda n: where(n < count, x[places[n]], ""))


@lowers("StringNormalizer")
def string_normalizer(
    x: Tensor, *, case_change_action: str, is_case_sensitive: int, stopwords: list[str] | None, locale: str = ""
) -> Tensor:
    """The locales C and POSIX change only ASCII, and Turkish and Azerbaijani keep the dot of an i."""
    upper = chosen("case_change_action", case_change_action, {"NONE": None, "LOWER": False, "UPPER": True})
    require(x.rank in (1, 2) and equal(x.size, x.shape[-1]), f"its input is {x}, and must be [C] or [1, C]")
    words = x.reshape(x.shape[-1])
    if stopwords and is_case_sensitive:
        words = _kept(words, positions(words, stopwords))
    elif stopwords:
        lower = _case_table(False, locale)
        stopwords = ["".join(lower.get(letter, letter) for letter in word) for word in stopwords]
        words = _kept(words, positions(_recased(words, lower), stopwords))
    words = words if upper is None else _recased(words, _case_table(upper, locale))
    return words.reshape(*[1] * (x.rank - 1), *words.shape)
