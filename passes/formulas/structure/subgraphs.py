"""If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Sequence

from onnx_strata.dialects import index, scalar
from onnx_strata.dialects.diagnostics import CompileError, Status
from onnx_strata.dialects.dtypes import BOOL, INDEX
from onnx_strata.dialects.expr import Dim, Expr
from onnx_strata.dialects.onnx import is_op
from onnx_strata.dialects.scalar import all_of
from onnx_strata.dialects.types import TensorType
from onnx_strata.passes.formulas.branches import branch
from onnx_strata.passes.formulas.control import repeat
from onnx_strata.passes.formulas.language import (
    Tensor,
    Value,
    clamp,
    compute,
    equal,
    full,
    inserted,
    replaced,
    require,
    shape_tensor,
)
from onnx_strata.passes.formulas.operands import axis_of, chosen, item_of, require_all_below
from onnx_strata.passes.formulas.registry import lowers
from onnx_strata.passes.formulas.structure.movement import take
from onnx_strata.passes.formulas.tracer import Subgraph


@lowers("If", widen=False)
def if_operator(condition: Tensor, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Value]:
    return list(branch(condition.item(), then_branch.trace, else_branch.trace))


@lowers("Loop", widen=False, containers=True)
def loop(trips: Tensor | None, condition: Tensor | None, *carried: Value, body: Subgraph) -> list[Value]:
    """The body's condition ends the loop even where the node has none, as in ONNX Runtime."""
    # The body may declare its step and its condition as scalars, or as vectors of one element.
    step_shape, condition_shape = (
        [1] if isinstance(own, TensorType) and own.shape else [] for own in body.block.arg_types[:2]
    )

    def run(step: Expr, *values: Value) -> tuple[list[Value], list[Tensor]]:
        results = body(shape_tensor([step], step_shape), full(condition_shape, True, BOOL), *values)
        return results[: 1 + len(carried)], _tensors(results[1 + len(carried) :])

    count = scalar.INDEX_LIMIT if trips is None else item_of(trips, INDEX)
    insertions = sum(is_op(op, "SequenceInsert") for op in body.block.walk())
    final, stacked = repeat(count, carried, run, index.TRUE if condition is None else condition.item(), insertions)
    return [*final, *stacked]


def _tensors(values: Sequence[Value]) -> list[Tensor]:
    if odd := [value for value in values if not isinstance(value, Tensor)]:
        raise CompileError(f"a scan output must be a tensor, and is {odd[0].type}")
    return list(values)


def _per_operand(values: Sequence[int] | None, count: int, name: str) -> Sequence[int]:
    require(values is None or len(values) == count, f"{name} must have {count} entries")
    return values or [0] * count


def _backward(directions: Sequence[int] | None, count: int, name: str) -> list[bool]:
    return [chosen(name, direction, {0: False, 1: True}) for direction in _per_operand(directions, count, name)]


def _scan(
    body: Subgraph,
    state: Sequence[Tensor],
    inputs: Sequence[Tensor],
    axes: Sequence[int],
    backward: list[bool],
    length: Dim,
) -> tuple[list[Tensor], list[Tensor]]:
    def run(step: Expr, *values: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        slices = [take(x, d, length - 1 - step if back else step) for x, d, back in zip(inputs, axes, backward)]
        results = _tensors(body(*values, *slices))
        return results[: len(state)], results[len(state) :]

    return repeat(length, state, run)


@lowers("Scan", since=9, widen=False)
def scan(
    *operands: Tensor,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] | None,
    scan_input_directions: Sequence[int] | None,
    scan_output_axes: Sequence[int] | None,
    scan_output_directions: Sequence[int] | None,
) -> list[Tensor]:
    require(0 < num_scan_inputs <= len(operands), f"num_scan_inputs must be from 1 to {len(operands)}")
    state, inputs = operands[:-num_scan_inputs], operands[-num_scan_inputs:]
    axes = [axis_of(d, x.rank) for d, x in zip(_per_operand(scan_input_axes, len(inputs), "scan_input_axes"), inputs)]
    length = inputs[0].shape[axes[0]]
    require(all_of(equal(x.shape[d], length) for x, d in zip(inputs, axes)), "the scan inputs differ in length")
    backward = _backward(scan_input_directions, len(inputs), "scan_input_directions")
    final, stacked = _scan(body, state, inputs, axes, backward, length)

    def arranged(y: Tensor, axis: int, back: bool) -> Tensor:
        d = axis_of(axis, y.rank)
        shape = inserted(y.shape[1:], d, length)
        return compute(shape, lambda *i: y.at(length - 1 - i[d] if back else i[d], *replaced(i, d)))

    places = _per_operand(scan_output_axes, len(stacked), "scan_output_axes")
    directions = _backward(scan_output_directions, len(stacked), "scan_output_directions")
    return [*final, *map(arranged, stacked, places, directions)]


@lowers("Scan", widen=False)
def scan_batches(
    lengths: Tensor | None, *operands: Tensor, body: Subgraph, num_scan_inputs: int, directions: Sequence[int] | None
) -> list[Tensor]:
    """Opset 8 scans axis 1 of each batch apart, to its own length. The outputs are zero past that."""
    batch, longest = operands[-1].shape[:2]
    agree = [equal(x.shape[0], batch) for x in (*operands, *filter(None, [lengths]))]
    agree += [equal(x.shape[1], longest) for x in operands[-num_scan_inputs:]]
    require(all_of(agree), "the operands differ in batch size or length")
    if lengths is not None:
        require_all_below(lengths, longest + 1, "a sequence length is out of range", Status.VALUE)
    backward = _backward(directions, num_scan_inputs, "directions")

    def one(b: Expr) -> tuple[list[Tensor], list[Tensor]]:
        own = [take(x, 0, b) for x in operands]
        length = longest if lengths is None else clamp(lengths.index_at(b), 0, longest)
        final, stacked = _scan(body, own[:-num_scan_inputs], own[-num_scan_inputs:], [0] * len(own), backward, length)
        return [], [*final, *(compute([longest, *y.shape[1:]], lambda *i: y[i]) for y in stacked)]

    return repeat(batch, [], one)[1]
