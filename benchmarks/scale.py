"""Measures how compile time and memory grow with the number of nodes, from ModelProto to C text.

    python -m benchmarks.scale

Each compile has a process of its own. The figures are its CPU time and its peak.
"""

import resource
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import onnx_strata
from benchmarks.measuring import command_line, print_table
from onnx_strata.c.printer import print_c

CHAINS = {
    "elementwise": ["Add", "Tanh", "Mul", "Relu"],
    "layers": ["MatMul", "Add", "Relu"],
    "views": ["Transpose", "Reshape", "Softmax"],
}


def chain(op_types, count):
    rng, nodes, weights = np.random.default_rng(0), [], []
    for n in range(count):
        op_type, inputs = op_types[n % len(op_types)], [f"v{n}"]
        if op_type in ("Add", "Mul", "MatMul", "Reshape"):
            array = rng.standard_normal((16, 16) if op_type == "MatMul" else 16, np.float32)
            weights.append(numpy_helper.from_array(np.int64([8, 16]) if op_type == "Reshape" else array, f"w{n}"))
            inputs.append(f"w{n}")
        nodes.append(helper.make_node(op_type, inputs, [f"v{n + 1}"]))
    x = helper.make_tensor_value_info("v0", TensorProto.FLOAT, [8, 16])
    graph = helper.make_graph(nodes, "chain", [x], [helper.make_empty_tensor_value_info(f"v{count}")], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])


def measure(name, count):
    """CPU seconds, and the process's peak in megabytes. A tiny compile comes first, to import what is needed."""
    print_c(onnx_strata.compile(chain(CHAINS[name], 4), target="x86-64-v4").module)
    model, start = chain(CHAINS[name], count), time.process_time()
    print_c(onnx_strata.compile(model, target="x86-64-v4").module)
    return time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def row(name, counts):
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as fresh:
        seconds, megabytes = zip(*fresh.map(measure, [name, name], counts))
    cells = {f"{count:,} nodes": f"{s:.1f} s, {mb:.0f} MB" for count, s, mb in zip(counts, seconds, megabytes)}
    growth = {"time": f"{seconds[1] / seconds[0]:.1f}x", "memory": f"{megabytes[1] / megabytes[0]:.1f}x"}
    return {"chain": name} | cells | growth


def main():
    parser = command_line(__doc__)
    parser.add_argument("--nodes", type=int, default=1000, help="of the shorter chain; the other has ten times as many")
    nodes = parser.parse_args().nodes
    print_table(row(name, [nodes, 10 * nodes]) for name in CHAINS)


if __name__ == "__main__":
    main()
