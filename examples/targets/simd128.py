"""A target for any processor with vectors of 128 bits: onnx-compile --load-plugin=simd128.py --target=simd128"""

from pathlib import Path

from onnx_strata.plugin import Costs, Matrix, Target, dtypes

SIMD128 = Target(
    "simd128",
    vector_bits=128,
    registers=16,
    caches=(32 << 10, 256 << 10),
    priority="speed",
    costs=Costs(multiply_adds=1, loads=2, latency=4),
    matrices=(Matrix(dtypes.I16, dtypes.I16, depth=2, columns=4, registers=12, tile=(6, 2)),),
    headers=(Path(__file__).with_name("simd128.h"),),
)
