"""Values of any type, to and from the tensors that hold them."""

from __future__ import annotations

from collections.abc import Sequence

from onnx_strata.dialects.types import ValueType
from onnx_strata.passes.formulas.builder import Builder
from onnx_strata.passes.formulas.language import Tensor
from onnx_strata.passes.formulas.tracer import Value


def assemble(value_type: ValueType, parts: Sequence[Tensor]) -> Value:
    """The value of this type that the tensors hold."""
    return parts[0]


def argument(builder: Builder, value_type: ValueType, name: str = "") -> Value:
    """A value of this type, held in new arguments of the builder's block. `name` is the graph input that it is."""
    values = [builder.block.insert_arg(part, len(builder.block.args)) for part in value_type.parts().values()]
    builder.input_names.update(dict.fromkeys(values, name))
    return assemble(value_type, [Tensor(value) for value in values])
