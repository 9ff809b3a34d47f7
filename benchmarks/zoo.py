"""Measures the errors, arenas and compile times of a folder of models. `benchmarks.peers` measures their speed.

    python benchmarks/zoo.py FOLDER [NAME ...]

Each model is FOLDER/NAME/ with model.onnx, test_data_set_0/ in ONNX's test layout, and optionally `flags` for
onnx-compile.
"""

import argparse
import os
from pathlib import Path

import onnx
from measuring import compile_cost, keywords, print_row, relative_error, runtime_session

import onnx_strata
from onnx_strata.dialects.loop import program_of
from onnx_strata.opt.benchmark import interleaved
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


def measure(folder):
    flags = (folder / "flags").read_text() if (folder / "flags").exists() else ""
    options, model = keywords(flags), onnx.load(file := folder / "model.onnx")
    program, (seconds, memory) = onnx_strata.compile(model, **options), compile_cost(file, flags)
    entry, summary = program_of(program.module), program.summary
    feeds = next(read_test_data(folder, entry.inputs, entry.outputs)).feeds
    row = {"model": folder.name}
    row |= {f"error, {t}": f"{largest_error(model, options, t, feeds):.0e}" for t in ("native", "generic")}
    row |= {"arena, generic": f"{summary.arena_bytes:,}", "live bytes": f"{summary.live_bytes:,}"}
    return row | {"compile, s": f"{seconds:.1f}", "compile, MB": f"{memory / 1e6:.0f}"}


def one_node_seconds():
    """From a ModelProto to a loaded generic library, with the package imported."""
    text = '<ir_version: 8, opset_import: ["": 17]> g (float[3,4] a, float[4] b) => (float[3,4] y) { y = Add(a, b) }'
    return interleaved([lambda: onnx_strata.compile(onnx.parser.parse_model(text)).load()], 0)[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help="the models to measure (default: all)")
    args = parser.parse_args()
    os.environ["ONNX_STRATA_CACHE_MB"] = "0"
    for n, name in enumerate(args.names or sorted(os.listdir(args.folder))):
        print_row(measure(args.folder / name), first=not n)
    print(f"\nOne node, from ModelProto to a loaded library: {one_node_seconds():.2f} s")


if __name__ == "__main__":
    main()
