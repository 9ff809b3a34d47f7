"""Prints what one side's first result costs in a fresh process. It reads /proc, so it needs Linux.

    python -m benchmarks.peers.first_result PEER MODEL.onnx INPUTS.npz
    python -m benchmarks.peers.first_result C LIBRARY.so INPUTS.npz ARENA_BYTES OUTPUT_BYTES ...

The figures are seconds, the growth of the process's peak in bytes, and the bytes of the model and the libraries loaded.
"""

import ctypes
import os
import re
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.engines import PEERS

ALIGNMENT = 64


def load_library(file, feeds, *sizes):
    """As `PEERS`, for a built model of fixed shapes. `sizes` are the bytes of its arena and of each output."""
    run, buffers = ctypes.CDLL(file).net_run, [np.empty(size + ALIGNMENT, np.uint8) for size in sizes]
    arena, *outputs = (buffer[-buffer.ctypes.data % ALIGNMENT :] for buffer in buffers)
    return lambda: run(*(array.ctypes for array in (arena, *feeds.values(), *outputs)))


def loaded_libraries():
    return set(re.findall(r"/.*\.so[.\d]*$", Path("/proc/self/maps").read_text(), re.M))


def memory_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def main(side, file, inputs, *sizes):
    feeds, load = dict(np.load(inputs)), load_library if side == "C" else PEERS[side]
    libraries, memory, start = loaded_libraries(), memory_bytes("VmRSS"), time.perf_counter()
    run = load(file, feeds, *map(int, sizes))
    run()
    seconds, peak = time.perf_counter() - start, memory_bytes("VmHWM") - memory
    print(seconds, peak, sum(map(os.path.getsize, loaded_libraries() - libraries | {os.path.realpath(file)})))


if __name__ == "__main__":
    main(*sys.argv[1:])
