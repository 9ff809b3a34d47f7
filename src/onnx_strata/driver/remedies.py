"""The flags that `onnx-compile --check` ends with."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence

from onnx_strata.dialects.diagnostics import CompileError

_EXAMPLE_BOUNDS = (256, 16, 4096)
"""The later ones are for a model that the first makes too large, or leaves too small."""
_MOST_ROUNDS = 8


def flags_to_add(faults: Sequence[CompileError], check: Callable[[list[str]], Sequence[CompileError]]) -> list[str]:
    """Flags that remove the faults that flags can, with an example for each bound.

    `check` gives the faults with more flags. It is asked again and again, since a fault may hide others.
    """
    stubborn = _stubborn(faults)
    attempts = []
    for bound in _EXAMPLE_BOUNDS:
        flags, left = list[str](), faults
        for _ in range(_MOST_ROUNDS):
            if not (new := [flag for flag in _filled_in(left, bound) if flag not in flags]):
                break
            left = check(flags := flags + new)
        attempts.append((len(_stubborn(left) - stubborn), flags))
        if attempts[-1][0] == 0:
            break
    return min(attempts, key=lambda attempt: attempt[0])[1]


def _stubborn(faults: Iterable[CompileError]) -> set[str]:
    """Where the faults are that no flag removes."""
    return {fault.node or fault.message for fault in faults if not fault.flags}


def _filled_in(faults: Iterable[CompileError], bound: int) -> list[str]:
    flags = dict.fromkeys(flag for fault in faults for flag in fault.flags)
    return [re.sub(r"(?<=[=.])N(?=[N0-9.,]*$)", str(bound), flag) for flag in flags]
