"""What compiled C is compared with: ONNX Runtime, or else the interpreter."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from xdsl.dialects.builtin import ModuleOp

from onnx_strata.dialects.core import Node, graph_of
from onnx_strata.dialects.interpreter import Interpreter
from onnx_strata.evaluator import Evaluator
from onnx_strata.model_file import ModelFile
from onnx_strata.passes.formulas.sampling import RANDOM_OPERATORS
from onnx_strata.passes.onnx.lower_to_tensor import LowerToTensor
from onnx_strata.snapshots import Snapshot


class Reference(NamedTuple):
    name: str
    run: Callable[[Mapping[str, Any]], list[Any]]


class UnavailableError(Exception):
    """A reference cannot run this model, or these inputs."""


def onnx_runtime(model: ModelFile) -> Reference:
    if any(node.op_type in RANDOM_OPERATORS for node in model.proto.graph.node):
        raise UnavailableError("ONNX Runtime draws other random numbers")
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
        return Interpreter().run_graph(graph, feeds)

    return Reference("the interpreter on the unoptimised model, which checks the passes but not the formulas", run)


def onnx_runtime_values(model: ModelFile, feeds: Mapping[str, Any]) -> Snapshot:
    """Every node's outputs, as ONNX Runtime computes them."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model.proto)
    outputs = {value.name for value in copy.graph.output}
    inner = [name for node in copy.graph.node for name in node.output if name and name not in outputs]
    copy.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, inner))
    arrays = onnx_runtime(ModelFile(copy, "", "")).run(feeds)
    return _snapshot(model, dict(zip((value.name for value in copy.graph.output), arrays)))


def formula_values(model: ModelFile, feeds: Mapping[str, Any]) -> Snapshot:
    """Every node's outputs, as its formula computes them."""
    return _snapshot(model, Evaluator(model.proto).intermediates(feeds))


def _snapshot(model: ModelFile, values: Mapping[str, Any]) -> Snapshot:
    graph = model.proto.graph
    tensors = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
    snapshot = Snapshot({value.name: values[value.name] for value in graph.output})
    for position, node in enumerate(graph.node):
        for name in filter(tensors.__contains__, node.output):
            snapshot.add(name, tensors[name], [Node(str(position), node.op_type, node.name)])
    return snapshot
