"""The `append-in-place` pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from onnx_strata.dialects import index, scalar
from onnx_strata.dialects.core import GraphOp, graph_of, returned
from onnx_strata.dialects.diagnostics import Status
from onnx_strata.dialects.expr import Dim
from onnx_strata.dialects.tensor import CheckOp, ComputeOp, ExtentOp, producer, writers_of
from onnx_strata.dialects.types import tensor_type
from onnx_strata.passes.base import Pass, erase, erase_dead, insert_before, insert_for, replace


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
            for state, new in zip(graph.state_arguments, returned(graph.block)[-count:]):
                _append(graph, state, new)
            erase_dead(module)


class _Corner(NamedTuple):
    """A copy of part of `source`, in which each element keeps its indices."""

    source: SSAValue
    shape: tuple[Dim, ...]

    @property
    def is_whole(self) -> bool:
        return self.shape == tensor_type(self.source).shape


def _corner(op: ComputeOp | None) -> _Corner | None:
    if op is None:
        return None
    (write,) = op.writes
    indices, load = scalar.subscripts(write), write.args[0]
    copies = load.op == "load" and load.args == (*indices, index.TRUE)
    if not copies or not all(i is index.ZERO or i in op.axes for i in indices):
        return None
    return _Corner(load.tensor, tuple(1 if i is index.ZERO else index.extent(i) for i in indices))


def _appends(state: SSAValue, present: SSAValue) -> list[ComputeOp]:
    """The ops that write the new elements, if `present` starts as a view of the state and then gets only those."""
    chain = writers_of(present)
    if len(chain) < 2 or not all(op.results[0].has_one_use() for op in chain[:-1]):
        return []
    past = _corner(chain[0])
    if past is None or not past.is_whole or (view := producer(past.source)) is None or not view.is_plain():
        return []
    viewed = _corner(view)
    return chain[1:] if viewed is not None and viewed.source is state else []


def _append(graph: GraphOp, state: SSAValue, new: SSAValue) -> None:
    """state <- update(... update(undefined, state's corner), new elements)  ->  update(state, new elements)"""
    store = producer(new)
    if store is None or store.destination(0) is not state or (stored := _corner(store)) is None:
        return
    present = stored.source
    if not stored.is_whole or not (appends := _appends(state, present)):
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
        (write,) = op.writes
        moved = ComputeOp.of(op.axes, [scalar.moved(write, grown, scalar.subscripts(write))], [state.type])
        insert_for(op, moved, op.nodes)
        grown = moved.results[0]
    new.replace_all_uses_with(grown)
    erase(store)
    axes = [index.var(f"i{d}", n) for d, n in enumerate(shape)]
    read = scalar.write(None, axes, scalar.load(grown, axes, tensor_type(state).dtype))
    replace(appends[-1], ComputeOp.of(axes, [read], [present.type]))


def _is_known(graph: GraphOp, shape: Sequence[Dim], at: ComputeOp) -> bool:
    """Whether the symbols of a shape have their values when an op starts."""
    known: set[Dim] = {*graph.input_symbols}
    for op in graph.block.ops:
        if op is at:
            break
        known.update(op.expressions()[:1] if isinstance(op, ExtentOp) else getattr(op, "defines", ()))
    return known.issuperset(index.symbols(shape))
