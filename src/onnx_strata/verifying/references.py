"""What compiled C is compared with: ONNX Runtime, or else the interpreter."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Callable, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from xdsl.dialects.builtin import ModuleOp

from onnx_strata.c.storage import from_memory, to_memory
from onnx_strata.dialects import dtypes
from onnx_strata.dialects.core import Node, graph_of
from onnx_strata.dialects.interpreter import Interpreter
from onnx_strata.dialects.settings import Settings
from onnx_strata.passes.onnx.lower_to_tensor import LowerToTensor
from onnx_strata.reading.model_file import ModelFile
from onnx_strata.verifying.evaluator import Evaluator
from onnx_strata.verifying.snapshots import Snapshot

_NOT_IN_NUMPY = re.compile(r"bfloat16|float[468]e|int[24]\)")


class Compiled(NamedTuple):
    """A model's fully lowered IR, and what it was compiled from."""

    module: ModuleOp
    model: ModelFile
    unoptimised: Callable[[], ModuleOp]
    """Imports the model anew, at the `onnx` level."""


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
        # With its external data a model may be past 2 GB, which only its own file can give.
        needs_file = model.data_files and model.positions is None and Path(model.path).suffix == ".onnx"
        source = model.path if needs_file else model.proto.SerializeToString()
        session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # its errors share no narrower base class
        raise UnavailableError(f"ONNX Runtime does not accept the model: {_first_line(error)}") from error

    ports = [*session.get_inputs(), *session.get_outputs()]
    is_narrow = any(_NOT_IN_NUMPY.search(port.type) for port in ports)

    def run(feeds: Mapping[str, Any]) -> list[Any]:
        try:
            if not is_narrow:
                return session.run(None, dict(feeds))
            values = {name: _to_ort(onnxruntime.OrtValue, array) for name, array in feeds.items()}
            return [_from_ort(value) for value in session.run_with_ort_values(None, values)]
        except Exception as error:
            raise UnavailableError(f"ONNX Runtime does not accept the inputs: {_first_line(error)}") from error

    return Reference(f"ONNX Runtime {onnxruntime.__version__}", run)


def _to_ort(value_class: Any, array: Any) -> Any:
    """ONNX Runtime converts only NumPy's own types, so the others cross as bytes."""
    if not isinstance(array, np.ndarray) or (dtype := dtypes.from_numpy(array.dtype)) is dtypes.STRING:
        raise ValueError("beside a narrow type, it takes only tensors of numbers")
    value, data = value_class.ortvalue_from_shape_and_type(list(array.shape), dtype.onnx), to_memory(array, dtype, 0)
    if data.size != value.tensor_size_in_bytes():
        raise ValueError(f"it stores {dtype} in another way")
    ctypes.memmove(value.data_ptr(), data.tobytes(), data.size)
    return value


def _from_ort(value: Any) -> Any:
    if not value.is_tensor():
        raise ValueError("beside a narrow type, it gives only tensors")
    if not _NOT_IN_NUMPY.search(value.data_type()):
        return value.numpy().copy()
    data = np.frombuffer(ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes()), np.uint8)
    return from_memory(data, dtypes.from_onnx(value.element_type()), value.shape(), 0)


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
    copy = deepcopy(model.proto)
    outputs = {value.name for value in copy.graph.output}
    inner = [name for node in copy.graph.node for name in node.output if name and name not in outputs]
    copy.graph.output.extend(onnx.ValueInfoProto(name=name) for name in inner)
    arrays = onnx_runtime(ModelFile(copy)).run(feeds)
    return _snapshot(model, dict(zip((value.name for value in copy.graph.output), arrays)))


def formula_values(model: ModelFile, feeds: Mapping[str, Any], settings: Settings) -> Snapshot:
    """Every node's outputs, as its formula computes them."""
    evaluator = Evaluator(model.proto, max_string=settings.max_string, max_sequence=settings.max_sequence)
    return _snapshot(model, evaluator.intermediates(feeds))


def _snapshot(model: ModelFile, values: Mapping[str, Any]) -> Snapshot:
    graph = model.proto.graph
    snapshot = Snapshot({value.name: values[value.name] for value in graph.output})
    for position, node in zip(model.positions or range(len(graph.node)), graph.node):
        for name in filter(values.__contains__, node.output):
            snapshot.add(name, values[name], [Node(str(position), node.op_type, node.name)])
    return snapshot
