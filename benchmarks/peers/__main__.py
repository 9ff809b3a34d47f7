"""Measures the generated C beside ONNX Runtime and OpenVINO, on a folder of models.

    pip install -e '.[benchmark]'
    python -m benchmarks.peers FOLDER [NAME ...]

Each model is FOLDER/NAME/ with model.onnx, test_data_set_0/ in ONNX's test layout, and optionally `flags` that fix its
shapes. All sides are called from Python, in turns within this process, and each time is the median of its runs.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import onnx_strata
from benchmarks.measuring import CFLAGS, keywords, print_row, relative_error, runtime_session
from benchmarks.peers import engines
from benchmarks.peers.chart import draw_chart
from benchmarks.peers.machine import measure_limits
from onnx_strata.dialects.loop import program_of
from onnx_strata.dialects.settings import Settings
from onnx_strata.opt.benchmark import interleaved
from onnx_strata.running.toolchain import build_library
from onnx_strata.verifying.samples import read_test_data

_SETTLE = 0.15
"""Seconds for which a side's idle threads may go on spinning."""


class Model:
    def __init__(self, folder, **options):
        flags = (folder / "flags").read_text() if (folder / "flags").exists() else ""
        self.file = folder / "model.onnx"
        self.program = onnx_strata.compile(self.file, target="native", **keywords(flags), **options)
        entry = program_of(self.program.module)
        self.feeds = next(read_test_data(folder, entry.inputs, entry.outputs)).feeds
        self.session = self.program.load(CFLAGS)

    def run(self):
        return self.session.run(None, self.feeds)


def first_results(model):
    """For each side: seconds, peak bytes, and bytes on disk."""
    with tempfile.TemporaryDirectory() as out:
        source, library, inputs = (Path(out, name) for name in ("net.c", "net.so", "inputs.npz"))
        model.program.write(source)
        build_library([source], library, Settings.of(model.program.module), CFLAGS)
        np.savez(inputs, **model.feeds)
        sizes = [model.program.summary.arena_bytes, *(output.nbytes for output in model.run())]
        for side in (["C", library, inputs, *sizes], *([peer, model.file, inputs] for peer in engines.PEERS)):
            done = subprocess.run([sys.executable, engines.__file__, *map(str, side)], capture_output=True, check=True)
            yield map(float, done.stdout.split())


def figures(values, scale):
    return " / ".join(f"{float(f'{value * scale:.3g}'):g}" for value in values)


def measure(folder, args, limits):
    """The table's row, and our speed over each peer's."""
    model = Model(folder, threads=args.threads)
    calls = [model.run, *(load(model.file, model.feeds, args.threads) for load in engines.PEERS.values())]
    ours, *theirs = interleaved(calls, args.seconds, _SETTLE * (args.threads > 1))
    error = relative_error(model.run(), runtime_session(model.file, optimise=False).run(None, model.feeds))
    share = model.program.summary.multiply_adds / (ours * 1e9 * limits.multiply_adds * args.threads)
    row = {"model": folder.name, "time, ms": figures([ours, *theirs], 1e3), "speed": f"{min(theirs) / ours:.2f}"}
    row |= {"of peak": f"{share:.0%}", "error": f"{error:.0e}"}
    if args.footprint:
        seconds, memory, size = zip(*first_results(model))
        row |= {"first result, ms": figures(seconds, 1e3), "peak memory, MB": figures(memory, 1e-6)}
        row["binaries, MB"] = figures(size, 1e-6)
    return row, {peer: time / ours for peer, time in zip(engines.PEERS, theirs)}


def print_kernels(folder, limits):
    """Where the time goes: each call beside what its multiply-adds and its weights would take at the machine's best."""
    model = Model(folder, profile=True, report=True)
    times = np.min([[entry.ticks for entry in model.session.profile(model.feeds)] for _ in range(20)], 0)
    for n, (time, call) in enumerate(sorted(zip(times, model.program.report["calls"]), key=lambda pair: -pair[0])):
        row = {"kernel": call["kernel"], "time, us": f"{time / 1e3:.1f}", "of all": f"{time / times.sum():.1%}"}
        row["of peak"] = f"{call['multiply_adds'] / limits.multiply_adds / max(time, 1):.0%}"
        row["weights, of bandwidth"] = f"{call['weight_bytes'] / limits.bytes / max(time, 1):.0%}"
        print_row(row, first=not n)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help="the models to measure (default: all)")
    parser.add_argument("--threads", type=int, default=1, help="for each side")
    parser.add_argument("--seconds", type=float, default=3, help="how long to time each model")
    parser.add_argument("--footprint", action="store_true", help="add the first result, memory and size (on Linux)")
    parser.add_argument("--chart", type=Path, metavar="FILE.svg", help="draw the speeds")
    parser.add_argument("--kernels", action="store_true", help="list each model's kernels instead")
    args = parser.parse_args()
    limits, speeds = measure_limits(), {}
    print(f"One core: {limits.multiply_adds:.0f} multiply-adds and {limits.bytes:.0f} bytes per nanosecond\n")
    for name in args.names or sorted(os.listdir(args.folder)):
        if args.kernels:
            print_kernels(args.folder / name, limits)
            continue
        row, speeds[name] = measure(args.folder / name, args, limits)
        print_row(row, first=len(speeds) == 1)
    if lower := [min(each.values()) for each in speeds.values()]:
        print(f"\nOver the faster peer: geometric mean {statistics.geometric_mean(lower):.2f}, lowest {min(lower):.2f}")
    if args.chart:
        draw_chart(speeds, args.chart)


if __name__ == "__main__":
    main()
