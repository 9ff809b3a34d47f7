"""Which elements of a node's result are exact, and which nodes have an error for each element."""

import numpy as np

JUMPS = "Less Greater Equal LessOrEqual GreaterOrEqual Floor Ceil Round Sign".split()
"""With a Cast to an integer, the readers for which a value that is exact as written must stay so."""
ARITHMETIC = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide, "Sqrt": np.sqrt}
CHOICES = "Neg Abs Relu Min Max Clip Identity".split()
SUMS = "Conv MatMul Gemm ReduceSum".split()
LOCAL = [
    *JUMPS,
    *ARITHMETIC,
    *CHOICES,
    *"Where Cast Transpose Reshape Flatten Squeeze Unsqueeze Slice Split Concat Tile Expand Pad Gather".split(),
    *"ReduceMax ReduceMin".split(),
]
"""Each element of a result is monotonic in each operand, or is one of an operand's elements."""


def is_jump(node, result):
    return node.op_type in JUMPS or (node.op_type == "Cast" and result.dtype.kind != "f")


def exact_elements(node, operands, feed, result):
    """Where the result has no rounding in it, and only elementwise nodes have followed the last sum."""
    arrays = [x.arrays[feed] for x in operands]
    if node.op_type in SUMS:
        whole = all(not x.error and (x.arrays[feed] % 1 == 0).all() for x in operands)
        terms = max(x.size for x in arrays) * np.prod([max(x.scale, 1) for x in operands[:2]])
        return np.asarray(whole and result.dtype == "float32" and terms < 1 << 22)
    if node.op_type not in [*ARITHMETIC, *CHOICES]:
        return np.asarray(False)
    exact = np.ones(result.shape, bool)
    for x in operands:
        exact &= x.exact[feed] | (x.errors[feed] == 0)
    if node.op_type in ARITHMETIC:
        with np.errstate(all="ignore"):
            exact &= ARITHMETIC[node.op_type](*(x.astype(np.longdouble) for x in arrays)) == result
    return exact
