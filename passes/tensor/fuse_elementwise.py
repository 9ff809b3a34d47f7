"""The `fuse-elementwise` pass.

It walks each block backwards, so that every reader of an op has its group before the op is looked at. A group only
notes which of its loads stand for which formulas; its expression is put together once, at the end.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from onnx_strata.dialects import index, scalar
from onnx_strata.dialects.core import constant_of, graph_of, name_of, nodes_of
from onnx_strata.dialects.dtypes import BOOL, INDEX
from onnx_strata.dialects.expr import Expr, find, substitute, walk
from onnx_strata.dialects.primitives import MATH
from onnx_strata.dialects.settings import Settings
from onnx_strata.dialects.tensor import ComputeOp, axes_at, reduced_axes
from onnx_strata.dialects.types import tensor_type
from onnx_strata.passes.base import Pass, blocks_of, erase_dead, insert_for
from onnx_strata.passes.tensor.caches import views_cache
from onnx_strata.passes.tensor.decoders import sink_decoders
from onnx_strata.passes.tensor.half_products import widens_for_matrix

MOST_OPERANDS = 120
"""C99 promises 127 parameters."""
MOST_OPS = 2048
DEEPEST_INDEX = 24
"""A load whose indices are nested deeper takes in no further view, which keeps the index algebra quick."""
MOST_RECOMPUTED = 4
"""Of a chain of ops that each have several readers. Each reader repeats the chain so far, which is quadratic work."""
_ROUND_ALIKE = {"add", "sub", "mul", "sqrt"}
"""Of the float operations that round, those whose copies every pass and C library leave with the same result."""
_ROUNDING = {*_ROUND_ALIKE, "div", "pow", "fma", *MATH} - {"floor", "ceil", "round"}


@dataclass(frozen=True)
class FuseElementwise(Pass):
    """Leaves no tensor that its readers could compute on the way at no extra cost.

    Views go into every reader. Elementwise ops go into the op that reads them, as a further result of it where others
    need them too, and a reduction goes into the elementwise ops after it, which become its epilogue. One
    operation on a cache, such as scaling the keys, goes into every reader too, since its result would be a copy.
    The decoding of narrow weights goes into the reductions that read them, so that no wide copy is stored.
    Several readers compute a cheap value for themselves only if all will get the same bits.
    """

    name = "fuse-elementwise"
    levels = ("tensor",)

    def run(self, module: ModuleOp) -> None:
        erase_dead(module)
        decoders = sink_decoders(module)
        for block in blocks_of(graph_of(module)):
            _Fusion(block, Settings.of(module), decoders).run()
        erase_dead(module)


class _Group:
    """The ops that will be one, in the place and over the axes of the last of them."""

    def __init__(self, root: ComputeOp, writes: Sequence[Expr], position: int) -> None:
        self.root, self.position = root, position
        self.axes, self.writes, self.results = root.axes, list(writes), list[SSAValue](root.results)
        self.members: list[ComputeOp] = [root]
        self.reduces = bool(root.reductions)
        self.loads: dict[SSAValue, dict[Expr, tuple[Expr, ...]]] = {}
        """The loads still to be decided, each with the axes of the reduction around it."""
        self.inlined: dict[Expr, Expr] = {}
        """The loads that have been replaced, each with its formula. That may hold further such loads."""
        self.searches = False
        """Whether it takes a minimum or a maximum."""
        self.note_loads(self.writes, ())

    def note_loads(self, exprs: Sequence[Expr], around: tuple[Expr, ...]) -> None:
        def enter(expr: Expr) -> bool:
            if expr.op == "reduce":
                self.searches |= expr.reducer in ("min", "max")
                self.note_loads(expr.args[:1], expr.args[1:])
            return (expr.reads or expr.op == "write") and expr.op != "reduce" and expr not in self.inlined

        for load in walk(exprs, enter):
            if load.op == "load":
                known = self.loads.setdefault(load.tensor, {})
                known[load] = max(known.get(load, ()), around, key=len)

    def repeats(self, value: SSAValue) -> bool:
        """Whether it would compute some element of `value` more than once."""
        count = 0
        for load, around in self.loads[value].items():
            axes = [*self.axes, *around]
            if not all(any(axis in i.vars for i in scalar.subscripts(load)) for axis in axes):
                return True
            count += index.largest(index.points(axes))
        return count > tensor_type(value).capacity

    def covers(self, value: SSAValue) -> bool:
        """Whether its only load of `value` meets each element exactly once."""
        (load, around), *others = self.loads[value].items()
        steps = [(i, n) for i, n in zip(scalar.subscripts(load), tensor_type(value).shape) if n != 1]
        whole = len(steps) == len(self.axes) and set(steps) == {(axis, index.extent(axis)) for axis in self.axes}
        return whole and not others and not around and load.args[-1] is index.TRUE

    def absorb(self, op: ComputeOp, write: Expr) -> None:
        """Has every load of the op's result stand for its formula, with new names for the axes that it reduces."""
        own = reduced_axes([write])
        renamed = {axis: index.var(f"r{axis.name}", index.extent(axis)) for axis in own}
        for load, around in self.loads.pop(op.results[0]).items():
            (body,) = substitute(write.args[:1], axes_at(write, scalar.subscripts(load)) | renamed)
            self.inlined[load] = scalar.masked(body, load.args[-1], scalar.zero(body.dtype))
            self.note_loads([self.inlined[load]], around)
        self.members.append(op)
        self.reduces |= bool(own)

    def also_store(self, value: SSAValue) -> None:
        """Makes a value that it `covers` a further result."""
        (load,) = self.loads[value]
        self.writes.append(scalar.write(None, scalar.subscripts(load), load))
        self.results.append(value)

    def install(self) -> ComputeOp:
        """Puts the fused op before the root. It does not recurse, since a chain may be thousands of ops long."""
        done: dict[Expr, Expr] = {}
        stack = list(self.writes)
        while stack:
            expr = stack[-1]
            parts = (self.inlined[expr],) if expr in self.inlined else expr.args
            if waiting := [part for part in parts if part.reads and part not in done]:
                stack += waiting
            elif stack.pop() not in done:
                args = tuple(done.get(part, part) for part in parts)
                done[expr] = args[0] if expr in self.inlined else scalar.rebuild(expr, args)
        op = ComputeOp.of(self.axes, [done[write] for write in self.writes], [value.type for value in self.results])
        insert_for(self.root, op, nodes_of(reversed(self.members)), [name_of(value) for value in self.results])
        return op


