"""Measures the generated C beside ONNX Runtime, on a folder of models.

    python benchmarks/zoo.py FOLDER [NAME ...]

Each model is FOLDER/NAME/ with model.onnx, test_data_set_0/ in ONNX's test layout, and optionally `flags` for
onnx-compile. Both sides run on one thread, in turns within this process, and each figure is the median of its runs.
"""

import argparse
import os
import statistics
from pathlib import Path

import onnx
from measuring import CFLAGS, compile_cost, keywords, print_row, relative_error, runtime_session

import onnx_strata
from onnx_strata.dialects.loop import program_of
from onnx_strata.opt.comparison import interleaved
from onnx_strata.verifying.samples import read_test_data


def with_logits(model):
    """A final Softmax saturates and hides errors, so its input becomes an output too."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    outputs = {value.name for value in model.graph.output}
    for node in model.graph.node:
        if node.op_type == "Softmax" and node.output[0] in outputs:
            copy.graph.output.append(onnx.helper.make_empty_tensor_value_info(node.input[0]))
    return copy


def largest_error(model, options, target, feeds):
    """As a share of each output's largest value, against ONNX Runtime without its optimisations."""
    model = with_logits(model)
    expected = runtime_session(model, optimise=False).run(None, feeds)
    actual = onnx_strata.compile(model, target=target, **options).load().run(None, feeds)
    return relative_error(actual, expected)


def measure(folder, args):
    flags = (folder / "flags").read_text() if (folder / "flags").exists() else ""
    options, model = keywords(flags), onnx.load(file := folder / "model.onnx")
    program = onnx_strata.compile(model, target=args.target, **options)
    entry = program_of(program.module)
    feeds = next(read_test_data(folder, entry.inputs, entry.outputs)).feeds
    ours, theirs = program.load(CFLAGS), runtime_session(model, optimise=True)
    mine, peer = interleaved([lambda: ours.run(None, feeds), lambda: theirs.run(None, feeds)], args.seconds)
    row = {"model": folder.name, "C, ms": f"{mine * 1e3:.3f}", "ONNX Runtime, ms": f"{peer * 1e3:.3f}"}
    row["speed"] = f"{peer / mine:.2f}"
    if not args.speed_only:
        summary, (seconds, memory) = onnx_strata.compile(model, **options).summary, compile_cost(file, flags)
        row |= {f"error, {t}": f"{largest_error(model, options, t, feeds):.0e}" for t in (args.target, "generic")}
        row |= {"arena, generic": f"{summary.arena_bytes:,}", "live bytes": f"{summary.live_bytes:,}"}
        row |= {"compile, s": f"{seconds:.1f}", "compile, MB": f"{memory / 1e6:.0f}"}
    return row, peer / mine


def one_node_seconds():
    """From a ModelProto to a loaded generic library, with the package imported."""
    text = '<ir_version: 8, opset_import: ["": 17]> g (float[3,4] a, float[4] b) => (float[3,4] y) { y = Add(a, b) }'
    return interleaved([lambda: onnx_strata.compile(onnx.parser.parse_model(text)).load()], 0)[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help="the models to measure (default: all)")
    parser.add_argument("--target", default="native")
    parser.add_argument("--seconds", type=float, default=3, help="how long to time each model")
    parser.add_argument("--speed-only", action="store_true", help="leave out errors, arenas and compile times")
    args = parser.parse_args()
    ratios = []
    for name in args.names or sorted(os.listdir(args.folder)):
        row, ratio = measure(args.folder / name, args)
        print_row(row, first=not ratios)
        ratios.append(ratio)
    print(
        f"\nSpeed over ONNX Runtime's: geometric mean {statistics.geometric_mean(ratios):.2f}, lowest {min(ratios):.2f}"
    )
    if not args.speed_only:
        print(f"One node, from ModelProto to a loaded library: {one_node_seconds():.2f} s")


if __name__ == "__main__":
    main()
