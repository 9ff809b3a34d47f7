"""Measures the compiler and its C. Run each from the top of the checkout, as in `python -m benchmarks.mcu --help`."""

import os

os.environ["ONNX_STRATA_CACHE_MB"] = "0"  # so that every build is timed whole
