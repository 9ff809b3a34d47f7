"""The type of a value that comes by several paths: the branches of an If, or the runs of a loop."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable
from functools import reduce
from typing import Any

from xdsl.ir import Block

from onnx_strata.dialects import index
from onnx_strata.dialects.diagnostics import CompileError, Status
from onnx_strata.dialects.dtypes import I64
from onnx_strata.dialects.expr import Dim, Expr
from onnx_strata.dialects.types import MapType, OptionalType, SequenceType, TensorType, ValueType, varying
from onnx_strata.passes.formulas.builder import current
from onnx_strata.passes.formulas.containers import Listed, Optional, Sequence, join_elements
from onnx_strata.passes.formulas.language import Tensor, Value, full, require

NewExtent = Callable[[Expr, Expr], Dim]
"""Gives the extent that stands for two that differ."""


def is_local(dim: Dim, inner: Container[Expr]) -> bool:
    return any(symbol in inner for symbol in index.symbols([dim]))


def content_type(own: Any) -> Any:
    """An optional's type as that of the sequence that holds it."""
    return SequenceType.of(own.element, 1) if isinstance(own.element, TensorType) else own.element


def join(a: Any, b: Any, inner: Container[Expr], new: NewExtent) -> ValueType:
    """A type for both. The symbols in `inner` have no value outside their own path."""
    if isinstance(a, OptionalType) or isinstance(b, OptionalType):
        both = [own if isinstance(own, OptionalType) else OptionalType(own) for own in (a, b)]
        if type(both[0].element) is type(both[1].element):
            content: Any = join(content_type(both[0]), content_type(both[1]), inner, new)
            return OptionalType(content.element if isinstance(both[0].element, TensorType) else content)
    elif isinstance(a, SequenceType) and isinstance(b, SequenceType):
        element = reduce(join_elements, [own.element for own in (a, b) if own.capacity] or [a.element])
        shape = [varying(n.lo, n.hi) if is_local(n, inner) else n for n in map(index.lift, element.shape)]
        return SequenceType.of(TensorType.of(element.dtype, shape), max(a.capacity, b.capacity))
    elif isinstance(a, MapType) and isinstance(b, MapType) and a.keys == b.keys:
        values: Any = join(a.element, b.element, inner, new)
        return MapType.of(values, a.keys)
    elif isinstance(a, TensorType) and isinstance(b, TensorType) and (a.dtype, len(a.shape)) == (b.dtype, len(b.shape)):
        pairs = zip(map(index.lift, a.shape), map(index.lift, b.shape))
        return TensorType.of(a.dtype, [m if m is n and not is_local(m, inner) else new(m, n) for m, n in pairs])
    raise mismatch(a, b)


def mismatch(a: ValueType, b: ValueType) -> CompileError:
    return CompileError(
        f"one value is {a} on one path and {b} on another, and its type and rank must be known at compile time",
        help="fix what decides the path, with --dim or --input-shape, or as a constant of the model",
    )


def part_types(types: Iterable[ValueType]) -> list[TensorType]:
    return [part for own in types for part in own.parts().values()]


def returned_parts(block: Block, values: Iterable[Value], types: Iterable[Any]) -> list[Tensor]:
    """The tensors that a block returns, for its values to have these types."""
    with current().inside(block):
        return [part for value, own in zip(values, types, strict=True) for part in conformed(value, own)]


def conformed(value: Value, own: Any) -> list[Tensor]:
    """The tensors that hold the value as one of the joined type."""
    if isinstance(own, OptionalType):
        if isinstance(value, Tensor):
            value = Optional(Listed([value], value.dtype))
        elif isinstance(value, Sequence):
            value = Optional(value, full((), 1, I64))
        return conformed(value.content, content_type(own)) + ([] if value.flag is None else [value.flag])
    extents = value.type.dims if not isinstance(value, Listed) or value.items else ()
    for actual, bound in zip(extents, map(index.largest, own.dims)):
        if index.largest(actual) > bound:
            if isinstance(value, Sequence):
                raise CompileError(f"the tensors of a sequence grow from run to run, past {own}")
            require(actual <= bound, f"an extent is past its bound of {bound}{current().origin(bound)}", Status.BOUND)
    return value.packed(own).parts() if isinstance(own, SequenceType) else value.parts()
