"""Where a formula's ops go, and what is known of their values at compile time."""

from __future__ import annotations

import itertools
import math
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np
from xdsl.ir import Block, Operation, SSAValue

from onnx_strata.dialects import index, scalar, tensor
from onnx_strata.dialects.core import RANDOM_STATE, ConstantOp, Node, ShapeOp, StrataOp, constant_of, name_of
from onnx_strata.dialects.diagnostics import InvalidShapeError, NeedsValueError, RunError, Status
from onnx_strata.dialects.evaluation_cost import is_affordable
from onnx_strata.dialects.expr import Dim, Expr, find, rewrite, substitute, to_dim
from onnx_strata.dialects.interpreter import Interpreter
from onnx_strata.dialects.limits import LimitError, require_rank, require_within
from onnx_strata.dialects.settings import Settings
from onnx_strata.dialects.types import tensor_type
from onnx_strata.passes.formulas.computed_extents import derived_bound, in_integers
from onnx_strata.passes.formulas.value_ranges import ranged

SMALL = 64
"""Tensors up to this size are followed element by element, which is what dissolves shape chains."""
_LARGEST_KEPT = 1 << 16
"""An array of more elements is computed again when it is next needed, so that such arrays do not pile up."""

OpT = TypeVar("OpT", bound=StrataOp)
_CURRENT: ContextVar[Builder] = ContextVar("builder")


def current() -> Builder:
    return _CURRENT.get()


