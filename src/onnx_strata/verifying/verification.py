"""Compares a loaded program's outputs with expected ones, and finds the node behind a mismatch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import onnx
from xdsl.dialects.builtin import ModuleOp

from onnx_strata.c.testbench import Limits, Testbench, Vector
from onnx_strata.dialects import loop
from onnx_strata.dialects.core import RANDOM, Port, graph_of
from onnx_strata.dialects.diagnostics import CompileError, RunError
from onnx_strata.dialects.settings import Settings
from onnx_strata.dialects.state_pairs import state_pairs
from onnx_strata.dialects.types import OptionalType
from onnx_strata.driver.program import Program
from onnx_strata.reading.declared_types import declared_dims
from onnx_strata.reading.model_file import ModelFile
from onnx_strata.running.child_program import Measurement
from onnx_strata.running.session import PortInfo, Session
from onnx_strata.running.toolchain import TooLargeError
from onnx_strata.verifying.differences import (
    Difference,
    Drift,
    compare,
    first_divergence,
    logit_differences,
    tolerance_of,
)
from onnx_strata.verifying.random_outputs import drawn_values
from onnx_strata.verifying.references import (
    Reference,
    UnavailableError,
    formula_values,
    interpreter,
    onnx_runtime,
    onnx_runtime_values,
)
from onnx_strata.verifying.rounding import measure_drift
from onnx_strata.verifying.samples import (
    RANGES,
    Sample,
    random_feeds,
    read_test_data,
    sizes_to_try,
    variations,
    words_of,
)
from onnx_strata.verifying.snapshots import Runnable, Snapshot, runnable
from onnx_strata.verifying.state_samples import Stream

_FINAL_NODES = 3
"""Exporters put up to two views or casts between a final Softmax and the output."""


def random_samples(inputs: Sequence[Port], reference: Reference, words: Sequence[str]) -> list[Sample]:
    """A sample at each size that the reference accepts, and the variations of the first that it accepts.

    Raises `UnavailableError` if there is none.
    """
    samples, refusal = [], ""
    for sizes in sizes_to_try(inputs):
        for ranges in RANGES:
            feeds = random_feeds(inputs, sizes, ranges, words)
            try:
                expected = reference.run(feeds)
            except (UnavailableError, RunError) as error:
                refusal = str(error)
                continue
            samples.append(Sample(", ".join(f"{s.attr[0]}={n}" for s, n in sizes.items()), feeds, expected))
            break
    if not samples:
        raise UnavailableError(refusal)
    for label, feeds in variations(inputs, samples[0].feeds).items():
        with suppress(UnavailableError, RunError):
            samples.append(Sample(", ".join(filter(None, (samples[0].label, label))), feeds, reference.run(feeds)))
    return samples


def choose_reference(
    candidates: Iterable[Callable[[], Reference]], draw: Callable[[Reference], list[Sample]], given: str = ""
) -> tuple[str, list[Sample]]:
    """Samples from the first reference that can give any, and a line that says which that is and why."""
    refusals: list[str] = []
    for candidate in candidates:
        try:
            reference = candidate()
            samples = draw(reference)
            return reference.name + "".join(f" ({why})" for why in refusals), samples
        except UnavailableError as error:
            refusals.append(str(error))
    raise CompileError(
        f"the model does not accept {given or 'random inputs'}",
        note="\n".join(refusals),
        help="" if given else "verify it on real ones with --test-data",
    )


def _within_declared(reference: Reference, outputs: Sequence[Port], model: ModelFile) -> Reference:
    """Refuses inputs for which an extent is not the number that the model declares and the C checks it against."""

    def run(feeds: Mapping[str, Any]) -> list[Any]:
        results = reference.run(feeds)
        named = {value.name: (value, result) for value, result in zip(model.proto.graph.output, results)}
        for port in outputs:
            value, result = named[port.name]
            extents = zip(port.type.dims, declared_dims(value.type), getattr(result, "shape", ()))
            if any(isinstance(ours, int) and ours == declared != actual for ours, declared, actual in extents):
                raise UnavailableError(f"output {port.name!r} is declared {port.type}, and is {list(result.shape)}")
        return results

    return reference._replace(run=run)


def _stored_as(port: Port, declared: onnx.ValueInfoProto) -> Port:
    """Test data follows the model's declaration. Control flow may make an optional of what is declared as none."""
    if not declared.type.WhichOneof("value"):
        return port
    content = port.type.element if isinstance(port.type, OptionalType) else port.type
    return Port(port.name, OptionalType(content) if declared.type.HasField("optional_type") else content)


