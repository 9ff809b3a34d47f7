"""Loads a model into each peer. A peer is imported only then, so that the cost of importing it can be measured."""

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path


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


def _xnnpack(file, feeds, threads=1):
    """LiteRT runs `model.tflite`, the original of the model, with XNNPACK."""
    if not (original := Path(file).with_suffix(".tflite")).exists():
        return None
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(original), num_threads=threads)
    interpreter.allocate_tensors()
    inputs = [
        (each["index"], x.reshape(each["shape"])) for each, x in zip(interpreter.get_input_details(), feeds.values())
    ]
    outputs = [each["index"] for each in interpreter.get_output_details()]

    def run():
        for number, x in inputs:
            interpreter.set_tensor(number, x)
        interpreter.invoke()
        return [interpreter.get_tensor(number) for number in outputs]

    return run


def _ncnn(file, feeds, threads=1):
    """pnnx converts models with one float input. A conversion that fails, or gives other results, is left out."""
    import ncnn
    import numpy as np

    (x, *others), net = feeds.values(), ncnn.Net()
    if others or x.dtype != np.float32 or x.shape[0] != 1:
        return None
    net.opt.num_threads = threads
    net.opt.use_fp16_storage = net.opt.use_fp16_packed = net.opt.use_fp16_arithmetic = net.opt.use_bf16_storage = False
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(file, Path(folder, "model.onnx"))
        pnnx = Path(importlib.util.find_spec("pnnx").origin).with_name("pnnx")
        command = [pnnx, "model.onnx", f"inputshape=[{','.join(map(str, x.shape))}]", "fp16=0"]
        if subprocess.run(command, cwd=folder, capture_output=True).returncode:
            return None
        if net.load_param(f"{folder}/model.ncnn.param") or net.load_model(f"{folder}/model.ncnn.bin"):
            return None
    given = ncnn.Mat(x[0]).clone()

    def run():
        with net.create_extractor() as extractor:
            extractor.input("in0", given)
            return np.array(extractor.extract("out0")[1]).ravel()

    ours, expected = run(), runtime_session(file, optimise=False).run(None, feeds)[0].ravel()
    return (
        run if ours.shape == expected.shape and np.allclose(ours, expected, atol=1e-3 * abs(expected).max()) else None
    )


PEERS = {"ONNX Runtime": _onnx_runtime, "OpenVINO": _openvino, "XNNPACK": _xnnpack, "ncnn": _ncnn}
"""Each takes a model's file and its inputs, and returns a function that runs it once, or None if it cannot."""
