"""Measures how many quantisation steps the logits of int8 models are from ONNX Runtime's, on varied inputs.

    python -m benchmarks.steps MODEL.onnx ...

Each model has one int8 input. The reference is ONNX Runtime without its optimisations. The last column says whether
both Cortex-M boards give the bits of `generic`.
"""

from pathlib import Path

import numpy as np
import onnx

import onnx_strata
from benchmarks.engines import runtime_session
from benchmarks.mcu import BOARDS
from benchmarks.measuring import command_line, print_table, with_outputs


def quantised_logits(graph):
    """The integers that are dequantised for a Softmax, which saturates and hides errors."""
    producers = {name: node for node in graph.node for name in node.output}
    return [producers[node.input[0]].input[0] for node in graph.node if node.op_type == "Softmax"]


def inputs(shape, count):
    """Noise of each strength around each level, and waves along the flattened input."""
    rng = np.random.default_rng(0)
    for n in range(count):
        noise, wave = rng.standard_normal(shape), np.sin(np.arange(np.prod(shape)) / rng.uniform(1, 200)).reshape(shape)
        values = rng.uniform(-64, 64) + rng.choice([4, 16, 64, 128]) * (wave + noise / 8 if n % 2 else noise)
        yield values.clip(-128, 127).astype(np.int8)


def row(path, count, on_boards):
    model = onnx.load(path)
    model, (source,) = with_outputs(model, quantised_logits(model.graph)), model.graph.input
    shape = [dim.dim_value or 1 for dim in source.type.tensor_type.shape.dim]
    feeds = [{source.name: values} for values in inputs(shape, count)]

    def last_outputs(session):
        return np.array([session.run(None, feed)[-1] for feed in feeds], int)

    generic, native = (onnx_strata.compile(model, target=target).load() for target in ("generic", "native"))
    optimised = runtime_session(model, optimise=True)
    sessions = {"`generic`": generic, "`native`": native, "ONNX Runtime, optimised": optimised}
    expected = last_outputs(runtime_session(model, optimise=False))
    steps = {name: str(np.abs(last_outputs(session) - expected).max()) for name, session in sessions.items()}
    boards = [onnx_strata.compile(model, target=target, io_in_arena=True).load() for target in BOARDS]
    same = all(
        all(map(np.array_equal, board.run(None, feed), generic.run(None, feed)))
        for board in boards
        for feed in feeds[:on_boards]
    )
    return {"model": path.stem} | steps | {"boards": "the same bits" if same else "DIFFERENT"}


def main():
    parser = command_line(__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--inputs", type=int, default=200, help="how many inputs to try")
    parser.add_argument("--on-boards", type=int, default=8, help="how many of them also run in QEMU")
    args = parser.parse_args()
    print_table(row(path, args.inputs, args.on_boards) for path in args.models)


if __name__ == "__main__":
    main()
