"""What only `onnx-opt` does."""
