"""Reads a node as x * scale + shift, with constant scale and shift."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from xdsl.ir import Block, Operation, SSAValue

from onnx_strata.dialects.core import ConstantOp, constant_of
from onnx_strata.dialects.dtypes import F32, F64
from onnx_strata.dialects.onnx import OnnxOp, is_op
from onnx_strata.dialects.types import TensorType, tensor_type
from onnx_strata.passes.base import insert_before


class Affine(NamedTuple):
    """The arrays are float64, and broadcast against `source` without enlarging it."""

    source: SSAValue
    scale: Any
    shift: Any


def is_ordinary(*arrays: Any) -> bool:
    """Whether all elements are zero, or far from where float32 overflows or loses precision."""
    return all(((a == 0) | ((abs(a) > 1e-18) & (abs(a) < 1e18))).all() for a in arrays)


def is_exact_sum(a: Any, b: Any, like: SSAValue) -> bool:
    """Whether the element type of `like` holds a + b."""
    total = np.asarray(a + b, tensor_type(like).dtype.numpy).astype(np.float64)
    return bool(((total - a == b) & (total - b == a)).all())


def as_affine(op: Operation | Block) -> Affine | None:
    """For an Add, Sub, Mul, Div or BatchNormalization of floats in which one operand is no constant."""
    if not isinstance(op, OnnxOp) or len(op.results) != 1 or "broadcast" in op.written:
        return None
    own, arrays = op.results[0].type, [constant_of(operand) for operand in op.operands]
    if not isinstance(own, TensorType) or own.dtype not in (F32, F64):
        return None
    variable = [position for position, array in enumerate(arrays) if array is None]
    if len(variable) != 1 or (source := op.operands[variable[0]]).type != own:
        return None
    constants = [array.astype(np.float64) for array in arrays if array is not None]
    one, nothing = np.ones(()), np.zeros(())
    with np.errstate(all="ignore"):
        if is_op(op, "Add", "Sub"):
            signs = {("Sub", 0): (1, -1), ("Sub", 1): (-1, 1)}.get((op.op_type, variable[0]), (1, 1))
            found = Affine(source, signs[0] * one, signs[1] * constants[0])
        elif is_op(op, "Mul") or (is_op(op, "Div") and variable == [0]):
            found = Affine(source, constants[0] if op.op_type == "Mul" else 1 / constants[0], nothing)
        elif is_op(op, "BatchNormalization") and variable == [0] and _infers(op, constants):
            gain, bias, mean, variance = (c.reshape(-1, *[1] * (len(own.shape) - 2)) for c in constants)
            scale = gain / np.sqrt(variance + op.attr("epsilon", float(np.float32(1e-5))))
            found = Affine(source, scale, bias - mean * scale)
        else:
            return None
    return found if is_ordinary(found.scale, found.shift) else None


def _infers(norm: OnnxOp, constants: list[Any]) -> bool:
    """Whether a BatchNormalization uses its stored statistics, and has one of each per channel."""
    training = norm.attr("training_mode", 0) or (norm.opset() < 7 and not norm.attr("is_test", 0))
    return not training and all(constant.ndim == 1 for constant in constants)


def constant_before(anchor: Operation, array: Any, like: SSAValue) -> SSAValue:
    """A new constant with the element type of `like`."""
    insert_before(anchor, constant := ConstantOp(np.asarray(array, tensor_type(like).dtype.numpy)))
    return constant.result