def _passed(feeds: Mapping[str, Any], inputs: Iterable[Port | PortInfo]) -> dict[str, Any]:
    """Without the states, which only the references are given."""
    return {port.name: feeds[port.name] for port in inputs if port.name in feeds}


def check_samples(
    session: Session, samples: Iterable[Sample], drifts: Callable[[Mapping[str, Any]], Mapping[str, Drift]]
) -> Iterator[tuple[Sample, Difference]]:
    """A result per output of each sample, described with the output's name. Only a mismatch asks for `drifts`."""
    for sample in samples:
        where = f" at {sample.label}" * bool(sample.label)
        try:
            if not sample.continues:
                session.reset()
            results = session.run(None, _passed(sample.feeds, session.get_inputs()))
        except ValueError as error:
            raise CompileError(f"the inputs{where} do not fit the model: {error}") from error
        except RunError as error:
            yield sample, Difference(False, f"the run{where} failed: {error}")
            continue
        for port, actual, expected in zip(session.get_outputs(), results, sample.expected):
            agrees, description = compare(actual, expected)
            if not agrees:
                agrees, description = compare(actual, expected, drifts(sample.feeds).get(port.name))
            yield sample, Difference(agrees, f"output {port.name!r}{where}: {description}")


class _Draws:
    """No other runtime draws our random numbers, so the interpreter gives the values that depend on them."""

    def __init__(self, program: Program, unoptimised: Callable[[], ModuleOp]) -> None:
        self._entry, self._unoptimised = loop.program_of(program.module), unoptimised
        self._module = unoptimised() if any(port.name == RANDOM for port in self._entry.states) else None

    @cached_property
    def _interpreter(self) -> Reference:
        return interpreter(self._unoptimised())

    def comparable(self, samples: Iterable[Sample]) -> list[Sample]:
        """The interpreter makes the first call only, so after a draw the rest of a stream has no reference."""
        return [self.redrawn(sample) for sample in samples if not (sample.continues and self.values(sample.feeds))]

    def values(self, feeds: Mapping[str, Any]) -> set[str]:
        return set() if self._module is None else drawn_values(self._module, feeds)

    def notes(self, samples: Iterable[Sample]) -> list[str]:
        drawn = {name for sample in samples for name in self.values(sample.feeds)}
        return [
            f"  output {name!r} depends on random draws; where it does, it is compared with the interpreter, "
            "which has the same generator"
            for name, _ in self._entry.outputs
            if name in drawn
        ]

    def redrawn(self, sample: Sample) -> Sample:
        """With our own draws in what is expected. Inputs that the formulas refuse are for the C's run to report."""
        drawn = self.values(sample.feeds)
        if any(port.name in drawn for port in self._entry.outputs):
            with suppress(RunError, ValueError):
                choices = zip(self._entry.outputs, self._interpreter.run(sample.feeds), sample.expected)
                return sample._replace(expected=[ours if y.name in drawn else theirs for y, ours, theirs in choices])
        return sample


