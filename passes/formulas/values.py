"""Values of any type, to and from the tensors that hold them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from onnx_strata.dialects import index, scalar
from onnx_strata.dialects.diagnostics import Status
from onnx_strata.dialects.dtypes import I64, INDEX
from onnx_strata.dialects.expr import Expr
from onnx_strata.dialects.types import MapType, OptionalType, SequenceType, TensorType, ValueType, varying, with_shape
from onnx_strata.passes.formulas.builder import Builder
from onnx_strata.passes.formulas.containers import Map, Optional, Packed
from onnx_strata.passes.formulas.language import Tensor, Value, cast, compute, equal, reduce_over, require, where


def assemble(value_type: Any, parts: Iterator[Tensor]) -> Value:
    """The value of this type that the next tensors hold."""
    if isinstance(value_type, SequenceType):
        return Packed(value_type, next(parts), next(parts), next(parts))
    if isinstance(value_type, OptionalType):
        if isinstance(value_type.element, TensorType):
            return Optional(assemble(SequenceType.of(value_type.element, 1), parts))
        return Optional(assemble(value_type.element, parts), next(parts))
    return Map(next(parts), value_type.keys) if isinstance(value_type, MapType) else next(parts)


def argument(builder: Builder, value_type: ValueType, name: str = "") -> Value:
    """A value of this type, held in new arguments of the builder's block. `name` is the graph input that it is."""
    if name and isinstance(value_type, SequenceType | OptionalType):  # each of a caller's tensors has its own shape
        value_type = with_shape(value_type, [varying(n.lo, n.hi) for n in map(index.lift, value_type.dims)])
    values = [builder.block.insert_arg(part, len(builder.block.args)) for part in value_type.parts().values()]
    builder.input_names.update(dict.fromkeys(values, name))
    return assemble(value_type, map(Tensor, values))


def received(value: Value, name: str) -> Value:
    """A caller's sequence, checked against its type, and read no further than its tensors reach."""
    if isinstance(value, Optional):
        content: Any = value.content
        if value.flag is not None:  # the count of an absent sequence means nothing
            length = compute((), lambda: where(value.present, content.length.at(), 0))
            content = Packed(content.type, content.data, content.shapes, length)
        return Optional(received(content, name), value.flag)
    if not isinstance(value, Packed):
        return value

    def fits(k: Expr) -> Expr:
        pairs = [(value.shapes[k, d], n) for d, n in enumerate(map(index.lift, value.element.shape))]
        return scalar.all_of((given >= n.lo) & (given <= n.hi) for given, n in pairs) | (k >= value.count)

    valid = compute((), lambda: reduce_over("and", value.type.capacity, fits)).at()
    counted = equal(value.length.at(), cast(cast(value.count, INDEX), I64))
    require(valid & counted, f"input '{name}' is no {value.type}", Status.INPUT_SHAPE)
    used = value.offset(value.count)
    data = compute(value.data.shape, lambda i: where(i < used, value.data.at(i), scalar.zero(value.data.dtype)))
    return Packed(value.type, data, value.shapes, value.length)
