"""Evaluates expressions with NumPy, over all points of their axes at once."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from onnx_strata.dialects import index, scalar
from onnx_strata.dialects.diagnostics import CompileError
from onnx_strata.dialects.expr import Expr, walk
from onnx_strata.dialects.primitives import PRIMITIVES, REDUCERS, convert

_LARGEST_GRID = 1 << 25
"""A reduction over more points than this runs one step of its first axis at a time."""


class OutOfRangeError(CompileError):
    """An access leaves its tensor. That is the fault of a formula or a pass, since a model's indices are checked."""


class Evaluator:
    """`values` gives symbols and variables their values, and `buffer` finds the array that a load reads.

    If it is `checked`, an access that is out of range is an error. NumPy would count a negative index from the end.
    """

    def __init__(self, values: Mapping[Expr, Any], buffer: Callable[[Any], Any], checked: bool = False) -> None:
        self._values = values
        self._buffer = buffer
        self._checked = checked

    def number(self, expr: int | Expr) -> int:
        return expr if isinstance(expr, int) else int(self([expr])[0])

    def over(self, axes: Sequence[Expr]) -> tuple[Evaluator, tuple[int, ...]]:
        """An evaluator whose results have one more trailing dimension per axis, and these axes' extents."""
        shape = tuple(max(self.number(index.extent(axis)), 0) for axis in axes)
        values = {
            key: np.reshape(v, np.shape(v) + (1,) * len(axes)) if np.ndim(v) else v for key, v in self._values.items()
        }
        return Evaluator(values | dict(zip(axes, np.indices(shape, sparse=True))), self._buffer, self._checked), shape

    def check_range(self, access: Expr, indices: Sequence[Any], shape: Sequence[int], mask: Any = True) -> None:
        if not self._checked or not all(map(np.size, self._values.values())):  # an empty axis leaves no access
            return
        for axis, (position, extent) in enumerate(zip(indices, shape)):
            if (outside := (position < 0) | (position >= extent)).any() and (outside := outside & mask).any():
                found = np.broadcast_to(position, outside.shape)[outside][0]
                raise OutOfRangeError(
                    f"a {access.op} is out of range: index '{scalar.subscripts(access)[axis]}' is {found} "
                    f"along axis {axis} of shape {list(shape)}"
                )

    def __call__(self, roots: Sequence[Expr]) -> list[Any]:
        leaves = ("reduce", "var", "symbol")
        nodes = list(walk(roots, lambda expr: expr.op not in leaves))
        uses = Counter(arg for expr in nodes for arg in expr.args) + Counter(roots)
        done: dict[Expr, Any] = {}

        def take(expr: Expr) -> Any:
            if expr not in done:
                done[expr] = self._reduce(expr) if expr.op == "reduce" else np.asarray(self._values[expr])
            uses[expr] -= 1
            return done[expr] if uses[expr] else done.pop(expr)

        with np.errstate(all="ignore"):
            for expr in nodes:
                done[expr] = np.asarray(self._apply(expr, [take(arg) for arg in expr.args]), expr.dtype.numpy)
            return [take(root) for root in roots]

    def _apply(self, expr: Expr, args: list[Any]) -> Any:
        match expr.op:
            case "const":
                return expr.value
            case "poly":
                return sum(
                    math.prod((args[place] for place in places), start=factor) for factor, places in expr.monomials
                )
            case "floordiv":
                return args[0] // args[1]
            case "mod":
                return np.where(args[1] == 0, args[0], args[0] % args[1])
            case "nonneg":
                return args[0] >= 0
            case "zero":
                return args[0] == 0
            case "select":
                return np.where(*args)
            case "cast":
                return convert(args[0], expr.args[0].dtype, expr.dtype)
            case "bitcast":
                return args[0].view(expr.dtype.numpy)
            case "load":
                return self._load(expr, args[:-1], args[-1])
        return PRIMITIVES[expr.op].evaluate(*args)

    def _load(self, expr: Expr, indices: list[Any], mask: Any) -> Any:
        array = self._buffer(expr.memory)
        self.check_range(expr, indices, array.shape, mask)
        nothing = np.asarray(scalar.zero(expr.dtype).value, array.dtype)
        if expr.args[-1] is index.TRUE and array.size:
            return array[tuple(indices)]
        if not array.size:
            return np.broadcast_to(nothing, np.broadcast_shapes(*map(np.shape, indices)))
        return np.where(mask, array[tuple(np.clip(i, 0, n - 1) for i, n in zip(indices, array.shape))], nothing)

    def _reduce(self, total: Expr) -> Any:
        body, *axes = total.args
        outer = np.broadcast_shapes(*(np.shape(self._values[v]) for v in body.vars if v not in axes))
        inner, shape = self.over(axes)
        start = np.asarray(scalar.identity(total.reducer, total.dtype).value, total.dtype.numpy)
        if (factors := factors_of(total)) is not None and math.prod(outer + shape):
            return inner._contract(factors, outer + shape, len(axes))
        if math.prod(outer + shape) > _LARGEST_GRID and math.prod(outer) > 1:
            rest = scalar.reduction(total.reducer, axes[1:], body)
            for step in range(shape[0]):
                evaluate = Evaluator({**self._values, axes[0]: step}, self._buffer, self._checked)
                start = REDUCERS[total.reducer](start, evaluate([rest])[0])
            return start
        grid = np.broadcast_to(inner([body])[0], outer + shape)
        return np.asarray(REDUCERS[total.reducer].reduce(grid, tuple(range(-len(axes), 0)), start.dtype, initial=start))

    def _contract(self, factors: Sequence[Expr], grid: tuple[int, ...], reduced: int) -> Any:
        """A sum of products, without the array of all the products."""
        a, b, guard = self(factors)
        if not guard.all():
            if np.broadcast(a, guard).size > np.broadcast(b, guard).size:
                a, b = b, a
            if not np.isfinite(b).all():  # a term that is left out must not turn into 0 * inf
                return np.broadcast_to(np.where(guard, a * b, 0), grid).sum(tuple(range(-reduced, 0)), a.dtype)
            a = np.where(guard, a, 0)
        # einsum must meet every axis of the grid in some factor.
        not_in_b = tuple(n if m == 1 else 1 for n, m in zip(grid, _padded(b, grid)))
        a = np.broadcast_to(a, np.broadcast_shapes(a.shape, not_in_b))
        operands: list[Any] = []
        for factor in (a, b):
            operands += [factor.squeeze(), [d for d, n in enumerate(_padded(factor, grid)) if n != 1]]
        kept = grid[: len(grid) - reduced]
        return np.einsum(*operands, [d for d, n in enumerate(kept) if n != 1], optimize=True).reshape(kept)


def _padded(array: Any, grid: tuple[int, ...]) -> tuple[int, ...]:
    return (1,) * (len(grid) - array.ndim) + array.shape


def factors_of(total: Expr) -> tuple[Expr, Expr, Expr] | None:
    """(a, b, guard), if `total` sums a * b where guard holds."""
    guard, term = scalar.guarded_term(total)
    return (*term.args, guard) if total.reducer == "add" and term.op == "mul" else None  # type: ignore[return-value]
