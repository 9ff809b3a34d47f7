"""Measures `generic` as a share of `native`'s speed, under several C compilers and flags.

    python benchmarks/generic.py FOLDER [NAME ...] [--build 'clang -O3' ...]

FOLDER is laid out as for zoo.py. `native` is built by `cc -O2 -march=native`. All builds of a model run on one thread,
in turns within this process, and each time is the median of its runs.
"""

import argparse
import os
import shlex
import statistics
from functools import partial
from pathlib import Path
from unittest import mock

from measuring import CFLAGS, keywords, print_row

import onnx_strata
from onnx_strata.dialects.loop import program_of
from onnx_strata.opt.benchmark import interleaved
from onnx_strata.verifying.samples import read_test_data

BUILDS = ["gcc -O2", "gcc -O2 -march=native", "clang -O2", "clang -O2 -march=native"]


def shares(folder, builds, seconds):
    options = keywords((folder / "flags").read_text() if (folder / "flags").exists() else "")
    native, generic = (onnx_strata.compile(folder / "model.onnx", target=t, **options) for t in ("native", "generic"))
    entry, sessions = program_of(native.module), [native.load(CFLAGS)]
    feeds = next(read_test_data(folder, entry.inputs, entry.outputs)).feeds
    for compiler, *flags in map(shlex.split, builds):
        with mock.patch.dict(os.environ, CC=compiler):
            sessions.append(generic.load(flags))
    best, *times = interleaved([partial(session.run, None, feeds) for session in sessions], seconds)
    return [best / time for time in times]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help="the models to measure (default: all)")
    parser.add_argument("--build", action="append", help=f"a compiler and its flags (default: {', '.join(BUILDS)})")
    parser.add_argument("--seconds", type=float, default=3, help="how long to time each model")
    args = parser.parse_args()
    builds, rows = args.build or BUILDS, []

    def show(name, values):
        print_row({"model": name} | {f"`{b}`": f"{v:.2f}" for b, v in zip(builds, values)}, first=not rows)

    for name in args.names or sorted(os.listdir(args.folder)):
        show(name, row := shares(args.folder / name, builds, args.seconds))
        rows.append(row)
    show("Geometric mean", map(statistics.geometric_mean, zip(*rows)))


if __name__ == "__main__":
    main()
