"""Measures how compile time and memory grow with the number of nodes, from ModelProto to C text.

python benchmarks/scale.py
"""

import resource
import subprocess
import sys
import time

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import onnx_strata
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
    """Prints CPU seconds, and the process's peak in megabytes."""
    print_c(onnx_strata.compile(chain(CHAINS[name], 4), target="x86-64-v4").module)
    model, start = chain(CHAINS[name], count), time.process_time()
    print_c(onnx_strata.compile(model, target="x86-64-v4").module)
    print(time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)


def main():
    print("| chain | 1,000 nodes | 10,000 nodes | time | memory |\n|---|---:|---:|---:|---:|")
    for name in CHAINS:
        runs = [subprocess.check_output([sys.executable, __file__, name, count]) for count in ("1000", "10000")]
        small, large = ([float(number) for number in run.split()] for run in runs)
        cells = [f"{seconds:.1f} s, {megabytes:.0f} MB" for seconds, megabytes in (small, large)]
        print(f"| {name} | {' | '.join(cells)} | {large[0] / small[0]:.1f}x | {large[1] / small[1]:.1f}x |", flush=True)


if __name__ == "__main__":
    measure(sys.argv[1], int(sys.argv[2])) if sys.argv[1:] else main()
