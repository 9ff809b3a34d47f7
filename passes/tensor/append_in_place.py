"""The `append-in-place` pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from onnx_strata.dialects import index, scalar
from onnx_strata.dialects.core import GraphOp, graph_of, returned
from onnx_strata.dialects.diagnostics import Status
from onnx_strata.dialects.expr import Dim
from onnx_strata.dialects.tensor import CheckOp, ComputeOp, ExtentOp
from onnx_strata.dialects.types import dims_of, tensor_type
from onnx_strata.passes.base import Pass, erase, erase_dead, insert_before, replace


@dataclass(frozen=True)
class AppendInPlace(Pass):
    """Leaves no copy of a state that only grows: the new elements are written behind the old ones, and read there.

    They are no part of the state until its extents are stored, so a call that fails in between does no harm.
    Where an old element is read after that, `lower-to-loops` still makes a copy.
    """

    name = "append-in-place"
    levels = ("tensor",)

    def run(self, module: ModuleOp) -> None:
        graph = graph_of(module)
        if count := graph.grouping.states:
            for state, new in zip(graph.block.args[-count:], returned(graph.block)[-count:]):
                _append(graph, state, new)
            erase_dead(module)


def _corner_source(op: object) -> SSAValue | None:
    """The tensor from which an op copies a corner: each element to the indices that it has there."""
    if not isinstance(op, ComputeOp) or len(op.results) > 1:
        return None
    indices, load = scalar.subscripts(op.writes[0]), op.writes[0].args[0]
    copies = load.op == "load" and load.args[-1] is index.TRUE and scalar.subscripts(load) == indices
    return load.attr if copies and all(i is index.ZERO or i in op.axes for i in indices) else None


def _corner(op: ComputeOp) -> tuple[Dim, ...]:
    return tuple(1 if i is index.ZERO else index.extent(i) for i in scalar.subscripts(op.writes[0]))


def _stores_all(op: ComputeOp, value: SSAValue) -> bool:
    return _corner(op) == tensor_type(value).shape


def _append(graph: GraphOp, state: SSAValue, new: SSAValue) -> None:
    """state <- update(... update(undefined, state's corner), new elements)  ->  update(state, new elements)"""
    store, present = new.owner, _corner_source(new.owner)
    if present is None or not isinstance(store, ComputeOp) or store.destination(0) is not state:
        return
    chain: list[ComputeOp] = []
    value: SSAValue | None = present
    while value is not None:
        if not isinstance(op := value.owner, ComputeOp) or len(op.results) > 1 or (chain and not value.has_one_use()):
            return
        chain.insert(0, op)
        value = op.destination(0)
    first, *appends = chain
    past = _corner_source(first)
    if past is None or not appends or not _stores_all(store, present) or not _stores_all(first, past):
        return
    if _corner_source(view := past.owner) is not state or not (isinstance(view, ComputeOp) and view.is_plain()):
        return
    shape = tensor_type(present).shape
    if not _is_known(graph, shape, appends[0]):
        return
    # The first write must not pass the capacity, so the checks that guard the store come before it.
    fits = [index.lift(n) <= room for n, room in zip(shape, tensor_type(state).shape)]
    checks = {op.expressions()[0]: op for op in graph.block.ops if isinstance(op, CheckOp)}
    for condition in (each for each in fits if each is not index.TRUE):
        failure = checks[condition].failure if condition in checks else (Status.BOUND, "a state is full")
        insert_before(appends[0], CheckOp.of(condition, *failure))
    grown = state
    for op in appends:
        write = scalar.write(grown, scalar.subscripts(op.writes[0]), op.writes[0].args[0])
        insert_before(op, moved := ComputeOp.of(op.axes, [write], [state.type]).tag(op.nodes))
        moved.location, grown = op.location, moved.results[0]
    new.replace_all_uses_with(grown)
    erase(store)
    axes = [index.var(f"i{d}", n) for d, n in enumerate(shape)]
    read = scalar.write(None, axes, scalar.load(grown, axes, tensor_type(state).dtype))
    replace(appends[-1], ComputeOp.of(axes, [read], [present.type]))


def _is_known(graph: GraphOp, shape: Sequence[Dim], at: ComputeOp) -> bool:
    """Whether the symbols of a shape have their values when an op starts."""
    known: set[Dim] = {*index.symbols(dims_of(graph.block.arg_types))}
    for op in graph.block.ops:
        if op is at:
            break
        known.update(op.expressions()[:1] if isinstance(op, ExtentOp) else getattr(op, "defines", ()))
    return known.issuperset(index.symbols(shape))