class _Intermediates:
    """Every named value of the C, of the formulas and of ONNX Runtime. The C is built for that on first use."""

    def __init__(self, program: Program, model: ModelFile, draws: _Draws) -> None:
        self._program, self._model, self._draws = program, model, draws
        self._formula_values = partial(formula_values, settings=Settings.of(program.module))
        self._drifts: tuple[Mapping[str, Any] | None, dict[str, Drift]] = None, {}

    @cached_property
    def _built(self) -> Runnable:
        return runnable(self._program.module)

    def _peer(self, feeds: Mapping[str, Any]) -> Snapshot | None:
        try:
            snapshot = onnx_runtime_values(self._model, feeds)
        except UnavailableError:
            return None
        for name in self._draws.values(feeds):
            snapshot.nodes.pop(name, None)
        return snapshot

    def drifts(self, feeds: Mapping[str, Any]) -> dict[str, Drift]:
        """How far rounding ties move each value on these inputs. The compiled C has no part in that."""
        if self._drifts[0] is not feeds:
            self._drifts = feeds, {}
            for values in (onnx_runtime_values, self._formula_values)[bool(self._draws.values(feeds)) :]:
                with suppress(UnavailableError, RunError, CompileError):
                    self._drifts = feeds, measure_drift(self._model, partial(values, feeds=feeds))
                    break
        return self._drifts[1]

    def check_logits(self, feeds: Mapping[str, Any]) -> list[Difference]:
        """Compares what a final Softmax reads, if there is one."""
        if not any(node.op_type == "Softmax" for node in self._model.proto.graph.node[-_FINAL_NODES:]):
            return []
        peer = None if self._draws.values(feeds) else self._peer(feeds)
        try:
            actual = self._built.run(_passed(feeds, self._built.inputs))
        except TooLargeError:
            return [Difference(True, "logits: not compared, since the board cannot hold every value at once")]
        expected = peer or self._formula_values(self._model, feeds)
        strict = list(logit_differences(actual, expected))
        if all(found.agrees for found in strict):
            return strict
        return list(logit_differences(actual, expected, self.drifts(feeds)))

    def explain(self, sample: Sample) -> Iterator[str]:
        """Tells a wrong formula from a wrong pass, and names the first node."""
        feeds = sample.feeds
        try:
            formulas = self._formula_values(self._model, feeds)
        except (RunError, CompileError) as error:
            yield f"the formulas refuse these inputs: {error}"
            return
        peer = self._peer(feeds)
        if wrong_formula := peer and first_divergence(formulas, peer, self.drifts(feeds)):
            yield f"first node whose formula differs from ONNX Runtime: {wrong_formula.node.label()}"
            yield f"  {wrong_formula}"
        if sample.continues:
            yield "the first call after a reset agrees; verify the model without --state to find the node"
            return
        try:
            wrong_pass = first_divergence(
                self._built.run(_passed(feeds, self._built.inputs)), formulas, self.drifts(feeds)
            )
        except TooLargeError:
            yield "the board cannot hold every value at once, so the first wrong one is not known"
            return
        except RunError:
            yield "the formulas accept these inputs and the C does not; onnx-opt --check-each finds the pass"
            return
        if wrong_pass:
            yield f"first node whose C differs from its formula: {wrong_pass.node.label()}"
            yield f"  {wrong_pass}"
            yield "  onnx-opt --check-each finds the pass"
        elif not wrong_formula:
            yield f"no node's C differs from its formula{' or from ONNX Runtime' * bool(peer)}; check the expected data"


def _batches(
    program: Program, model: ModelFile, unoptimised: Callable[[], ModuleOp], random: bool, test_data: Path | None
) -> list[tuple[str, list[Sample]]]:
    """Samples, each list with the name of what gave its expected outputs."""
    entry, batches = loop.program_of(program.module), []
    settings, declared = Settings.of(program.module), {value.name: value for value in model.proto.graph.output}
    if not entry.outputs:
        raise CompileError("every output is a state, so there is nothing to compare", help="name one with --output")
    candidates = [
        lambda: _within_declared(onnx_runtime(model), entry.outputs, model),
        lambda: interpreter(_without_state(unoptimised())),
    ]
    stream = _stream(unoptimised()) if settings.state else None
    if test_data is not None:
        stored = [_stored_as(port, declared[port.name]) for port in entry.outputs]
        samples = list(read_test_data(test_data, entry.inputs, stored))
        if stream:
            samples = choose_reference(candidates, lambda reference: list(stream.chained(samples, reference)))[1]
        name = f"the test data in {test_data}"
        if not all(sample.expected for sample in samples):
            places = [list(declared).index(port.name) for port in entry.outputs]
            reference, samples = choose_reference(
                candidates, partial(_completed, samples, places), f"the inputs in {test_data}"
            )
            name = f"{reference}, on the inputs in {test_data}"
        batches.append((name, samples))
    if random:
        words = words_of(model.proto, settings.max_string)
        draw = partial(stream.random if stream else partial(random_samples, entry.inputs), words=words)
        name, samples = choose_reference(candidates, draw)
        if stream:
            places = [list(declared).index(port.name) for port in entry.outputs]
            samples = [sample._replace(expected=[sample.expected[n] for n in places]) for sample in samples]
        batches.append((name, samples))
    return batches