def _work(body: Expr) -> int:
    """How many operations on data a formula does. A view does none."""

    def counts(expr: Expr) -> bool:
        if expr.op == "load":
            return any(arg.reads for arg in expr.args)
        free = expr.op == "select" and not expr.args[0].reads
        return not free and bool(expr.args) and (expr.reads or expr.dtype not in (INDEX, BOOL))

    return sum(map(counts, walk([body])))


def _rounds_alike(write: Expr, readers: Sequence[_Group]) -> bool:
    """Whether copies of the formula are sure to agree.

    A value that is searched for its maximum will be compared with that, or have it subtracted. It must agree even in a
    build that keeps extra precision, as x87 code does, or that fuses products whatever the file says.
    """
    rounding = {expr.op for expr in walk([write]) if expr.dtype.is_float} & _ROUNDING
    return not rounding if any(group.searches for group in readers) else rounding <= _ROUND_ALIKE


def _folds(view: Expr) -> bool:
    """Whether it turns back or stops at an edge, as reflected padding does. That is too much for an innermost loop."""
    indices = [position for load in find([view], "load") for position in scalar.subscripts(load)]
    return any(e.op in ("min", "max") and any(v.op == "var" for v in e.vars) for e in walk(indices))


def _slows(view: ComputeOp, write: Expr, group: _Group) -> bool:
    """Whether the view would burden a reduction that reads it many times, or hide its windows."""
    value = view.results[0]
    if not (group.reduces and group.repeats(value)):
        return False
    if _folds(write):
        return True
    if any(tensor_type(operand).capacity >= tensor_type(value).capacity for operand in view.operands):
        return False
    for load, around in group.loads[value].items():  # a window over repeated elements, as after a Resize
        divisions = find(substitute(write.args[:1], axes_at(write, scalar.subscripts(load))), "floordiv")
        if any(not each.vars.isdisjoint(around) and not each.vars.isdisjoint(group.axes) for each in divisions):
            return True
    return False