class Builder:
    """Appends tensor-level ops to a block. With `bounded`, an extent without an upper bound is an error."""

    def __init__(self, block: Block, settings: Settings, bounded: bool = False) -> None:
        self.block = self._root = block
        self.steps: tuple[Expr, ...] = ()
        """The steps of the loops around the block."""
        self.random: SSAValue | None = None
        self.settings = settings
        self.bounded = bounded
        self.nodes: Sequence[Node] = ()
        """The ONNX nodes that new ops are tagged with."""
        self.outputs: Sequence[str] = ()
        """The names of the current node's outputs."""
        self.input_names: dict[SSAValue, str] = {}
        self.declared: Mapping[str, Sequence[int | str]] = {}
        """The shapes that the model declares for its outputs."""
        self._counter = itertools.count()
        self._sources: dict[Expr, Sequence[Expr]] = {}
        self._symbols: dict[str, Expr] = {}
        self._extents: ChainMap[Expr, Expr] = ChainMap()
        self._fixed: dict[SSAValue, int] = {}
        """The values that are computed from constants alone, each with the size of the largest of those."""
        self._costly: set[SSAValue] = set()
        """Those that would be fixed but for the work that they take. They are read as data."""
        self._elements: dict[SSAValue, list[Expr]] = {}
        self._interpreter = Interpreter()

    @contextmanager
    def node(self, nodes: Sequence[Node], outputs: Sequence[str] = ()) -> Iterator[None]:
        """Makes this the builder that formulas use, for one node."""
        outer, token = (self.nodes, self.outputs, self._counter), _CURRENT.set(self)
        self.nodes, self.outputs, self._counter = nodes, outputs, itertools.count()
        try:
            yield
        finally:
            self.nodes, self.outputs, self._counter = outer
            _CURRENT.reset(token)

    @contextmanager
    def inside(self, block: Block, *steps: Expr) -> Iterator[Block]:
        """Sends new ops to the block of a region: that of a loop, if it is given the loop's step."""
        outer = self.block, self._extents, self.steps
        self.block, self._extents, self.steps = block, self._extents.new_child(), (*self.steps, *steps)
        try:
            yield block
        finally:
            self.block, self._extents, self.steps = outer

    @contextmanager
    def scratch(self) -> Iterator[None]:
        """Throws new ops away, for a formula that only wants to see their types."""
        with self.inside(Block()) as block:
            yield
        block.drop_all_references()

    def random_state(self) -> SSAValue:
        """The seed and the number of calls so far, as a further argument of the outermost block."""
        if self.random is None:
            self.random = self._root.insert_arg(RANDOM_STATE, len(self._root.args))
        return self.random

    def emit(self, op: OpT) -> OpT:
        self.block.add_op(op.tag(self.nodes))
        if isinstance(op, ConstantOp | tensor.ComputeOp | tensor.RoutineOp) and all(map(self.is_fixed, op.operands)):
            exprs = [expr for inner in op.walk() if isinstance(inner, StrataOp) for expr in inner.expressions()]
            if not index.symbols(exprs) and all(tensor_type(result).is_static for result in op.results):
                stored = max(map(self._stored, op.operands), default=0)
                if is_affordable(op, stored):
                    self._fixed.update(dict.fromkeys(op.results, stored))
                else:
                    self._costly.update(op.results)
        return op

    def _stored(self, value: SSAValue) -> int:
        return self._fixed[value] if (array := constant_of(value)) is None else int(array.size)

    def variables(self, extents: Iterable[Dim]) -> list[Expr]:
        require_rank(len(extents := list(extents)), spare=True)
        return [index.var(f"v{next(self._counter)}", self.extent(extent)) for extent in extents]

    def symbol(self, lo: float, hi: float, sources: Sequence[Expr] = ()) -> Expr:
        """A new symbol, named after the current node's output. Its value will depend on `sources`."""
        stem = next((name for name in self.outputs if name), "extent")
        name = next(name for n in itertools.count() if (name := f"{stem}.{n}") not in self._symbols)
        self._symbols[name] = index.symbol(name, lo, hi)
        self._sources[self._symbols[name]] = sources
        return self._symbols[name]

    def mark(self) -> int:
        return len(self._symbols)

    def symbols_since(self, mark: int) -> set[Expr]:
        return set(itertools.islice(self._symbols.values(), mark, None))

    def limit(self, own: float = math.inf, derived: float = 0) -> float:
        """The bound of the current node's data-dependent extent: its own, unless the options give a tighter one.

        `derived` is what it reaches when other extents are at their bounds, which the bound for all does not cut.
        """
        named = [self.settings.max_extents[name] for name in self.outputs if name in self.settings.max_extents]
        if named or own < scalar.INDEX_LIMIT // 2:
            return min([*named, own])
        declared = [self.declared[name] for name in self.outputs if name in self.declared]
        fixed = [max(map(int, shape)) for shape in declared if shape and all(isinstance(dim, int) for dim in shape)]
        given = self.settings.max_extent or max(fixed, default=0 if derived else math.inf)
        return max(given, derived)

    def extent(self, value: Dim, limited: bool = True) -> Dim:
        """`value` as an extent. One that depends on data becomes a symbol, and is checked against its bounds.

        Without `limited` it is a position or the like, which the options do not bound.
        """
        if not isinstance(value, Expr) or not value.reads:
            return to_dim(in_integers(value) if isinstance(value, Expr) else value)
        if value not in self._extents:
            lo = max(value.lo, 0)
            hi = self.limit(ranged(value).hi, derived_bound(value, self._extents)) if limited else value.hi
            if math.isinf(hi) and self.bounded:
                raise self.unbounded([value], "the output's size")
            self.check(value >= 0, Status.SHAPE, "an extent is negative")
            if not math.isinf(hi):
                which = f" of '{self.outputs[0]}'" if any(self.outputs[:1]) else ""
                self.check(value <= int(hi), Status.BOUND, f"an extent{which} is past its bound of {hi}")
            self._extents[value] = self.symbol(min(lo, hi), hi, [value])
            self.emit(tensor.ExtentOp.of(self._extents[value], value))
        return self._extents[value]

    def check(self, condition: Expr, status: Status, message: str) -> None:
        if condition is not index.TRUE:
            self.emit(tensor.CheckOp.of(condition, status, message))

    def unbounded(self, exprs: Sequence[Expr], what: str) -> NeedsValueError:
        flag = f"--max-extent {self.outputs[0]}=N" if any(self.outputs[:1]) else "--max-extent N"
        return self.needs(exprs, f"{what} has no upper bound", f"bound it with {flag}")

    def needs(self, exprs: Sequence[Expr], message: str, help: str) -> NeedsValueError:
        """The error for something that depends on the values that `exprs` read, or that their symbols come from."""
        exprs = list(exprs)
        for expr in exprs:
            exprs += [each for s in index.symbols([expr]) for each in self._sources.get(s, ()) if each not in exprs]
        sources = [value for load in find(exprs, "load") for value in _ancestors(load.attr, lambda _: True)]
        inputs = tuple(dict.fromkeys(name for v in sources if (name := self.input_names.get(v, _input_name(v)))))
        note = f"it depends on the values of input {', '.join(map(repr, inputs))}" if inputs else ""
        if not inputs and self._costly.intersection(sources):
            cause = LimitError("folding", "computing it from the model's constants")
            note, help = cause.message, cause.help
        error = NeedsValueError(message, note=note, help=help)
        error.inputs = inputs
        return error

    def is_fixed(self, value: SSAValue) -> bool:
        """Whether it is computed from constants alone."""
        return value in self._fixed or isinstance(value.owner, ConstantOp)

    def conceal(self, value: SSAValue) -> None:
        """Makes formulas read it as data, whatever it is computed from."""
        self._fixed.pop(value, None)
        if _is_small(value):
            own = tensor_type(value)
            self._elements[value] = [scalar.load(value, i, own.dtype) for i in np.ndindex(*map(int, own.shape))]

    def array(self, value: SSAValue) -> Any:
        """The array of a value that `is_fixed`."""
        arrays, known = self._interpreter.arrays, len(self._interpreter.arrays)
        try:
            for needed in _ancestors(value, lambda v: v not in arrays):
                if needed not in arrays and isinstance(needed.owner, Operation):
                    self._interpreter.run(needed.owner)
        except RunError as error:
            raise InvalidShapeError(str(error)) from error
        found = arrays[value]
        for each in list(itertools.islice(reversed(arrays), len(arrays) - known)):
            if arrays[each].size > _LARGEST_KEPT:
                del arrays[each]
        return found

    def elements(self, value: SSAValue) -> list[Expr]:
        """Each element of a tensor of fixed shape: a literal, an expression over symbols, or else a load."""
        require_within("list", tensor_type(value).capacity, "a list of extents, axes or the like")
        for needed in _ancestors(value, lambda v: v not in self._elements and self._is_followed(v)):
            if needed not in self._elements and (needed is value or _is_small(needed)):
                self._elements[needed] = self._find_elements(needed)
        return self._elements[value]

    def resolved(self, expr: Expr) -> Expr:
        """`expr` with what is known of the small tensors that it reads."""
        for load in find([expr], "load"):
            if _is_small(load.attr):
                self.elements(load.attr)
        return rewrite([expr], self._resolve)[0]

    def _is_followed(self, value: SSAValue) -> bool:
        op = value.owner
        if not isinstance(op, tensor.ComputeOp) or not _is_small(value) or self.is_fixed(value):
            return False
        counts = [index.size(map(index.extent, axes)) for axes in (op.axes, *(r.args[1:] for r in op.reductions))]
        return all(isinstance(count, int) and count <= SMALL for count in counts)

    def _find_elements(self, value: SSAValue) -> list[Expr]:
        op, own = value.owner, tensor_type(value)
        shape = [int(dim) for dim in own.shape]
        if self.is_fixed(value):
            return [scalar.const(element, own.dtype) for element in self.array(value).ravel().tolist()]
        if isinstance(op, ShapeOp):
            return [scalar.cast(element, own.dtype) for element in op.expressions()]
        found = [scalar.load(value, place, own.dtype) for place in np.ndindex(*shape)]
        if not self._is_followed(value):
            return found
        assert isinstance(op, tensor.ComputeOp)
        write = op.writes[op.results.index(value)]
        if write.attr is not None:
            found = list(self._elements[write.attr])
        for point in _points(op.axes):
            element, *place = substitute(write.args, point)
            position = index.flatten(place, shape)
            if position.op != "const":
                return [scalar.load(value, place, own.dtype) for place in np.ndindex(*shape)]
            found[position.attr] = rewrite([element], self._resolve)[0]
        return found

    def _resolve(self, expr: Expr) -> Expr | None:
        if expr.op == "reduce":
            total = scalar.identity(expr.attr, expr.dtype)
            for point in _points(expr.args[1:]):
                total = scalar.apply(expr.attr, total, rewrite(substitute(expr.args[:1], point), self._resolve)[0])
            return total
        if expr.op != "load" or not all(i.op == "const" for i in expr.args):
            return None
        place = tuple(i.attr for i in scalar.subscripts(expr))
        if expr.attr in self._elements:
            return self._elements[expr.attr][index.flatten(place, tensor_type(expr.attr).shape).attr]
        return None if (array := constant_of(expr.attr)) is None else scalar.const(array[place], expr.dtype)


def _input_name(value: SSAValue) -> str:
    return name_of(value) if isinstance(value.owner, Block) else ""


def _is_small(value: SSAValue) -> bool:
    own = tensor_type(value)
    return own.is_static and own.capacity <= SMALL


def _points(axes: Sequence[Expr]) -> Iterator[dict[Expr, Expr]]:
    for point in np.ndindex(*(int(index.extent(axis)) for axis in axes)):
        yield dict(zip(axes, map(index.lift, point)))


def _ancestors(value: SSAValue, follow: Callable[[SSAValue], bool]) -> Iterator[SSAValue]:
    """`value` and what it is computed from, operands first. It looks behind the values that `follow` accepts."""
    seen: set[SSAValue] = set()
    stack = [(value, False)]
    while stack:
        each, finished = stack.pop()
        if finished:
            yield each
        elif each not in seen:
            seen.add(each)
            stack.append((each, True))
            if isinstance(each.owner, Operation) and follow(each):
                stack += [(operand, False) for op in each.owner.walk() for operand in op.operands]
