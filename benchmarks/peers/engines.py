"""Loads a model into each side. As a script, it measures what one side's first result costs in a fresh process.

python benchmarks/peers/engines.py SIDE FILE INPUTS.npz [BYTES ...]
"""

import ctypes
import os
import re
import sys
import time
from pathlib import Path

import numpy as np


def onnx_runtime(file, feeds, threads=1):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads, options.log_severity_level = threads, 1, 3
    session = onnxruntime.InferenceSession(str(file), options)
    return lambda: session.run(None, feeds)


def openvino(file, feeds, threads=1):
    sys.modules["openvino_telemetry"] = None  # or importing it reports to its makers
    from openvino import Core

    core = Core()
    model = core.read_model(file)
    model.reshape({name: list(array.shape) for name, array in feeds.items()})
    options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads, "NUM_STREAMS": 1}
    request = core.compile_model(model, "CPU", options | {"ENABLE_CPU_PINNING": False}).create_infer_request()
    return lambda: request.infer(feeds, share_inputs=True, share_outputs=True)


PEERS = {"ONNX Runtime": onnx_runtime, "OpenVINO": openvino}


def built_library(file, feeds, arena, *outputs):
    """A model of fixed shapes, given the bytes of its arena and of each output."""
    run, buffers = ctypes.CDLL(file).net_run, [np.empty(size + 64, np.uint8) for size in (arena, *outputs)]
    first, *last = (-(-buffer.ctypes.data // 64) * 64 for buffer in buffers)
    arguments = [ctypes.c_void_p(address) for address in (first, *(x.ctypes.data for x in feeds.values()), *last)]
    return lambda: (buffers, run(*arguments))


def _libraries():
    return set(re.findall(r"/.*\.so[.\d]*$", Path("/proc/self/maps").read_text(), re.M))


def _kilobytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def first_result(side, file, inputs, *sizes):
    """Seconds to it, the growth of the process's peak, and the bytes of the model and the libraries that it took."""
    feeds = dict(np.load(inputs))
    libraries, memory, start = _libraries(), _kilobytes("VmRSS"), time.perf_counter()
    call = PEERS.get(side, built_library)(file, feeds, *map(int, sizes))
    call()
    seconds, peak = time.perf_counter() - start, (_kilobytes("VmHWM") - memory) * 1024
    return seconds, peak, sum(map(os.path.getsize, _libraries() - libraries | {os.path.realpath(file)}))


if __name__ == "__main__":
    print(*first_result(*sys.argv[1:]))
