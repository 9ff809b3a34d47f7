"""C headers. `onnx_strata.c.runtime` copies the definitions that a model uses into its C."""
