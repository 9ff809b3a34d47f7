"""The `lower-to-tensor` pass."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

from onnx_strata.dialects import index
from onnx_strata.dialects.core import (
    MODEL,
    RANDOM,
    GraphOp,
    Grouping,
    ReturnOp,
    declared_shapes,
    graph_of,
    module_entry,
)
from onnx_strata.dialects.diagnostics import CompileError, suggest
from onnx_strata.dialects.expr import Expr
from onnx_strata.dialects.onnx import opsets_of
from onnx_strata.dialects.settings import Settings
from onnx_strata.dialects.state_pairs import state_pairs
from onnx_strata.dialects.types import UNKNOWN, ValueType, dims_of
from onnx_strata.passes.base import Pass, erase_dead
from onnx_strata.passes.formulas.builder import Builder
from onnx_strata.passes.formulas.language import Tensor, Value, compute
from onnx_strata.passes.formulas.numeric.draws import advanced_random_state
from onnx_strata.passes.formulas.operands import require_shape
from onnx_strata.passes.formulas.state import States
from onnx_strata.passes.formulas.tracer import Tracer, reachable, refuse_unsupported
from onnx_strata.passes.formulas.values import argument, received


@dataclass(frozen=True)
class LowerToTensor(Pass):
    """Replaces every `onnx` op by its operator's formula."""

    name = "lower-to-tensor"
    levels = ("onnx",)

    def run(self, module: ModuleOp) -> None:
        graph, block, settings = graph_of(module), Block(), Settings.of(module)
        refuse_unsupported(reachable(graph, settings), opsets_of(module))
        inputs = list(zip(graph.input_names, graph.block.arg_types))
        open_inputs = any(math.isinf(n.hi) for _, t in inputs for n in getattr(t, "dims", ()) if isinstance(n, Expr))
        builder = Builder(block, settings, bounded=not open_inputs)
        builder.declared = declared_shapes(module)
        pairs, arguments = state_pairs(settings.state, graph.input_names), {}
        for name, input_type in inputs:
            if not isinstance(input_type, ValueType) or input_type == UNKNOWN:
                raise CompileError(f"input '{name}' has no shape", help=f"give it one with --input-shape={name}=...")
            if name not in pairs:
                arguments[name] = argument(builder, input_type, name)
                arguments[name].parts()[0].value.name_hint = graph.block.args[graph.input_names.index(name)].name_hint
        if missing := [name for name in pairs.values() if name not in graph.output_names]:
            raise CompileError(
                f"the model has no output named '{missing[0]}'", help=suggest(missing[0], graph.output_names)
            )
        kept = States(
            builder, {name: own for name, own in inputs if name in pairs}, [x.type for x in arguments.values()]
        )
        with builder.node(()):
            read = {name: received(value, name) for name, value in arguments.items()} | kept.read()
            values = [read[name] for name in graph.input_names]
            results = Tracer(builder, opsets_of(module)).trace_block(graph.block, values)
            given = set(index.symbols(dims_of(graph.block.arg_types)))
            results = [
                _as_declared(y, builder.declared.get(name), given, name) for y, name in zip(results, graph.output_names)
            ]
            states = kept.write(pairs, dict(zip(graph.output_names, results)))
            shown = [n for n, y in enumerate(graph.output_names) if y in settings.outputs or y not in pairs.values()]
            names, results = [graph.output_names[n] for n in shown], [results[n] for n in shown]
            if builder.random is not None or module_entry(module, MODEL).get("random"):
                states[RANDOM] = advanced_random_state()
            block.add_op(ReturnOp([part.value for result in [*results, *states.values()] for part in result.parts()]))
        (ins, held_ins), (outs, held_outs) = _spread([*arguments], [*arguments.values()]), _spread(names, results)
        lowered = GraphOp(block, [*ins, *states], [*outs, *states], Grouping(held_ins, held_outs, len(states)))
        module.body.block.insert_op_before(lowered, graph)
        module.body.block.erase_op(graph)
        erase_dead(module)


def _spread(names: Sequence[str], values: Sequence[Value]) -> tuple[list[str], tuple[tuple[int, ValueType], ...]]:
    """A name for each tensor of the values, and where those that are no tensors start."""
    spread: list[str] = []
    held = []
    for name, value in zip(names, values):
        held += [] if isinstance(value, Tensor) else [(len(spread), value.type)]
        spread += [name + suffix for suffix in value.type.parts()]
    return spread, tuple(held)


def _as_declared(output: Value, declared: Sequence[int | str] | None, given: set[Expr], name: str) -> Value:
    """Where an extent depends on data and the model declares a number for it, checks that and fixes it."""
    if not isinstance(output, Tensor) or declared is None or len(declared) != output.rank:
        return output
    shape = [
        d if isinstance(d, int) and not given.issuperset(index.symbols([n])) else n
        for n, d in zip(output.shape, declared)
    ]
    require_shape(output, shape, f"output '{name}'")
    return output if tuple(shape) == output.shape else compute(shape, lambda *i: output[i])
