"""Turns the `onnx` dialect back into a model."""
