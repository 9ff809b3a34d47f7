"""The inputs on which a program is timed."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from onnx_strata.dialects import loop
from onnx_strata.dialects.diagnostics import CompileError
from onnx_strata.verifying.random_inputs import first_accepted, sizes_to_try
from onnx_strata.verifying.samples import read_test_data

T = TypeVar("T")


def feeds_for(
    program: loop.ProgramOp, test_data: Path | None, run: Callable[[dict[str, Any]], T]
) -> tuple[dict[str, Any], T]:
    """The first of the test data, or else random inputs at the largest shapes that `run` accepts, with its result."""
    if test_data:
        feeds = next(read_test_data(test_data, program.inputs, program.outputs)).feeds
        return feeds, run(feeds)
    if any(op.condition.reads for op in loop.ops_in(program.statements(), loop.WhileOp)):
        raise CompileError("a loop ends on the data, and might never end on random inputs", help="give --test-data")
    return first_accepted(program.inputs, sizes_to_try(program.inputs), run)
