"""Reads a model, and makes it a module of the `onnx` dialect with the shapes that the flags give. Internal."""
