"""Takes a model of fixed shapes from another generator, such as NNSmith, without the nodes that cannot be judged."""

from contextlib import suppress

import numpy as np
import onnx
from onnx import helper, numpy_helper

from fuzz.graphs import FEEDS, Graph, Rejected

EXACT = (
    "Abs Ceil Clip Concat Constant ConstantOfShape Expand Flatten Floor Gather Identity Max MaxPool Min Neg Pad "
    "ReduceMax ReduceMin Relu Reshape Round Slice Squeeze Transpose Trilu Unsqueeze Where"
)


def adopt(path, seed):
    """The graph and its outputs."""
    model = onnx.load(path)
    g = Graph(seed, next(each.version for each in model.opset_import if not each.domain))
    for tensor in model.graph.initializer:
        g.constants.append(g.add([numpy_helper.to_array(tensor)] * FEEDS, name=tensor.name))
    for x in (x for x in model.graph.input if x.name not in g.values):
        own = x.type.tensor_type
        shape, dtype = [dim.dim_value for dim in own.shape.dim], helper.tensor_dtype_to_np_dtype(own.elem_type)
        drawn = [
            g.numbers.uniform(0.1, 0.9, shape) if dtype.kind == "f" else g.draw(shape, dtype) for _ in range(FEEDS)
        ]
        signs = g.numbers.choice([-1, 1], shape) if g.chance(0.5) else 1
        g.inputs.append(g.add([np.asarray(each * signs).astype(dtype) for each in drawn], name=x.name))
    made = []
    for node in model.graph.node:
        if all(name in g.values for name in node.input if name):
            read = [g.values[name] for name in node.input if name]
            floor = max([1, *(x.scale for x in read if x.dtype.kind == "f")])
            rounding = 1e6 if any(x.dtype == "float64" for x in read) and node.op_type != "Cast" else 16
            with suppress(Rejected):
                made += g.run(node.output, rounding * (node.op_type not in EXACT.split()), floor, nodes=[node])
    read, declared = {name for node in g.nodes for name in node.input}, {y.name for y in model.graph.output}
    return g, [y for y in made if y.name in declared or y.name not in read]
