"""What the benchmarks beside ONNX Runtime share."""

import argparse
import shlex
import subprocess
import sys
import tempfile
import time

import numpy as np
import onnx
import onnxruntime

from onnx_strata.tools.arguments import add_model_flags, model_options

CFLAGS = ["-march=native"]


def runtime_session(model, optimise):
    """ONNX Runtime on one thread, for a ModelProto or a path."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 3
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options)


def keywords(flags):
    """The flags of onnx-compile, as keywords of `onnx_strata.compile`."""
    add_model_flags(parser := argparse.ArgumentParser())
    return model_options(parser.parse_args(shlex.split(flags)))


def relative_error(actual, expected):
    """The largest error over all outputs, as a share of each output's largest value."""
    errors = []
    for ours, theirs in zip(map(_numbers, actual), map(_numbers, expected), strict=True):
        if ours.shape != theirs.shape:
            raise ValueError(f"an output has the shape {ours.shape}, and ONNX Runtime's has {theirs.shape}")
        errors.append(np.abs(ours - theirs).max(initial=0) / (np.abs(theirs).max(initial=0) or 1))
    return np.max(errors)


def _numbers(output):
    if isinstance(output, list):  # ZipMap's dictionaries
        output = [[row[key] for key in sorted(row)] for row in output]
    return np.asarray(output, float)


def compile_cost(file, flags):
    """Seconds and peak bytes of onnx-compile and the C compiler, each in a process of its own."""
    # A child's peak starts from its parent's size, so a small process starts them.
    report = "import resource, subprocess, sys; subprocess.run(sys.argv[1], shell=True, check=True); " + (
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    compiler = [sys.executable, "-m", "onnx_strata.tools.onnx_compile", str(file.absolute()), *shlex.split(flags)]
    script = f"{shlex.join(compiler)} --target=native -o net.c && ${{CC:-cc}} -O2 $CFLAGS {shlex.join(CFLAGS)} -c net.c"
    with tempfile.TemporaryDirectory() as out:
        start = time.perf_counter()
        done = subprocess.run([sys.executable, "-c", report, script], cwd=out, capture_output=True, check=True)
    return time.perf_counter() - start, int(done.stdout.split()[-1]) * 1024


def print_row(row, first):
    """A row of a Markdown table, after its head if it is the first."""
    if first:
        print(f"| {' | '.join(row)} |\n|---|{'---:|' * (len(row) - 1)}")
    print(f"| {' | '.join(row.values())} |", flush=True)
