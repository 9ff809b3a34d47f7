from pathlib import Path

from onnx_strata.plugin import CFunction, calls_for_tiles, dtypes

npu_multiply = CFunction(
    "void npu_multiply(const int8_t *x, const int8_t *w, int32_t *sums, int depth)",
    source=Path(__file__).with_name("npu.c"),
)


@calls_for_tiles(
    rows=8,
    columns=16,
    activations=dtypes.I8,
    weights=dtypes.I8,
    depth_multiple=4,
    when=lambda product: product.rows >= 8 and product.columns >= 8,
)
def npu(tile):
    return npu_multiply(tile.x, tile.w, tile.sums, tile.depth)
