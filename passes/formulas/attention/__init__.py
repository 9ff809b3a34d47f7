"""Attention and rotary position embeddings, as ONNX and as ONNX Runtime define them."""
