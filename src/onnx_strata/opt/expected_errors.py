"""Compares an error with the `// expected-error @+1 {{text}}` comments of the IR that caused it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from onnx_strata.dialects.diagnostics import CompileError
from onnx_strata.opt.sources import Source

_START = re.compile(r"//\s*expected-(error|warning|note|remark)")
_EXPECTED = re.compile(r"//\s*expected-error\s*(?:@(?P<at>[-+]\d+|above|below|unknown))?\s*\{\{(?P<text>.*)\}\}")


@dataclass(frozen=True)
class Expectation:
    line: int
    """Where the error must be, or 0 for anywhere."""
    text: str
    written_at: int

    def is_met_by(self, error: CompileError) -> bool:
        """An error about the whole module has no line, and is matched by its text alone."""
        said = "\n".join([f"{error.node}: {error.message}", error.note, error.help])
        return self.text in said and (self.line == error.line or not self.line or not error.line)


def _expectations(source: Source) -> Iterator[Expectation]:
    lines = source.text.split("\n")
    for position, line in enumerate(lines):
        if not _START.search(line):
            continue
        number = source.first_line + position
        if not (match := _EXPECTED.search(line)):
            raise _error(source, number, "write an expectation as: // expected-error @+1 {{text}}")
        at = match["at"] or "0"
        if at in ("above", "below"):
            others = lines[position + 1 :] if at == "below" else reversed(lines[:position])
            distance = next((n for n, other in enumerate(others, 1) if not _EXPECTED.match(other.strip())), 0)
            at = str(distance if at == "below" else -distance)
        yield Expectation(0 if at == "unknown" else number + int(at), match["text"], number)


def mismatches(source: Source, error: CompileError | None) -> list[CompileError]:
    """An error for each expectation that is not met, and for `error` if none expects it."""
    expected = list(_expectations(source))
    unmet = [each for each in expected if error is None or not each.is_met_by(error)]
    found = [_error(source, each.written_at, f'expected error "{each.text}" was not produced') for each in unmet]
    if error is not None and len(unmet) == len(expected):
        error.message = f"unexpected error: {error.message}"
        found.insert(0, error)
    return found


def _error(source: Source, line: int, message: str) -> CompileError:
    error = CompileError(message)
    error.file, error.line = source.name, line
    return error
