"""What compiled C is compared with: ONNX Runtime, or else the interpreter."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import onnx
from google.protobuf.message import EncodeError
from xdsl.dialects.builtin import ModuleOp

from onnx_strata.dialects.core import Node, graph_of
from onnx_strata.dialects.interpreter import Interpreter
from onnx_strata.dialects.settings import Settings
from onnx_strata.passes.onnx.lower_to_tensor import LowerToTensor
from onnx_strata.reading.model_file import ModelFile
from onnx_strata.verifying.evaluator import Evaluator
from onnx_strata.verifying.ort_process import OrtProcess, Source, UnavailableError
from onnx_strata.verifying.snapshots import Snapshot
from onnx_strata.verifying.unsigned_products import with_unsigned_products


class Compiled(NamedTuple):
    """A model's fully lowered IR, and what it was compiled from."""

    module: ModuleOp
    model: ModelFile
    unoptimised: Callable[[], ModuleOp]
    """Imports the model anew, at the `onnx` level."""


class Reference(NamedTuple):
    name: str
    run: Callable[[Mapping[str, Any]], list[Any]]


def onnx_runtime(model: ModelFile, process: OrtProcess | None = None) -> Reference:
    """References that share a `process` save the time that it takes to start."""
    process, proto, data_folder = process or OrtProcess(), model.proto, ""
    # With its external data a model may be past 2 GB, which cannot be serialised.
    if model.data_files and model.positions is None and Path(model.path).suffix == ".onnx":
        proto, data_folder = onnx.load(model.path, load_external_data=False), str(Path(model.path).absolute().parent)
    try:
        source = Source(with_unsigned_products(proto).SerializeToString(), data_folder)
    except (ValueError, EncodeError) as error:
        raise UnavailableError("ONNX Runtime cannot be given a changed model of over 2 GB") from error
    return Reference(f"ONNX Runtime {process.load(source)}", partial(process.run, source))


def interpreter(module: ModuleOp) -> Reference:
    """The formulas of an `onnx`-level module, with no optimisation. The module is lowered in place."""
    LowerToTensor().run(module)
    graph = graph_of(module)

    def run(feeds: Mapping[str, Any]) -> list[Any]:
        return Interpreter(checked=True).run_graph(graph, feeds)

    return Reference("the interpreter on the unoptimised model, which checks the passes but not the formulas", run)


def onnx_runtime_values(model: ModelFile, feeds: Mapping[str, Any], process: OrtProcess | None = None) -> Snapshot:
    """Every node's outputs, as ONNX Runtime computes them."""
    copy = deepcopy(model.proto)
    outputs = {value.name for value in copy.graph.output}
    inner = [name for node in copy.graph.node for name in node.output if name and name not in outputs]
    copy.graph.output.extend(onnx.ValueInfoProto(name=name) for name in inner)
    arrays = onnx_runtime(ModelFile(copy), process).run(feeds)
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
