"""What the benchmarks share: their command lines and tables, errors against a reference, and the cost of a compile."""

import argparse
import shlex
import subprocess
import sys
import tempfile
import time

import numpy as np
import onnx

from onnx_strata.tools.arguments import add_model_flags, model_options

CFLAGS = ["-march=native"]

_PRINT_PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1], shell=True, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
"""Prints a shell command's peak in kilobytes. A child's peak starts from its parent's size, so that must be small."""


def command_line(description):
    return argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)


def print_table(rows):
    """Prints dictionaries of texts as a Markdown table, each as soon as it is there."""
    for n, row in enumerate(rows):
        if n == 0:
            print(f"| {' | '.join(row)} |\n|---|{'---:|' * (len(row) - 1)}")
        print(f"| {' | '.join(row.values())} |", flush=True)


def keywords(flags):
    """The flags of onnx-compile, as keywords of `onnx_strata.compile`."""
    add_model_flags(parser := argparse.ArgumentParser())
    return model_options(parser.parse_args(shlex.split(flags)))


def with_outputs(model, names):
    """A copy that also outputs these values."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    copy.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    return copy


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
    """A table's cells for onnx-compile and then the C compiler: their wall time, and the larger of their peaks."""
    compiler = [sys.executable, "-m", "onnx_strata.tools.onnx_compile", str(file.absolute()), *shlex.split(flags)]
    script = f"{shlex.join(compiler)} --target=native -o net.c && ${{CC:-cc}} -O2 $CFLAGS {shlex.join(CFLAGS)} -c net.c"
    with tempfile.TemporaryDirectory() as out:
        start = time.perf_counter()
        done = subprocess.run([sys.executable, "-c", _PRINT_PEAK, script], cwd=out, capture_output=True, check=True)
    seconds, kilobytes = time.perf_counter() - start, int(done.stdout.split()[-1])
    return {"compile, s": f"{seconds:.1f}", "compile, MB": f"{kilobytes * 1024 / 1e6:.0f}"}
