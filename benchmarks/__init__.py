"""Measures the compiler and its C. Run each from the top of the checkout, as in `python -m benchmarks.mcu --help`."""
