"""The generated C beside ONNX Runtime and OpenVINO."""
