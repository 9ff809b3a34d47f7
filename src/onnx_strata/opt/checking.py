"""`--run` and `--check-each`: runs IR on seeded inputs, and finds the pass that changes its results."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from onnx_strata.dialects.diagnostics import CompileError, DivergenceError, RunError
from onnx_strata.dialects.text import levels_of, print_module
from onnx_strata.running.toolchain import TooLargeError
from onnx_strata.verifying.differences import first_divergence, output_differences
from onnx_strata.verifying.evaluator import describe_value
from onnx_strata.verifying.random_inputs import first_accepted, small_sizes, variations
from onnx_strata.verifying.snapshots import Runnable, Snapshot, runnable

_SHOWN_ELEMENTS = 8


class EachPassChecker:
    """Runs the module now, and again on the same inputs after each pass."""

    def __init__(self, module: ModuleOp) -> None:
        self._text = print_module(module)
        inputs, run = runnable(module)
        feeds, snapshot = first_accepted(inputs, small_sizes(inputs), run)
        self._feeds, self._before = [feeds], [snapshot]
        for varied in variations(inputs, feeds).values():
            with suppress(RunError):
                self._before.append(run(varied))
                self._feeds.append(varied)
        _require_written(snapshot, run(feeds, poisoned=False), "before the first pass")

    def after(self, pass_name: str, module: ModuleOp) -> None:
        """Raises `DivergenceError` if the results are not those from before the pass."""
        if (text := print_module(module)) == self._text:
            return
        when = f"after pass '{pass_name}'"
        try:
            # Any plan may hide an unwritten element under an old one, which a later pass would then be blamed for.
            if "loop" in levels_of(module):
                with suppress(TooLargeError):
                    self._compare(runnable(module, spread=True), when)
            self._text, self._before = text, self._compare(runnable(module), when)
        except DivergenceError as error:
            error.help = f"see what it did with --print-ir-before={pass_name} --print-ir-after={pass_name}"
            raise
        except (RunError, CompileError) as cause:
            raise DivergenceError(f"the model does not run {when}", note=str(cause)) from cause

    def _compare(self, built: Runnable, when: str) -> list[Snapshot]:
        snapshots = list(map(built.run, self._feeds))
        for feeds, after, before in zip(self._feeds, snapshots, self._before):
            _require_written(after, built.run(feeds, poisoned=False), when)
            _require_same(after, before, "values diverge", when)
        return snapshots


def _require_written(poisoned: Snapshot, zeroed: Snapshot, when: str) -> None:
    _require_same(poisoned, zeroed, "values depend on unwritten or out-of-range elements", when)


def _require_same(after: Snapshot, before: Snapshot, fault: str, when: str) -> None:
    """The outputs decide: a correct pass may leave its old name on a value that it has changed."""
    wrong = [found.description for found in output_differences(after, before) if not found.agrees]
    if not wrong:
        return
    first = first_divergence(after, before)
    error = DivergenceError(
        f"{fault}{' here' * bool(first)} {when}",
        note="\n".join([str(first), *wrong] if first and first.value not in before.outputs else wrong),
    )
    error.node = first.node.label() if first else ""
    raise error


def run_module(module: ModuleOp) -> list[str]:
    """A line per output: its name, type, range and first elements."""
    inputs, run = runnable(module)
    lines = []
    for name, value in first_accepted(inputs, small_sizes(inputs), run)[1].outputs.items():
        first = list(itertools.islice(_spelt_elements(value), _SHOWN_ELEMENTS + 1))
        shown = first[:_SHOWN_ELEMENTS] + ["..."] * (len(first) > _SHOWN_ELEMENTS)
        lines.append(f"{name}: {describe_value(value)}" + f": {' '.join(shown)}" * bool(shown))
    return lines


def _spelt_elements(value: Any) -> Iterator[str]:
    if isinstance(value, list):
        for item in value:
            yield from _spelt_elements(item)
    elif isinstance(value, dict):
        yield from (f"{key!r}={_spelt(x)}" for key, x in value.items())
    elif value is not None:
        yield from map(_spelt, np.ravel(value)[: _SHOWN_ELEMENTS + 1].tolist())


def _spelt(element: Any) -> str:
    return f"{element:.6g}" if isinstance(element, float) else repr(element)
