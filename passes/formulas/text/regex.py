"""Regular expressions. A pattern becomes a deterministic automaton over UTF-8 bytes, which C walks as a table."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

from onnx_strata.dialects import index
from onnx_strata.dialects.dtypes import BOOL, INDEX, U8, U16
from onnx_strata.dialects.expr import Expr
from onnx_strata.dialects.limits import LimitError, limit
from onnx_strata.passes.formulas.language import Tensor, cast, constant, equal, where
from onnx_strata.passes.formulas.operands import required
from onnx_strata.passes.formulas.registry import lowers
from onnx_strata.passes.formulas.routine import Routine
from onnx_strata.passes.formulas.text.conversion import byte, length
from onnx_strata.passes.formulas.text.regex_syntax import FIRST_PLACEHOLDER, Atom, parse, refuse, span

MAX_REPEATS = 1000
"""RE2's limit on a count, and on the product of nested counts."""

_ENCODINGS = ((0x00, 0, 0x7F), (0xC0, 0x80, 0x7FF), (0xE0, 0x800, 0xFFFF), (0xF0, 0x10000, 0x10FFFF))
"""By the number of bytes that follow the first: its fixed bits, and the first and last code point."""

_KINDS = ["word" if bytes([b]).isalnum() or b == ord("_") else "newline" if b == 10 else "other" for b in range(256)]
_KINDS[0] = "edge"  # no string holds a NUL, and a read outside one gives it
_ASSERTIONS: dict[str, Callable[[str, str], bool]] = {
    "A": lambda before, _: before == "edge",
    "z": lambda _, after: after == "edge",
    "^": lambda before, _: before in ("edge", "newline"),
    "$": lambda _, after: after in ("edge", "newline"),
    "b": lambda before, after: (before == "word") != (after == "word"),
    "B": lambda before, after: (before == "word") == (after == "word"),
    "": lambda *_: True,
}
"""Whether each holds between two kinds of byte."""


def _require_few(states: int, times_the_limit: int = 1) -> None:
    if states > times_the_limit * limit("regex-states"):
        raise LimitError("regex-states", "the regular expression's automaton")


