"""What only `onnx-opt` does. Internal."""
