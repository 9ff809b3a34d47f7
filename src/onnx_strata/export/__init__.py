"""Makes ONNX models: from the `onnx` dialect, or from Python. Internal."""
