"""Reads a node's operands and attributes, and checks them: at compile time where it can, and else at run time."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from onnx_strata.dialects import scalar
from onnx_strata.dialects.core import ShapeOp, constant_of
from onnx_strata.dialects.diagnostics import CompileError, InvalidShapeError, Status
from onnx_strata.dialects.dtypes import INDEX, DType, from_onnx
from onnx_strata.dialects.expr import Dim, Expr, Operand, to_dim
from onnx_strata.dialects.limits import require_within
from onnx_strata.dialects.types import spell_shape
from onnx_strata.passes.formulas.builder import current
from onnx_strata.passes.formulas.language import Tensor, cast, compute, equal, reduce_over, require, where, within

T = TypeVar("T")
Integers: TypeAlias = Tensor | Sequence[int]
"""An attribute that later opsets take as an operand."""


def require_choice(attribute: str, value: Any, options: Collection[Any]) -> None:
    if value not in options:
        allowed = ", ".join(map(repr, options))
        raise CompileError(f"its attribute {attribute} is {value!r}, and must be one of {allowed}")


def chosen(attribute: str, value: Any, options: Mapping[Any, T]) -> T:
    """What `options` holds for the value of an attribute that is an enumeration."""
    require_choice(attribute, value, options)
    return options[value]


def require_positive(attribute: str, value: float) -> None:
    require(value > 0, f"its attribute {attribute} is {value}, and must be positive")


def required(value: T | None, message: str) -> T:
    """An optional operand or attribute that this node cannot do without."""
    if value is None:
        raise InvalidShapeError(message)
    return value


def require_shape(x: Tensor, shape: Sequence[Dim], role: str) -> None:
    same = scalar.all_of(map(equal, x.shape, shape)) & (x.rank == len(shape))
    require(same, f"{role} is {x}, and must have shape {spell_shape(shape)}")


def require_all(x: Tensor, condition: Callable[[Expr], Expr], message: str, status: Status) -> None:
    """`require` for every element of a tensor."""
    if x.size == 1 and (constant_of(x.value) is not None or isinstance(x.value.owner, ShapeOp)):
        require(condition(x.item()), message, status)
    elif x.size != 0:
        holds = compute((), lambda: reduce_over("and", x.shape, lambda *i: condition(x.at(*i))))
        require(holds.at(), message, status)


def require_all_below(x: Tensor, end: Dim, message: str, status: Status = Status.INDEX) -> None:
    """Every element must be in [0, end)."""
    require_all(x, lambda i: within([cast(i, INDEX)], [end]), message, status)


def require_indices(indices: Tensor, extent: Dim) -> None:
    """For indices that may count from the end."""
    message = f"an index is outside [-{extent}, {extent})"
    require_all(indices, lambda i: (cast(i, INDEX) >= -extent) & (cast(i, INDEX) < extent), message, Status.INDEX)


def item_of(operand: Tensor | float, dtype: DType) -> Expr:
    """One number as `dtype`, from an attribute or from the operand that later opsets take."""
    return cast(operand.item(), dtype) if isinstance(operand, Tensor) else scalar.const(operand, dtype)


def ints(operand: Integers) -> list[int]:
    """Integers that must be known at compile time."""
    listed = operand.array().ravel() if isinstance(operand, Tensor) else operand
    require_within("list", len(listed), "a list of extents, axes or the like")
    return [int(n) for n in listed]


def dims(operand: Integers) -> list[Dim]:
    """Integers as indices, which may depend on symbols or on data. Huge ones saturate, past every extent."""
    if isinstance(operand, Tensor):
        return [to_dim(current().simplified(cast(element, INDEX))) for element in operand.elements()]
    return [max(min(n, scalar.INDEX_LIMIT), -scalar.INDEX_LIMIT) for n in operand]


def axis_of(axis: int, rank: int) -> int:
    """An axis counted from the front."""
    if not -rank <= axis < rank:
        raise InvalidShapeError(f"axis {axis} is outside [{-rank}, {rank - 1}]")
    return axis % rank


def one_axis(axis: Tensor | int, rank: int) -> int:
    """`axis_of`, for an axis that may be an operand."""
    if isinstance(axis, Tensor):
        require(equal(axis.size, 1), f"the axis must be one number, and is {axis}")
        axis = ints(axis)[0]
    return axis_of(axis, rank)


def axes_of(axes: Integers | None, rank: int) -> list[int]:
    """Distinct axes counted from the front. None stands for all."""
    return list(dict.fromkeys(axis_of(axis, rank) for axis in ints(range(rank) if axes is None else axes)))


def wrapped(position: Operand, extent: Dim) -> Expr:
    """An index that counts from the end when it is negative."""
    i = cast(position, INDEX)
    return where(i < 0, i + extent, i)


def stash_dtype(stash_type: int) -> DType:
    """The type that an attribute asks intermediate results to have."""
    stash = from_onnx(stash_type)
    require(stash.is_float, f"its attribute stash_type is {stash}, and must be a floating-point type")
    return stash
