"""Prints errors and notes, in colour where a person is likely to read them."""

from __future__ import annotations

import os
import re
import sys
from typing import TextIO

from onnx_strata.dialects.diagnostics import printable

_COLOURS = {"error": "1;31", "note": "1;36", "help": "1;32", "ok": "32", "MISMATCH": "1;31"}
_LABEL = re.compile(r"^( *)((?:error|note|help)(?=: )|(?:ok|MISMATCH)(?=  ))", re.MULTILINE)


def say(text: str, stream: TextIO | None = None) -> None:
    """On standard error, unless `stream` is given. A reader that has left does not change how the command ends."""
    stream, text = stream or sys.stderr, printable(text)
    if stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb":
        text = _LABEL.sub(lambda label: f"{label[1]}\033[{_COLOURS[label[2]]}m{label[2]}\033[0m", text)
    try:
        print(text, file=stream, flush=True)
    except BrokenPipeError:
        discard(stream)


def note(text: str) -> None:
    say(f"note: {text}")


def discard(stream: TextIO) -> None:
    """Drops whatever else is written to a broken stream, which Python would otherwise complain of as it exits."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
