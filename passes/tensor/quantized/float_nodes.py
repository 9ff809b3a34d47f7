"""Which nodes of a quantised model compute in floats. They are noted before fusion mixes them with the others."""

from __future__ import annotations

from collections.abc import Iterator

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from onnx_strata.dialects.core import ConstantOp, StrataOp, module_entry, set_module_entry
from onnx_strata.dialects.expr import find
from onnx_strata.dialects.tensor import ComputeOp
from onnx_strata.dialects.types import TensorType
from onnx_strata.passes.tensor.quantized.linear import is_narrow

KEY = "strata.float_nodes"


def _on_data(module: ModuleOp) -> Iterator[tuple[StrataOp, list[SSAValue]]]:
    """Each op that is no constant, with those of its operands and results that are none."""
    fixed: set[SSAValue] = set()
    for op in module.walk():
        if isinstance(op, ConstantOp | ComputeOp) and fixed.issuperset(op.operands):
            fixed.update(op.results)
        elif isinstance(op, StrataOp) and op.results and not op.regions:
            yield op, [value for value in (*op.operands, *op.results) if value not in fixed]


def quantizes(module: ModuleOp) -> bool:
    """Whether it rounds an activation to a narrow integer."""
    return any(isinstance(op, ComputeOp) and is_quantization(op) for op, _ in _on_data(module))


def is_quantization(op: ComputeOp) -> bool:
    """Whether one op both rounds and narrows, as QuantizeLinear does. A model's own Round and Cast are two."""
    return any(is_narrow(write.dtype) and find([write], "round") for write in op.held_writes)


def record_float_nodes(module: ModuleOp) -> None:
    labels: dict[str, str] = {}
    for op, values in _on_data(module):
        if any(isinstance(value.type, TensorType) and value.type.dtype.is_float for value in values):
            labels |= {node.index: node.label() for node in op.nodes}
    if labels:
        set_module_entry(module, KEY, labels)


def float_nodes(module: ModuleOp) -> tuple[str, ...]:
    return tuple(module_entry(module, KEY).values())
