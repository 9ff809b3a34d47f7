"""What the author of a pass, an operator's formula or a target imports.

docs/write-a-pass.md, docs/add-an-operator.md, docs/call-your-own-c.md and docs/add-a-target.md describe each name.
"""

from xdsl.dialects.builtin import ModuleOp

from onnx_strata.dialects import dtypes, index, loop, scalar
from onnx_strata.dialects.core import ConstantOp, constant_of, graph_of, label_of, name_of
from onnx_strata.dialects.diagnostics import CompileError
from onnx_strata.dialects.expr import Expr, find, rewrite, substitute
from onnx_strata.dialects.onnx import OnnxOp, is_op, onnx_op
from onnx_strata.dialects.platforms import Platform
from onnx_strata.dialects.settings import Settings
from onnx_strata.dialects.targets import Costs, Matrix, Target, find_target
from onnx_strata.dialects.tensor import ComputeOp
from onnx_strata.dialects.types import TensorType, tensor_type
from onnx_strata.passes.base import Pass, erase, erase_dead, insert_before, replace, replace_results
from onnx_strata.passes.calls.functions import Buffer, CFunction
from onnx_strata.passes.calls.hand_offs import calls, calls_for_tiles
from onnx_strata.passes.formulas.language import (
    Tensor,
    cast,
    clamp,
    compute,
    constant,
    elementwise,
    max_over,
    maximum,
    mean,
    min_over,
    minimum,
    primitive,
    reduce_axes,
    require,
    sum_over,
    where,
)
from onnx_strata.passes.formulas.operands import axis_of, ints
from onnx_strata.passes.formulas.registry import lowers

__all__ = [
    "Buffer",
    "CFunction",
    "CompileError",
    "ComputeOp",
    "ConstantOp",
    "Costs",
    "Expr",
    "Matrix",
    "ModuleOp",
    "OnnxOp",
    "Pass",
    "Platform",
    "Settings",
    "Target",
    "Tensor",
    "TensorType",
    "axis_of",
    "calls",
    "calls_for_tiles",
    "cast",
    "clamp",
    "compute",
    "constant",
    "constant_of",
    "dtypes",
    "elementwise",
    "erase",
    "erase_dead",
    "find",
    "find_target",
    "graph_of",
    "index",
    "insert_before",
    "ints",
    "is_op",
    "label_of",
    "loop",
    "lowers",
    "max_over",
    "maximum",
    "mean",
    "min_over",
    "minimum",
    "name_of",
    "onnx_op",
    "primitive",
    "reduce_axes",
    "replace",
    "replace_results",
    "require",
    "rewrite",
    "scalar",
    "substitute",
    "sum_over",
    "tensor_type",
    "where",
]
