"""Branches, for formulas, and the tensors whose rank they decide."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Sequence
from typing import NoReturn, TypeAlias, TypeGuard

from xdsl.ir import Block

from onnx_strata.dialects import index
from onnx_strata.dialects.core import ReturnOp
from onnx_strata.dialects.diagnostics import CompileError, InvalidShapeError
from onnx_strata.dialects.expr import Expr, find, rewrite
from onnx_strata.dialects.limits import LimitError, limit
from onnx_strata.dialects.tensor import IfOp
from onnx_strata.dialects.types import UNKNOWN, TensorType
from onnx_strata.passes.formulas.builder import current
from onnx_strata.passes.formulas.joins import is_local, join, mismatch, part_types, returned_parts
from onnx_strata.passes.formulas.language import Tensor, Value, compute, require, undefined
from onnx_strata.passes.formulas.values import assemble

Path: TypeAlias = Callable[[], Sequence[Value]]

ONE_RANK = "give it one rank with a Reshape, before it leaves the graph or subgraph that it is in"


class Alternatives:
    """A tensor whose rank is known only at run time: `then` if the condition holds, and else `otherwise`.

    Each of the two is a tensor, or alternatives again. A node that reads it is traced for each, and once the results
    agree in rank they are one tensor. `refusal` is the error for where they never do.
    """

    type = UNKNOWN

    def __init__(self, condition: Expr, then: Value, otherwise: Value, refusal: CompileError) -> None:
        self.condition, self.then, self.otherwise, self.refusal = condition, then, otherwise, refusal
        if len(cases(self)) > limit("retraces"):
            raise LimitError("retraces", "tracing each shape that its result may have")

    def parts(self) -> NoReturn:
        raise self.refusal

    def map(self, function: Callable[[Tensor], Value]) -> Alternatives:
        both = [x.map(function) if isinstance(x, Alternatives) else function(x) for x in (self.then, self.otherwise)]
        return Alternatives(self.condition, both[0], both[1], self.refusal)


def has_several_ranks(value: Value) -> TypeGuard[Alternatives]:
    return isinstance(value, Alternatives) and len({x.rank for x in cases(value)}) > 1


def ranked(value: Value) -> Value:
    """The value, at a place where it must have one rank."""
    if has_several_ranks(value):
        raise value.refusal
    return for_each_rank([value], list)[0]


def for_each_rank(operands: Sequence[Value], function: Callable[[list[Value]], Sequence[Value]]) -> Sequence[Value]:
    """The function's results, in a branch for each case of the operands that are alternatives."""
    first = next((x for x in operands if isinstance(x, Alternatives)), None)
    if first is None:
        return function(list(operands))

    def path(holds: bool) -> Path:
        return lambda: for_each_rank([_assuming(x, first.condition, holds) for x in operands], function)

    return branch(first.condition, path(True), path(False), refusal=first.refusal)


def in_every_case(operands: Sequence[Value], function: Callable[[list[Value]], Tensor]) -> Value:
    """The same without branches, for a function that has one result and cannot fail at run time."""
    first = next((x for x in operands if isinstance(x, Alternatives)), None)
    if first is None:
        return function(list(operands))
    then, otherwise = ([_assuming(x, first.condition, holds) for x in operands] for holds in (True, False))
    return Alternatives(
        first.condition, in_every_case(then, function), in_every_case(otherwise, function), first.refusal
    )


def _assuming(x: Value, condition: Expr, holds: bool) -> Value:
    if not isinstance(x, Alternatives):
        return x
    then, otherwise = (_assuming(each, condition, holds) for each in (x.then, x.otherwise))
    if x.condition is condition:
        return then if holds else otherwise
    return Alternatives(x.condition, then, otherwise, x.refusal)


def cases(x: Value) -> list[Value]:
    """The tensors that it may be."""
    return cases(x.then) + cases(x.otherwise) if isinstance(x, Alternatives) else [x]


def branch(condition: Expr, *paths: Path, refusal: CompileError | None = None) -> Sequence[Value]:
    """The first path's values if the condition holds, and else the second's.

    A path that is invalid for the shapes at hand is an error only when it is taken. Tensors of different ranks become
    `Alternatives`. `refusal` is given where the paths are the cases of earlier ones.
    """
    if condition.op == "const":
        return paths[0 if condition else 1]()
    builder, blocks, results = current(), [Block(), Block()], []
    mark = builder.mark()
    for position, (block, path) in enumerate(zip(blocks, paths)):
        try:
            with builder.inside(block):
                results.append(path())
        except InvalidShapeError as error:
            for each in blocks:
                each.drop_all_references()
            reason = ": ".join(filter(None, (error.node, error.message)))
            require(condition if position else ~condition, f"the branch taken is invalid for these shapes: {reason}")
            return paths[1 - position]()
    if len(results[0]) != len(results[1]):
        raise CompileError(f"one branch has {len(results[0])} outputs, and the other {len(results[1])}")
    meeting = _Meeting(condition, blocks, builder.symbols_since(mark), refusal)
    pairs = list(zip(*results))
    joined = meeting.emit([slot for a, b in pairs for slot in meeting.slots(a, b)])
    return [meeting.value(a, b, joined) for a, b in pairs]