class _Automaton:
    """A nondeterministic one, built from the end. State 0 accepts."""

    def __init__(self, pattern: str) -> None:
        self.steps: list[dict[int, int]] = [{}]
        """For each state: by next state, the bytes that lead there, one bit for each."""
        self.jumps: list[list[tuple[str, int]]] = [[]]
        """For each state: the states that it reaches without a byte, each under an assertion."""
        tree, self.atoms = parse(pattern)
        self.start = self._sequence(tree, 0, MAX_REPEATS)

    def _state(self, *jumps: int, assertion: str = "", steps: Iterable[tuple[int, int]] = ()) -> int:
        _require_few(len(self.steps), times_the_limit=10)
        self.jumps.append([(assertion, target) for target in jumps])
        self.steps.append({})
        for value, target in steps:
            self.steps[-1][target] = self.steps[-1].get(target, 0) | 1 << value
        return len(self.steps) - 1

    def _atom(self, atom: Atom, then: int) -> int:
        if isinstance(atom, str):
            return self._state(then, assertion=atom)

        def steps(points: int, prefix: int, left: int) -> Iterable[tuple[int, int]]:
            """Each byte picks a block of the code points, in which the `left` bytes after it go on."""
            block = 64**left
            for digit in range(-(-points.bit_length() // block)):
                if part := points >> digit * block & span(0, block - 1):
                    yield prefix | digit, rest(part, left)

        @cache
        def rest(points: int, left: int) -> int:
            return self._state(steps=list(steps(points, 0x80, left - 1))) if left else then

        parts = [(atom & span(first, last), prefix) for prefix, first, last in _ENCODINGS]
        return self._state(steps=[step for left, part in enumerate(parts) for step in steps(*part, left)])

    def _repeat(self, least: int, most: Any, body: Any, then: int, allowed: int) -> int:
        endless = str(most) == "MAXREPEAT"
        count = max(least if endless else most, 1)
        if count > allowed:
            refuse(f"it repeats something more than {MAX_REPEATS} times")
        start = self._state(then)
        if endless:
            self.jumps[start].append(("", again := self._sequence(body, start, allowed // count)))
            start, least = (again, least - 1) if least else (start, 0)
        for _ in range(0 if endless else most - least):
            start = self._state(then, self._sequence(body, start, allowed // count))
        for _ in range(least):
            start = self._sequence(body, start, allowed // count)
        return start

    def _sequence(self, tree: Any, then: int, allowed: int) -> int:
        """The state from which a match of the tree leads to `then`."""
        for kind, operand in reversed(list(tree)):
            match str(kind):
                case "LITERAL":
                    then = self._atom(self.atoms[operand - FIRST_PLACEHOLDER], then)
                case "IN":
                    then = self._state(*(self._sequence([item], then, allowed) for item in operand))
                case "BRANCH":
                    then = self._state(*(self._sequence(branch, then, allowed) for branch in operand[1]))
                case "MAX_REPEAT" | "MIN_REPEAT":
                    then = self._repeat(operand[0], operand[1], operand[2], then, allowed)
                case _:
                    refuse("RE2 has no possessive repetition")
        return then

    def closure(self, states: Iterable[int], before: str, after: str) -> set[int]:
        reached, pending = set(states), list(states)
        while pending:
            for assertion, target in self.jumps[pending.pop()]:
                if target not in reached and _ASSERTIONS[assertion](before, after):
                    reached.add(target)
                    pending.append(target)
        return reached


@lru_cache(maxsize=16)
def _tables(pattern: str) -> tuple[list[int], list[int], list[list[int]], list[list[bool]]]:
    """The fields of `Matcher`, by the subset construction. Bytes that no step or assertion tells apart are a class."""
    automaton = _Automaton(pattern)
    kinds = _KINDS if any(isinstance(atom, str) for atom in automaton.atoms) else ["edge"] * 256
    sets = {values for steps in automaton.steps for values in steps.values()}
    signatures = [(kinds[value], *(values >> value & 1 for values in sets)) for value in range(256)]
    samples = [signatures.index(signature) for signature in dict.fromkeys(signatures)]
    firsts = [(frozenset([automaton.start]), kinds[value]) for value in samples]
    states = [(frozenset[int](), "edge"), *dict.fromkeys(firsts)]
    numbers, successors, accepts = {state: n for n, state in enumerate(states)}, list[list[int]](), []
    for members, before in states:
        _require_few(len(states))
        reached = {after: automaton.closure(members, before, after) for after in set(kinds)}
        steps = {after: [step for n in reached[after] for step in automaton.steps[n].items()] for after in reached}
        successors.append([])
        accepts.append([0 in reached[kinds[value]] for value in samples])
        for value in samples:
            state = frozenset(target for target, values in steps[kinds[value]] if values >> value & 1), kinds[value]
            state = state if state[0] else states[0]
            if numbers.setdefault(state, len(states)) == len(states):
                states.append(state)
            successors[-1].append(numbers[state])
    classes = [samples.index(signatures.index(signature)) for signature in signatures]
    return classes, [numbers[state] for state in firsts], successors, accepts


class Matcher(NamedTuple):
    """A pattern's automaton. State 0 is the one from which nothing matches."""

    classes: Tensor
    """Of each byte."""
    firsts: Tensor
    """The state to start in, by the class of the byte before."""
    successors: Tensor
    accepts: Tensor
    """Like `successors`, by state and by the class of the next byte."""

    @staticmethod
    def of(pattern: str) -> Matcher:
        return Matcher(*map(constant, _tables(pattern), (U8, U16, U16, BOOL)))

    def longest(self, r: Routine, byte_at: Callable[[Expr], Expr], start: Expr, end: Expr) -> Expr:
        """Where the longest match from `start` stops, at `end` or before; -1 if there is none."""
        state = r.variable(self.firsts.index_at(self.classes.at(byte_at(start - 1))))
        k, stop = r.variable(start), r.variable(-1)
        with r.repeat((state.get > 0) & (k.get <= end)):
            kind = r.let(self.classes.at(byte_at(k.get)))
            stop.set(where(self.accepts.at(state.get, kind), k.get, stop.get))
            state.set(self.successors.index_at(state.get, kind))
            k.set(k.get + 1)
        return stop.get


@lowers("RegexFullMatch")
def regex_full_match(x: Tensor, *, pattern: str | None) -> Tensor:
    matcher, r = Matcher.of(required(pattern, "its attribute 'pattern' is required")), Routine()
    y = r.array(BOOL, x.shape)
    for i in r.ranges(x.shape):
        end = r.let(cast(length(x.at(*i)), INDEX))
        y[i] = equal(matcher.longest(r, partial(byte, x.at(*i)), index.ZERO, end), end)
    return r.finish(y)[0]
