"""Operators that draw random numbers."""

from __future__ import annotations

from onnx_strata.dialects.diagnostics import CompileError
from onnx_strata.dialects.dtypes import BOOL
from onnx_strata.passes.formulas.language import Tensor, full
from onnx_strata.passes.formulas.registry import lowers


@lowers("Dropout", since=7)
def dropout(x: Tensor, ratio: Tensor | float | None, training: Tensor | None, *, seed: int, opset: int) -> list[Tensor]:
    if training is not None and training.array().any():
        raise CompileError("training mode is not supported", help="export the model for inference")
    return [x, full(x.shape, 1, BOOL if opset >= 10 else x.dtype)]