class _Meeting:
    """Brings the values of two traced paths out of their blocks. `inner` are the symbols that the blocks define."""

    def __init__(
        self, condition: Expr, blocks: list[Block], inner: Container[Expr], refusal: CompileError | None
    ) -> None:
        self.builder, self.condition, self.blocks = current(), condition, blocks
        self.inner, self.refusal = inner, refusal

    def slots(self, a: Value, b: Value) -> list[tuple[Value, Value]]:
        """What each path gives for each of the results that hold one value."""
        if a is None:
            return []
        if not _stay_apart(a, b):
            return [(self._respelt(a, b) if self.refusal else a, b)]
        return [(x, self._unused(x, 1)) for x in self._exits(a)] + [(self._unused(x, 0), x) for x in self._exits(b)]

    def _exits(self, x: Value) -> list[Tensor]:
        """Its cases. What tells them apart must have a value after the branch too."""
        if not isinstance(x, Alternatives):
            return [x]
        inside = [load for load in find([x.condition], "load") if load.tensor.owner.parent in self.blocks]
        if inside or is_local(x.condition, self.inner):
            raise x.refusal
        return self._exits(x.then) + self._exits(x.otherwise)

    def _unused(self, x: Tensor, path: int) -> Tensor:
        """What the other path gives in place of x."""
        shape = [0 if is_local(n, self.inner) or index.lift(n).lo < 0 else n for n in x.shape]
        with self.builder.inside(self.blocks[path]):
            return undefined(TensorType.of(x.dtype, shape))

    def _respelt(self, a: Value, b: Value) -> Value:
        """a with b's shape, if the condition says that an extent is 1 and that makes them equal."""
        if not (isinstance(a, Tensor) and isinstance(b, Tensor)) or any(is_local(n, self.inner) for n in b.shape):
            return a
        ours, theirs = (rewrite([*map(index.lift, x.shape)], given=_solved(self.condition)) for x in (a, b))
        if a.shape == b.shape or ours != theirs:
            return a
        with self.builder.inside(self.blocks[0]):
            return compute(b.shape, a.at)

    def emit(self, slots: Sequence[tuple[Value, Value]]) -> Iterator[Value]:
        builder, defined = self.builder, dict[tuple[Expr, Expr], Expr]()

        def new(a: Expr, b: Expr) -> Expr:
            if (a, b) not in defined:
                defined[a, b] = builder.symbol(max(min(a.lo, b.lo), 0), max(a.hi, b.hi), [self.condition, a, b])
            return defined[a, b]

        try:
            types = [join(a.type, b.type, self.inner, new) for a, b in slots]
        except CompileError as error:
            raise builder.needs([self.condition], error.message, error.help) from None
        for path, block in enumerate(self.blocks):
            block.add_op(ReturnOp([x.value for x in returned_parts(block, [slot[path] for slot in slots], types)]))
        op = builder.emit(IfOp.of(self.condition, self.blocks, part_types(types), list(defined.values())))
        parts = map(Tensor, op.results)
        return iter([assemble(own, parts) for own in types])

    def value(self, a: Value, b: Value, joined: Iterator[Value]) -> Value:
        """The value that the next of the joined results hold."""
        if not _stay_apart(a, b):
            return None if a is None else next(joined)
        then, otherwise = (
            x.map(lambda _: next(joined)) if isinstance(x, Alternatives) else next(joined) for x in (a, b)
        )
        earlier = [x.refusal for x in (a, b) if isinstance(x, Alternatives)]
        refusal = self.refusal or next(iter(earlier), None)
        if refusal is None:
            refusal = self.builder.needs([self.condition], mismatch(a.type, b.type).message, ONE_RANK)
        return Alternatives(self.condition, then, otherwise, refusal)


def _stay_apart(a: Value, b: Value) -> bool:
    both = cases(a) + cases(b)
    if not all(isinstance(x, Tensor) and x.dtype is both[0].dtype for x in both):
        return False
    return len(both) > 2 or a.rank != b.rank


def _solved(condition: Expr) -> dict[Expr, Expr]:
    """The value of an extent, if the condition is that it has one."""
    is_equation = condition.op == "zero" or (condition.op == "nonneg" and condition.args[0].hi == 0)
    if not is_equation or not index.atoms(difference := condition.args[0]):
        return {}
    atom = index.atoms(difference)[0]
    return next(({atom: x} for x in (atom - difference, atom + difference) if x.op == "const"), {})
