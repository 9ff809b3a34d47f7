"""Differential fuzzing against ONNX Runtime; see docs/testing.md."""
