"""Measures how many quantisation steps the logits of int8 models are from ONNX Runtime's, on varied inputs.

    python benchmarks/steps.py MODEL.onnx ...

Each model has one int8 input. It runs as `generic`, and on both Cortex-M boards, whose results must be the same bits.
"""

import argparse
from pathlib import Path

import numpy as np
import onnx
from measuring import runtime_session

import onnx_strata


def with_logits(model):
    """The integers that a final Softmax reads become an output too, since it saturates and hides errors."""
    producers = {name: node for node in model.graph.node for name in node.output}
    for node in model.graph.node:
        if node.op_type == "Softmax":
            logits = producers[node.input[0]].input[0]
            model.graph.output.insert(0, onnx.helper.make_tensor_value_info(logits, onnx.TensorProto.INT8, None))
    return model


def inputs(shape, count):
    """Noise of each strength around each level, and waves along the flattened input."""
    rng = np.random.default_rng(0)
    for n in range(count):
        noise, wave = rng.standard_normal(shape), np.sin(np.arange(np.prod(shape)) / rng.uniform(1, 200)).reshape(shape)
        values = rng.uniform(-64, 64) + rng.choice([4, 16, 64, 128]) * (wave + noise / 8 if n % 2 else noise)
        yield values.clip(-128, 127).astype(np.int8)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--inputs", type=int, default=200)
    parser.add_argument("--on-boards", type=int, default=8, help="how many of them also run in QEMU")
    args = parser.parse_args()
    print("| model | `generic` | `native` | ONNX Runtime, optimised | boards |\n|---|---:|---:|---:|---|")
    for path in args.models:
        model = with_logits(onnx.load(path))
        (source,) = model.graph.input
        shape = [dim.dim_value or 1 for dim in source.type.tensor_type.shape.dim]
        feeds = [{source.name: values} for values in inputs(shape, args.inputs)]
        sessions = [onnx_strata.compile(model, target=target).load() for target in ("generic", "native")]
        reference, *others = (
            np.array([session.run(None, feed)[0] for feed in feeds], int)
            for session in (runtime_session(model, False), *sessions, runtime_session(model, True))
        )
        boards = [onnx_strata.compile(model, target=t, io_in_arena=True).load() for t in ("cortex-m4", "cortex-m55")]
        same = all(
            all(map(np.array_equal, board.run(None, feed), sessions[0].run(None, feed)))
            for board in boards
            for feed in feeds[: args.on_boards]
        )
        steps = " | ".join(str(np.abs(other - reference).max()) for other in others)
        print(f"| {path.stem} | {steps} | {'the same bits' if same else 'DIFFERENT'} |", flush=True)


if __name__ == "__main__":
    main()
