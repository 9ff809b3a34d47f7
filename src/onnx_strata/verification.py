"""Compares a loaded program's outputs with expected ones."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from onnx_strata.dialects import dtypes, loop
from onnx_strata.dialects.core import Port
from onnx_strata.dialects.diagnostics import CompileError, RunError
from onnx_strata.model_file import ModelFile
from onnx_strata.program import Program
from onnx_strata.references import Reference, UnavailableError, interpreter, onnx_runtime
from onnx_strata.samples import INTEGER_RANGES, Sample, random_feeds, read_test_data, sizes_to_try
from onnx_strata.session import Session

TOLERANCE = 2e-4
"""The error allowed in a float32 or float64 output, as a share of its largest expected value."""
_NARROW_TOLERANCES = {dtypes.F16: 4e-3, dtypes.BF16: 3e-2}


class Difference(NamedTuple):
    """How one output differs from the expected one."""

    agrees: bool
    description: str


def compare(actual: Any, expected: Any) -> Difference:
    """Floats agree within the tolerance, with NaN and infinities in the same places. All else must be equal."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    dtype = dtypes.from_numpy(actual.dtype)
    if actual.shape != expected.shape or dtype is not dtypes.from_numpy(expected.dtype):
        found, wanted = (f"{dtypes.from_numpy(a.dtype)}{list(a.shape)}" for a in (actual, expected))
        return Difference(False, f"it is {found}, and should be {wanted}")
    if dtype.kind not in ("float", "complex"):
        wrong = int(np.count_nonzero(actual != expected))
        return Difference(not wrong, f"{wrong} of {actual.size} elements differ")
    wide = np.complex128 if dtype.kind == "complex" else np.float64
    actual, expected = actual.astype(wide), expected.astype(wide)
    with np.errstate(all="ignore"):
        same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
        errors = np.where(same, 0, np.nan_to_num(abs(actual - expected), nan=math.inf, posinf=math.inf))
    error, scale = float(errors.max(initial=0)), float(abs(expected[np.isfinite(expected)]).max(initial=0))
    limit = _NARROW_TOLERANCES.get(dtype, TOLERANCE)
    share = error / scale if scale else math.inf if error else 0
    return Difference(
        share <= limit, f"largest error {error:.2e}, {share:.1e} of the largest value (limit {limit:.0e})"
    )


def random_samples(inputs: Sequence[Port], reference: Reference) -> list[Sample]:
    """A sample at each size that the reference accepts. Raises `UnavailableError` if there is none."""
    samples, refusal = [], ""
    for sizes in sizes_to_try(inputs):
        for integers in INTEGER_RANGES:
            feeds = random_feeds(inputs, sizes, integers)
            try:
                expected = reference.run(feeds)
            except (UnavailableError, RunError) as error:
                refusal = str(error)
                continue
            samples.append(Sample(", ".join(f"{s.attr[0]}={n}" for s, n in sizes.items()), feeds, expected))
            break
    if not samples:
        raise UnavailableError(refusal)
    return samples


def choose_reference(inputs: Sequence[Port], candidates: Iterable[Callable[[], Reference]]) -> tuple[str, list[Sample]]:
    """Samples from the first reference that can give any, and a line that says which that is and why."""
    refusals: list[str] = []
    for candidate in candidates:
        try:
            reference = candidate()
            return reference.name + "".join(f" ({why})" for why in refusals), random_samples(inputs, reference)
        except UnavailableError as error:
            refusals.append(str(error))
    raise CompileError(
        "the model does not accept random inputs",
        note="\n".join(refusals),
        help="verify it on real ones with --test-data",
    )


def check_samples(session: Session, samples: Iterable[Sample]) -> Iterator[tuple[Sample, Difference]]:
    """A result per output of each sample, described with the output's name."""
    for sample in samples:
        where = f" at {sample.label}" * bool(sample.label)
        try:
            results = session.run(None, sample.feeds)
        except ValueError as error:
            raise CompileError(f"the inputs{where} do not fit the model: {error}") from error
        except RunError as error:
            yield sample, Difference(False, f"the run{where} failed: {error}")
            continue
        for port, actual, expected in zip(session.get_outputs(), results, sample.expected):
            agrees, description = compare(actual, expected)
            yield sample, Difference(agrees, f"output {port.name!r}{where}: {description}")


def verify(
    program: Program, model: ModelFile, unoptimised: Callable[[], ModuleOp], random: bool, test_data: Path | None
) -> tuple[list[str], bool]:
    """Runs the program on random inputs, test data, or both. Returns a report's lines, and whether all agree."""
    entry, batches = loop.program_of(program.module), []
    if test_data is not None:
        batches.append((f"the test data in {test_data}", list(read_test_data(test_data, entry.inputs, entry.outputs))))
    if random:
        batches.append(
            choose_reference(entry.inputs, [lambda: onnx_runtime(model), lambda: interpreter(unoptimised())])
        )
    session, lines, agrees = program.load(), [], True
    for name, samples in batches:
        lines.append(f"compared with {name}")
        for _, difference in check_samples(session, samples):
            lines.append(f"  {'ok' if difference.agrees else 'MISMATCH'}  {difference.description}")
            agrees &= difference.agrees
    return lines, agrees
