"""com.microsoft's Tokenizer, which skl2onnx writes for its text vectorisers. A token is a span of its string."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from onnx_strata.dialects.dtypes import I32, INDEX, STRING
from onnx_strata.dialects.expr import Expr
from onnx_strata.passes.formulas.builder import current
from onnx_strata.passes.formulas.language import Tensor, cast, compute, constant, equal, full, require, where
from onnx_strata.passes.formulas.operands import require_positive
from onnx_strata.passes.formulas.registry import lowers_contrib
from onnx_strata.passes.formulas.routine import Routine, Variable
from onnx_strata.passes.formulas.structure.selection import largest_count
from onnx_strata.passes.formulas.text.conversion import byte, length, require_bounded, substring
from onnx_strata.passes.formulas.text.regex import Matcher


class _Spans(NamedTuple):
    starts: Tensor
    ends: Tensor
    counts: Tensor


class _Cutter:
    """Cuts each span into smaller ones, and keeps those of at least `shortest` characters."""

    def __init__(self, x: Tensor, spans: _Spans, shortest: int) -> None:
        self.x, self.spans, self.shortest, self.r = x, spans, shortest, Routine()
        room = [*x.shape, max(current().settings.max_string // shortest, 1)]
        self.starts, self.ends, self.counts = (self.r.array(I32, shape) for shape in (room, room, x.shape))

    def cut(self, pattern: str, rule: Callable[[_Cutter, Matcher, Expr, Expr], None]) -> _Spans:
        matcher, r = Matcher.of(pattern), self.r
        for place in r.ranges(self.x.shape):
            self.place, self.count = place, r.variable(0)
            for j in r.range(self.spans.counts.at(*self.place)):
                self.span = [r.let(each.index_at(*self.place, j)) for each in self.spans[:2]]
                rule(self, matcher, *self.span)
            self.counts[self.place] = self.count.get
        return _Spans(*r.finish(self.starts, self.ends, self.counts))

    def matches(self, matcher: Matcher, start: Expr, end: Expr) -> None:
        r, k = self.r, self.r.variable(start)
        with r.repeat(k.get < end):
            stop = matcher.longest(r, self._byte, k.get, end)
            self._advance(k, where(self._keep(k.get, stop), stop, k.get))

    def gaps(self, matcher: Matcher, start: Expr, end: Expr) -> None:
        """An empty match takes the character after it away, as in ONNX Runtime."""
        r, k, first = self.r, self.r.variable(start), self.r.variable(start)
        with r.repeat(k.get < end):
            stop = matcher.longest(r, self._byte, k.get, end)
            self._keep(first.get, where(stop < 0, first.get, k.get))
            self._advance(k, stop)
            first.set(where(stop < 0, first.get, k.get))
        self._keep(first.get, end)

    def _byte(self, k: Expr) -> Expr:
        return where((k >= self.span[0]) & (k < self.span[1]), byte(self.x.at(*self.place), k), 0)

    def _is_continuation(self, k: Expr) -> Expr:
        return equal(self._byte(k) >> 6, 0b10)

    def _advance(self, k: Variable, stop: Expr) -> None:
        """To `stop`, and at least by one character."""
        k.set(where(stop > k.get, stop, k.get + 1))
        with self.r.repeat(self._is_continuation(k.get)):
            k.set(k.get + 1)

    def _keep(self, start: Expr, end: Expr) -> Expr:
        """Adds a token if it is long enough, and says whether it was."""
        characters = self.r.variable(0)
        for k in self.r.range(end - start):
            characters.set(characters.get + cast(~self._is_continuation(start + k), INDEX))
        with self.r.when(kept := characters.get >= self.shortest):
            self.starts[(*self.place, self.count.get)], self.ends[(*self.place, self.count.get)] = start, end
            self.count.set(self.count.get + 1)
        return kept


@lowers_contrib("Tokenizer")
def tokenizer(
    x: Tensor, *, mark: int, mincharnum: int, pad_value: str, separators: list[str] | None = None, tokenexp: str = ""
) -> Tensor:
    """Each string's tokens along a new last axis, with the longest match at each place. Without any, that is empty."""
    require(x.dtype is STRING and x.rank in (1, 2), f"its input is {x}, and must be strings with one or two axes")
    require_positive("mincharnum", mincharnum)
    require(bool(separators or tokenexp), "it needs one of the attributes separators and tokenexp")
    if separators == [""] or (not separators and tokenexp == "."):
        separators, tokenexp = None, "(?s)."
    require_bounded(x)
    require_bounded(constant([pad_value], STRING))
    ends = compute([*x.shape, 1], lambda *i: length(x.at(*i[:-1])))
    spans = _Spans(full(ends.shape, 0, I32), ends, full(x.shape, 1, I32))
    for pattern in separators or [tokenexp]:
        spans = _Cutter(x, spans, mincharnum).cut(pattern, _Cutter.gaps if separators else _Cutter.matches)
    most = largest_count(spans.counts, spans.starts.shape[-1])

    def token(*i: Expr) -> Expr:
        place, j = i[:-1], i[-1] - bool(mark)
        count, (start, end) = spans.counts.index_at(*place), (cast(each[(*place, j)], INDEX) for each in spans[:2])
        text = where(j < count, substring(x.at(*place), start, end), pad_value)
        return where(j < 0, "\x02", where(equal(j, count), "\x03", text)) if mark else text

    return compute([*x.shape, where(most > 0, most + 2, 0) if mark else most], token)
