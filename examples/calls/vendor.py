from pathlib import Path

from onnx_strata.plugin import Buffer, CFunction, calls, dtypes

vendor_dense = CFunction(
    "void vendor_dense(const float *x, const float *w, const float *bias, float *y, float *work, "
    "int rows, int columns, int depth)",
    source=Path(__file__).with_name("vendor.c"),
)


@calls("Gemm")
def dense(node):
    (x, w, bias), (y,), given = node.inputs, node.outputs, node.attributes
    if x.dtype is not dtypes.F32 or x.rank != 2 or (given["alpha"], given["beta"], given["transA"]) != (1, 1, 0):
        return None
    (rows, depth), columns = x.shape, y.shape[1]
    if depth % 4 != 0 or (bias is not None and bias.shape != (columns,)):
        return None
    work = Buffer(dtypes.F32, (4,))
    return vendor_dense(x, w if given["transB"] else w.T, bias, y, work, rows, columns, depth)
