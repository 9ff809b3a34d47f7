"""What is known at compile time of the tensors that formulas build."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from xdsl.ir import Operation, SSAValue

from onnx_strata.dialects import index, scalar, tensor
from onnx_strata.dialects.core import ConstantOp, ShapeOp, StrataOp, constant_of
from onnx_strata.dialects.diagnostics import InvalidShapeError, RunError
from onnx_strata.dialects.evaluation_cost import is_affordable
from onnx_strata.dialects.expr import Expr, find, rewrite, substitute
from onnx_strata.dialects.interpreter import Interpreter
from onnx_strata.dialects.limits import require_within
from onnx_strata.dialects.types import tensor_type

SMALL = 64
"""Tensors up to this size are followed element by element, which is what dissolves shape chains."""
_LARGEST_KEPT = 1 << 16
"""An array of more elements is computed again when it is next needed, so that such arrays do not pile up."""


class KnownValues:
    """The arrays of tensors that constants determine, and the elements of small tensors as expressions."""

    def __init__(self) -> None:
        self._fixed: dict[SSAValue, int] = {}
        """The values that are computed from constants alone, each with the size of the largest of those."""
        self.costly: set[SSAValue] = set()
        """Those that would be fixed but for the work that they take. They are read as data."""
        self._elements: dict[SSAValue, list[Expr]] = {}
        self._interpreter = Interpreter()

    def note(self, op: Operation) -> None:
        """Finds out whether a new op's results are fixed."""
        if not isinstance(op, ConstantOp | tensor.ComputeOp | tensor.RoutineOp):
            return
        if not all(map(self.is_fixed, op.operands)) or not all(tensor_type(x).is_static for x in op.results):
            return
        if index.symbols(expr for inner in op.walk() if isinstance(inner, StrataOp) for expr in inner.expressions()):
            return
        stored = max(map(self._stored, op.operands), default=0)
        if is_affordable(op, stored):
            self._fixed.update(dict.fromkeys(op.results, stored))
        else:
            self.costly.update(op.results)

    def _stored(self, value: SSAValue) -> int:
        return self._fixed[value] if (array := constant_of(value)) is None else int(array.size)

    def is_fixed(self, value: SSAValue) -> bool:
        """Whether it is computed from constants alone."""
        return value in self._fixed or isinstance(value.owner, ConstantOp)

    def conceal(self, value: SSAValue) -> None:
        """Makes formulas read it as data, whatever it is computed from."""
        self._fixed.pop(value, None)
        if _is_small(value):
            self._elements[value] = _loads(value)

    def array(self, value: SSAValue) -> Any:
        """The array of a value that `is_fixed`."""
        arrays, known = self._interpreter.arrays, len(self._interpreter.arrays)
        try:
            for needed in ancestors(value, lambda v: v not in arrays):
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
        for needed in ancestors(value, lambda v: v not in self._elements and self._is_followed(v)):
            if needed not in self._elements and (needed is value or _is_small(needed)):
                self._elements[needed] = self._find_elements(needed)
        return self._elements[value]

    def resolved(self, expr: Expr) -> Expr:
        """`expr` with what is known of the small tensors that it reads."""
        for load in find([expr], "load"):
            if _is_small(load.tensor):
                self.elements(load.tensor)
        return rewrite([expr], self._resolve)[0]

    def _is_followed(self, value: SSAValue) -> bool:
        """Whether its formula is short enough to be worked out for each element."""
        op = value.owner
        if not isinstance(op, tensor.ComputeOp) or not _is_small(value) or self.is_fixed(value):
            return False
        counts = [index.size(map(index.extent, axes)) for axes in (op.axes, *(r.args[1:] for r in op.reductions))]
        return all(isinstance(count, int) and count <= SMALL for count in counts)

    def _find_elements(self, value: SSAValue) -> list[Expr]:
        op, own = value.owner, tensor_type(value)
        if self.is_fixed(value):
            return [scalar.const(element, own.dtype) for element in self.array(value).ravel().tolist()]
        if isinstance(op, ShapeOp):
            return [scalar.cast(element, own.dtype) for element in op.expressions()]
        if not self._is_followed(value):
            return _loads(value)
        assert isinstance(op, tensor.ComputeOp)
        write = op.writes[op.results.index(value)]
        found = _loads(value) if write.destination is None else list(self._elements[write.destination])
        for point in _points(op.axes):
            element, *place = substitute(write.args, point)
            position = index.flatten(place, own.shape)
            if position.op != "const":
                return _loads(value)
            found[position.integer] = rewrite([element], self._resolve)[0]
        return found

    def _resolve(self, expr: Expr) -> Expr | None:
        if expr.op == "reduce":
            total = scalar.identity(expr.reducer, expr.dtype)
            for point in _points(expr.args[1:]):
                total = scalar.apply(expr.reducer, total, rewrite(substitute(expr.args[:1], point), self._resolve)[0])
            return total
        if expr.op != "load" or not all(i.op == "const" for i in expr.args):
            return None
        place = tuple(i.integer for i in scalar.subscripts(expr))
        if expr.tensor in self._elements:
            return self._elements[expr.tensor][index.flatten(place, tensor_type(expr.tensor).shape).integer]
        return None if (array := constant_of(expr.tensor)) is None else scalar.const(array[place], expr.dtype)


def _is_small(value: SSAValue) -> bool:
    own = tensor_type(value)
    return own.is_static and own.capacity <= SMALL


def _points(axes: Sequence[Expr]) -> Iterator[dict[Expr, Expr]]:
    for point in np.ndindex(*(int(index.extent(axis)) for axis in axes)):
        yield dict(zip(axes, map(index.lift, point)))


def ancestors(value: SSAValue, follow: Callable[[SSAValue], bool]) -> Iterator[SSAValue]:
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


def _loads(value: SSAValue) -> list[Expr]:
    """The elements of a tensor of fixed shape, where nothing more is known of them."""
    own = tensor_type(value)
    return [scalar.load(value, place, own.dtype) for place in np.ndindex(*map(int, own.shape))]
