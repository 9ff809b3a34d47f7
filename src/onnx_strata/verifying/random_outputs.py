"""Which outputs of a model depend on random draws, so that no other runtime can give their values."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from onnx_strata.dialects import loop
from onnx_strata.dialects.core import RANDOM, GraphOp, constant_of, graph_of, name_of, returned
from onnx_strata.dialects.diagnostics import RunError
from onnx_strata.dialects.onnx import FUNCTION_BODY, OnnxOp, is_op
from onnx_strata.passes.formulas.numeric.draws import RANDOM_OPERATORS
from onnx_strata.verifying.references import Compiled, Reference, interpreter
from onnx_strata.verifying.samples import Sample

_DROPOUT_WITHOUT_IS_TEST = 7


class RandomOutputs:
    """No other runtime draws our random numbers, so the interpreter gives the values that depend on them."""

    def __init__(self, compiled: Compiled) -> None:
        self._entry, self._unoptimised = loop.program_of(compiled.module), compiled.unoptimised
        self._module = compiled.unoptimised() if any(port.name == RANDOM for port in self._entry.states) else None

    @cached_property
    def _interpreter(self) -> Reference:
        return interpreter(self._unoptimised())

    def comparable(self, samples: Iterable[Sample]) -> list[Sample]:
        """The interpreter makes the first call only, so after a draw the rest of a stream has no reference."""
        return [self._redrawn(sample) for sample in samples if not (sample.continues and self.values(sample.feeds))]

    def values(self, feeds: Mapping[str, Any]) -> set[str]:
        return set() if self._module is None else _drawn_values(self._module, feeds)

    def notes(self, samples: Iterable[Sample]) -> list[str]:
        drawn = {name for sample in samples for name in self.values(sample.feeds)}
        return [
            f"  output {name!r} depends on random draws; where it does, it is compared with the interpreter, "
            "which has the same generator"
            for name, _ in self._entry.outputs
            if name in drawn
        ]

    def _redrawn(self, sample: Sample) -> Sample:
        """With our own draws in what is expected. Inputs that the formulas refuse are for the C's run to report."""
        drawn = self.values(sample.feeds)
        if any(port.name in drawn for port in self._entry.outputs):
            with suppress(RunError, ValueError):
                choices = zip(self._entry.outputs, self._interpreter.run(sample.feeds), sample.expected)
                return sample._replace(expected=[ours if y.name in drawn else theirs for y, ours, theirs in choices])
        return sample


def _drawn_values(module: ModuleOp, feeds: Mapping[str, Any]) -> set[str]:
    """The names of those values and outputs of an `onnx`-level module. The feeds may switch a Dropout on or off."""
    graph, drawn = graph_of(module), set[SSAValue]()
    for op in graph.block.ops:
        if any(_draws(inner, feeds) or not drawn.isdisjoint(inner.operands) for inner in op.walk()):
            drawn.update(op.results)
    outputs = {name for name, value in zip(graph.output_names, returned(graph.block)) if value in drawn}
    return outputs | set(map(name_of, drawn))


def _draws(op: Operation, feeds: Mapping[str, Any]) -> bool:
    if not (isinstance(op, OnnxOp) and is_op(op, "Dropout")):
        return is_op(op, *RANDOM_OPERATORS)
    if op.opset() < _DROPOUT_WITHOUT_IS_TEST:
        return not op.attr("is_test")
    ratio, training = [*op.inputs, None, None][1:3]
    return training is not None and not any(_is_zero(value, feeds) for value in (ratio, training) if value is not None)


def _is_zero(value: SSAValue, feeds: Mapping[str, Any]) -> bool:
    """Whether it is known to be: as a constant, as a fed input, or as either passed to a function."""
    owner, array = value.owner, constant_of(value)
    if isinstance(owner, Block):
        parent = owner.parent_op()
        if isinstance(parent, OnnxOp) and FUNCTION_BODY in parent.blocks:
            return _is_zero(parent.operands[owner.args.index(value)], feeds)
        array = feeds.get(name_of(value)) if isinstance(parent, GraphOp) else None
    elif isinstance(owner, OnnxOp) and is_op(owner, "Constant"):
        array = owner.attr("value", owner.attr("value_float"))
    return array is not None and not np.any(array)
