"""The operator of docs/add-an-operator.md."""

from onnx_strata.plugin import Tensor, compute, lowers, primitive, require, sum_over

sqrt = primitive("sqrt")


@lowers("Distance", domain="example")
def distance(a: Tensor, b: Tensor, *, squared: int = 0) -> Tensor:
    """Y[i, j] is the Euclidean distance from row i of A to row j of B."""
    require(a.rank == b.rank == 2 and a.shape[1] == b.shape[1], f"{a} and {b} must be matrices of the same width")

    def element(i, j):
        total = sum_over(a.shape[1], lambda k: (a[i, k] - b[j, k]) * (a[i, k] - b[j, k]))
        return total if squared else sqrt(total)

    return compute((a.shape[0], b.shape[0]), element)
