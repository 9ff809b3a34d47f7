"""What compiled C is compared with: ONNX Runtime, or else the interpreter."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from xdsl.dialects.builtin import ModuleOp

from onnx_strata.dialects.core import graph_of
from onnx_strata.dialects.interpreter import Interpreter
from onnx_strata.model_file import ModelFile
from onnx_strata.passes.onnx.lower_to_tensor import LowerToTensor


class Reference(NamedTuple):
    name: str
    run: Callable[[Mapping[str, Any]], list[Any]]


class UnavailableError(Exception):
    """A reference cannot run this model, or these inputs."""


def onnx_runtime(model: ModelFile) -> Reference:
    try:
        import onnxruntime
    except ImportError as error:
        raise UnavailableError("ONNX Runtime is not installed") from error
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    try:
        source = model.path if Path(model.path).suffix == ".onnx" else model.proto.SerializeToString()
        session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # its errors share no narrower base class
        raise UnavailableError(f"ONNX Runtime does not accept the model: {_first_line(error)}") from error

    def run(feeds: Mapping[str, Any]) -> list[Any]:
        try:
            return session.run(None, dict(feeds))
        except Exception as error:
            raise UnavailableError(f"ONNX Runtime does not accept the inputs: {_first_line(error)}") from error

    return Reference(f"ONNX Runtime {onnxruntime.__version__}", run)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][-200:]


def interpreter(module: ModuleOp) -> Reference:
    """The formulas of an `onnx`-level module, with no optimisation. The module is lowered in place."""
    LowerToTensor().run(module)
    graph = graph_of(module)

    def run(feeds: Mapping[str, Any]) -> list[Any]:
        return Interpreter().run_graph(graph.block, [feeds[name] for name in graph.input_names])

    return Reference("the interpreter on the unoptimised model, which checks the passes but not the formulas", run)
