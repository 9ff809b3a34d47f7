"""Passes on the `onnx` level."""
