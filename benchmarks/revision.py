"""Measures this checkout beside another revision of the compiler, in one run.

    python -m benchmarks.revision FOLDER [NAME ...] --python OTHER/.venv/bin/python [--target TARGET] [--tune 120]

Each compiler builds the model in a process of its own, and the two builds then take turns on one core. Times are
medians. On a board the cost is the count of instructions, with --io-in-arena. A compile's time is the processor's,
for Python and the C compiler together. Each ratio is this checkout's figure over the other's, so less is better.
"""

import os
import pickle
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.measuring import CFLAGS, keywords, print_table
from benchmarks.model_folder import chosen_models, folder_command_line
from onnx_strata.dialects.targets import find_target

WORKER = Path(__file__).with_name("revision_worker.py")


class Build:
    """A model as one revision compiles it."""

    def __init__(self, python, model, options):
        self.worker = subprocess.Popen([python, "-I", WORKER], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        cflags = [] if options["io_in_arena"] else CFLAGS
        self.compile_seconds, self.arena, self.weights = self.ask(
            (model.folder, keywords(model.flags) | options, cflags)
        )

    def ask(self, question):
        pickle.dump(question, self.worker.stdin)
        self.worker.stdin.flush()
        return pickle.load(self.worker.stdout)

    def close(self):
        self.worker.communicate()


def costs(builds, on_board, seconds):
    """Instructions, or milliseconds."""
    if on_board:
        return [build.ask("count") for build in builds]
    for build in builds:
        os.sched_setaffinity(build.worker.pid, [max(os.sched_getaffinity(0))])
    turns, end = [], time.monotonic() + seconds
    while time.monotonic() < end or len(turns) < 5:
        turns.append([build.ask("time") for build in builds])
    return [1e3 * statistics.median(times) for times in zip(*turns)]


def rows(models, args):
    on_board, all_ratios = find_target(args.target).counts_instructions, []
    options = {"target": args.target, "io_in_arena": on_board}
    for model in models:
        builds = [Build(args.python, model, options), Build(sys.executable, model, options)]
        builds += [Build(sys.executable, model, options | {"tune": args.tune})] if args.tune else []
        theirs, ours, *_ = builds
        their_cost, cost, *tuned = costs(builds, on_board, args.seconds)
        ratios = {"ratio": cost / their_cost} | ({"tuned": tuned[0] / their_cost} if tuned else {})
        ratios |= {
            "arena": max(ours.arena, 1) / max(theirs.arena, 1),
            "weights": max(ours.weights, 1) / max(theirs.weights, 1),
            "compile": ours.compile_seconds / theirs.compile_seconds,
        }
        all_ratios.append(ratios)
        own = {"instructions": f"{cost:,}"} if on_board else {"ms": f"{cost:.4g}"}
        yield {"model": model.name} | own | {name: f"{ratio:.3f}" for name, ratio in ratios.items()}
        for build in builds:
            build.close()
    means = {name: f"{statistics.geometric_mean(each[name] for each in all_ratios):.3f}" for name in ratios}
    yield {"model": "Geometric mean", "own": ""} | means


def main():
    parser = folder_command_line(__doc__)
    parser.add_argument("--python", required=True, help="an interpreter in which the other revision is installed")
    parser.add_argument("--target", default="native")
    parser.add_argument("--seconds", type=float, default=3, help="how long each model is timed (default: 3)")
    parser.add_argument("--tune", type=float, metavar="SECONDS", help="add a third build: this checkout's, tuned")
    args = parser.parse_args()
    print_table(rows(chosen_models(parser, args), args))


if __name__ == "__main__":
    main()