def _completed(samples: Sequence[Sample], places: Sequence[int], reference: Reference) -> list[Sample]:
    """Samples without expected outputs get those of the reference's that are at `places`."""
    try:
        results = [None if sample.expected else reference.run(sample.feeds) for sample in samples]
    except RunError as error:
        raise UnavailableError(str(error)) from error
    return [s._replace(expected=[found[n] for n in places]) if found else s for s, found in zip(samples, results)]


def _without_state(module: ModuleOp) -> ModuleOp:
    replace(Settings.of(module), state={}).store(module)
    return module


def _stream(module: ModuleOp) -> Stream:
    graph = graph_of(module)
    return Stream(graph.inputs, graph.output_names, state_pairs(Settings.of(module).state, graph.input_names))


def make_testbench(
    program: Program, model: ModelFile, unoptimised: Callable[[], ModuleOp], test_data: Path | None
) -> Testbench:
    """The test data or else random samples, with the limits of `verify`. The compiled C has no part in it."""
    ((source, samples),) = _batches(program, model, unoptimised, test_data is None, test_data)
    draws, vectors = _Draws(program, unoptimised), []
    intermediates, outputs = _Intermediates(program, model, draws), loop.program_of(program.module).outputs
    for sample in draws.comparable(samples):
        drifts, limits = intermediates.drifts(sample.feeds), []
        for name, own in outputs:
            dtype = own.parts()[""].dtype
            share = tolerance_of(dtype) if dtype.kind in ("float", "complex") else 0
            limits.append(Limits(share, *drifts.get(name, Drift(0, 0)).allowed()))
        vectors.append(Vector(*sample, limits))
    return Testbench(source + ", and the interpreter for random draws" * bool(draws.notes(samples)), vectors)


def verify(
    program: Program,
    model: ModelFile,
    unoptimised: Callable[[], ModuleOp],
    random: bool,
    test_data: Path | None,
    sanitize: bool,
) -> tuple[list[str], bool, Measurement | None]:
    """Runs the program on random inputs, test data, or both.

    Returns a report's lines, whether all agree, and for a board the most that any sample took there.
    """
    batches = _batches(program, model, unoptimised, random, test_data)
    draws = _Draws(program, unoptimised)
    session, intermediates = program.load(["-g"] * sanitize, sanitize=sanitize), _Intermediates(program, model, draws)
    lines, failed = [], list[Sample]()
    for batch in batches:
        name, samples = batch[0], draws.comparable(batch[1])
        lines += [f"compared with {name}", *draws.notes(samples)]
        results = list(check_samples(session, samples, intermediates.drifts))
        if random and batch is batches[-1] and all(difference.agrees for _, difference in results):
            results += [(samples[0], difference) for difference in intermediates.check_logits(samples[0].feeds)]
        lines += [f"  {'ok' if found.agrees else 'MISMATCH'}  {found.description}" for _, found in results]
        failed += [sample for sample, found in results if not found.agrees]
    if failed:
        return lines + list(intermediates.explain(failed[0])), False, None
    lines += ["the address, undefined-behaviour and thread sanitizers found nothing"] * sanitize
    if not (board := Settings.of(program.module).machine.board):
        return lines, True, None
    measured = []
    for sample in (sample for _, batch in batches for sample in batch):
        if not sample.continues:
            session.reset()
        measured.append(session.measure(_passed(sample.feeds, session.get_inputs())))
    most = Measurement(max(each.instructions for each in measured), max(each.stack_bytes for each in measured))
    lines.append(f"on QEMU's {board}: {most.instructions} instructions, {most.stack_bytes} bytes of stack")
    return lines, True, most
