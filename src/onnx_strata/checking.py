"""`--run` and `--check-each`: runs IR on seeded inputs, and finds the pass that changes its results."""

from __future__ import annotations

from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from onnx_strata.dialects.diagnostics import CompileError, RunError
from onnx_strata.dialects.text import print_module
from onnx_strata.differences import first_divergence, output_differences
from onnx_strata.evaluator import describe
from onnx_strata.samples import first_accepted, small_sizes
from onnx_strata.snapshots import Snapshot, runnable

_SHOWN_ELEMENTS = 8


class DivergenceError(CompileError):
    """A pass changed what the model computes. `node` is the first ONNX node whose value differs, if one is known."""

    pass_name = ""


class EachPassChecker:
    """Runs the module now, and again on the same inputs after each pass."""

    def __init__(self, module: ModuleOp) -> None:
        self._text = print_module(module)
        self._feeds, self._before = _first_run(module)

    def after(self, pass_name: str, module: ModuleOp) -> None:
        """Raises `DivergenceError` if the results are not those from before the pass."""
        if (text := print_module(module)) == self._text:
            return
        try:
            snapshot = runnable(module).run(self._feeds)
        except (RunError, CompileError) as cause:
            error: DivergenceError | None = DivergenceError(
                f"the model does not run after pass '{pass_name}'", note=str(cause)
            )
        else:
            error = _divergence(pass_name, snapshot, self._before)
        if error is not None:
            error.pass_name = pass_name
            raise error
        self._text, self._before = text, snapshot


def _divergence(pass_name: str, after: Snapshot, before: Snapshot) -> DivergenceError | None:
    """The outputs decide: a correct pass may leave its old name on a value that it has changed."""
    wrong = [found.description for found in output_differences(after, before) if not found.agrees]
    if not wrong:
        return None
    first = first_divergence(after, before)
    error = DivergenceError(
        f"values diverge{' here' * bool(first)} after pass '{pass_name}'",
        note="\n".join([str(first), *wrong] if first and first.value not in before.outputs else wrong),
        help=f"see what it did with --print-ir-before={pass_name} --print-ir-after={pass_name}",
    )
    error.node = first.node.label() if first else ""
    return error


def _first_run(module: ModuleOp) -> tuple[dict[str, Any], Snapshot]:
    inputs, run = runnable(module)
    return first_accepted(inputs, small_sizes(inputs), run)


def run_module(module: ModuleOp) -> list[str]:
    """A line per output: its name, type, range and first elements."""
    lines = []
    for name, array in _first_run(module)[1].outputs.items():
        shown = [f"{x:.6g}" if isinstance(x, float) else repr(x) for x in np.ravel(array)[:_SHOWN_ELEMENTS].tolist()]
        lines.append(f"{name}: {describe(array)}: {' '.join(shown)}{' ...' * (array.size > _SHOWN_ELEMENTS)}")
    return lines