class _Fusion:
    def __init__(self, block: Block, settings: Settings, decoders: Container[Operation]) -> None:
        self.block, self.settings, self.decoders = block, settings, decoders
        self.ops = list(block.ops)
        self.position = {inner: n for n, op in enumerate(self.ops) for inner in op.walk()}
        self.writes = {op: op.writes for op in self.ops if isinstance(op, ComputeOp)}
        self.readers: dict[SSAValue, dict[_Group, None]] = {}
        """The groups that load each value, in a fixed order."""
        self.groups: list[_Group] = []
        self.trail: dict[SSAValue, int] = {}
        """For a value that can be a reduction's epilogue: the bits of the narrowest value since that reduction."""
        self.recomputed: Counter[SSAValue] = Counter()
        """For each value, the longest chain of ops after it that several readers compute for themselves."""
        for op in self.writes:
            self._follow_trail(op)

    def _trail_before(self, op: ComputeOp) -> int:
        """The `trail` of the operands whose epilogue the op could be, or 0 if there are none."""
        size = tensor_type(op.results[0]).size
        before = [v for v in op.operands if v in self.trail and v.has_one_use() and tensor_type(v).size == size]
        return min((self.trail[v] for v in before), default=0)

    def _follow_trail(self, op: ComputeOp) -> None:
        bits = tensor_type(op.results[0]).dtype.bits
        if op.reductions or (before := self._trail_before(op)):
            self.trail[op.results[0]] = bits if op.reductions else min(bits, before)

    def run(self) -> None:
        for op in reversed(self.writes):
            if not self._fuse(op):
                self.groups.append(group := _Group(op, self.writes[op], self.position[op]))
                self._note_readers(group, op)
        renamed: dict[SSAValue, SSAValue] = {}
        for group in self.groups:
            if len(group.members) > 1:
                renamed.update(zip(group.results, group.install().results))
        for old, new in renamed.items():
            old.replace_all_uses_with(new)
        kept = {group.root for group in self.groups if len(group.members) == 1}
        for op in self.writes:
            if op not in kept:
                op.detach()
                op.drop_all_references()

    def _note_readers(self, group: _Group, op: ComputeOp) -> None:
        for operand in op.operands:
            if operand in group.loads:
                self.readers.setdefault(operand, {})[group] = None

    def _other_uses(self, value: SSAValue) -> Iterable[int]:
        """The positions of the uses that need it as a tensor."""
        for user in (use.operation for use in value.uses):
            writes = self.writes.get(user) if isinstance(user, ComputeOp) else None
            if writes is None or any(write.destination is value for write in writes):
                yield self.position[user]

    def _fuse(self, op: ComputeOp) -> bool:
        """Gives `op` to the groups that should compute it. True if it is not needed as an op of its own after that."""
        if len(op.results) > 1 or not op.is_plain():
            return False
        value, (write,) = op.results[0], self.writes[op]
        readers, others = list(self.readers.get(value, ())), list(self._other_uses(value))
        roomy = [group for group in readers if self._has_room(group, op)]
        work, chain = _work(write.args[0]), self.recomputed[value]
        cheap = work <= 2 and chain < MOST_RECOMPUTED and _rounds_alike(write, readers)
        if not work or (work == 1 and not op.reductions and any(map(views_cache, op.operands))):
            is_stored = self.settings.machine.spends_memory
            takers = [group for group in roomy if not (is_stored and _slows(op, write, group))]
        elif widens_for_matrix(op, self.settings) or (op in self.decoders and self._only_reduced(op, readers)):
            takers = roomy
        elif len(readers) == 1 and not others:
            takers = [group for group in roomy if self._suits(group, op)]
        elif not others and cheap and self._rereads(op) and all(self._suits(g, op) for g in readers):
            takers, chain = roomy, chain + 1
        else:
            return self._add_as_result(op, readers, others)
        self._give(op, takers)
        if takers:
            for operand in op.operands:
                self.recomputed[operand] = max(self.recomputed[operand], chain)
        return len(takers) == len(readers) and not others

    def _only_reduced(self, op: ComputeOp, readers: Sequence[_Group]) -> bool:
        """Whether all reads of it are within reductions, and would agree."""
        within = all(around for group in readers for around in group.loads[op.results[0]].values())
        return within and _rounds_alike(self.writes[op][0], readers)

    def _add_as_result(self, op: ComputeOp, readers: Sequence[_Group], others: Sequence[int]) -> bool:
        """Has the first reader compute the op and store its result for the rest, if no other use comes before that."""
        first = min(readers, key=lambda group: group.position, default=None)
        if first is None or not self._has_room(first, op) or any(position <= first.position for position in others):
            return False
        if not self._suits(first, op) or not first.covers(op.results[0]):
            return False
        first.also_store(op.results[0])
        self._give(op, [first])
        return True

    def _give(self, op: ComputeOp, groups: Sequence[_Group]) -> None:
        for group in groups:
            group.absorb(op, self.writes[op][0])
            self._note_readers(group, op)

    def _has_room(self, group: _Group, op: ComputeOp) -> bool:
        shallow = all(load.height <= DEEPEST_INDEX for load in group.loads[op.results[0]])
        operands = len(group.loads) + len(op.operands) + len(group.results)
        return shallow and operands <= MOST_OPERANDS and len(group.members) < MOST_OPS

    def _suits(self, group: _Group, op: ComputeOp) -> bool:
        """Whether the group would compute each element once at most, and would hold no reduction within another."""
        value = op.results[0]
        if group.repeats(value):
            return False
        if op.reductions:
            (load, _), *others = group.loads[value].items()
            return not (group.reduces or others or any(arg.reads for arg in load.args)) and load.args[-1] is index.TRUE
        # What can be the epilogue of an earlier reduction stays there, unless that would store wider elements.
        return not (group.reduces and self._trail_before(op) >= tensor_type(value).dtype.bits > 0)

    def _rereads(self, op: ComputeOp) -> bool:
        """Whether reading its operands in place of its result moves no more memory."""
        own = tensor_type(op.results[0])
        large = [v for v in op.operands if tensor_type(v).capacity >= own.capacity]
        if op.reductions or len(large) > 1:
            return False
        if not large:
            return True
        stored = large[0].has_more_than_one_use() or not isinstance(large[0].owner, Operation)
        return stored or constant_of(large[0]) is not None or tensor_type(large[0]).dtype.bits < own.dtype.bits
