"""onnx-strata compiles ONNX models to plain C.

The names in `__all__` are the public API, with the modules that docs/python.md lists. All else is internal.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onnx_strata.dialects.diagnostics import CompileError, MismatchError, RunError, Status
    from onnx_strata.dialects.limits import use_limits
    from onnx_strata.driver.program import Program, compile
    from onnx_strata.export.graph_builder import GraphBuilder
    from onnx_strata.running.session import Session
    from onnx_strata.verifying.evaluator import Evaluator

__all__ = [
    "CompileError",
    "Evaluator",
    "GraphBuilder",
    "MismatchError",
    "Program",
    "RunError",
    "Session",
    "Status",
    "compile",
    "use_limits",
]

_HOMES = {
    "CompileError": "dialects.diagnostics",
    "MismatchError": "dialects.diagnostics",
    "RunError": "dialects.diagnostics",
    "Status": "dialects.diagnostics",
    "use_limits": "dialects.limits",
    "Evaluator": "verifying.evaluator",
    "GraphBuilder": "export.graph_builder",
    "Program": "driver.program",
    "compile": "driver.program",
    "Session": "running.session",
}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that asking for `--help` stays quick."""
    if name not in _HOMES:
        raise AttributeError(f"module 'onnx_strata' has no attribute '{name}'")
    return getattr(importlib.import_module(f"onnx_strata.{_HOMES[name]}"), name)
