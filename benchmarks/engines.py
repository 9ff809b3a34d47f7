"""Loads a model into each peer. A peer is imported only then, so that the cost of importing it can be measured."""

import os
import sys


def runtime_session(model, optimise, threads=1):
    """ONNX Runtime, for a path or a ModelProto."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads, options.log_severity_level = threads, 1, 3
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = str(model) if isinstance(model, str | os.PathLike) else model.SerializeToString()
    return onnxruntime.InferenceSession(source, options)


def _onnx_runtime(file, feeds, threads=1):
    session = runtime_session(file, optimise=True, threads=threads)
    return lambda: session.run(None, feeds)


def _openvino(file, feeds, threads=1):
    sys.modules["openvino_telemetry"] = None  # or importing it reports to its makers
    from openvino import Core

    core = Core()
    model = core.read_model(file)
    model.reshape({name: list(array.shape) for name, array in feeds.items()})
    options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads, "NUM_STREAMS": 1}
    request = core.compile_model(model, "CPU", options | {"ENABLE_CPU_PINNING": False}).create_infer_request()
    return lambda: request.infer(feeds, share_inputs=True, share_outputs=True)


PEERS = {"ONNX Runtime": _onnx_runtime, "OpenVINO": _openvino}
"""Each takes a model's file and its inputs, and returns a function that runs it once."""
