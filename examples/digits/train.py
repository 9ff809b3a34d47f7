"""Trains a small convolutional network on the digits of font.py, and writes model.onnx beside this file."""

from pathlib import Path

import numpy as np
import onnx
from font import SIDE, data_set
from numpy.lib.stride_tricks import sliding_window_view

KERNEL, CHANNELS, HIDDEN = 5, 12, 32
POOLED = (SIDE - KERNEL + 1) // 2
EPOCHS, BATCH, LEARNING_RATE, MOMENTUM = 8, 50, 0.05, 0.9

Weights = dict[str, np.ndarray]

NETWORK = f"""
<ir_version: 8, opset_import: ["" : 17], producer_name: "examples/digits/train.py">
digits (float[1, 1, {SIDE}, {SIDE}] image) => (float[1, 10] probabilities) {{
    [conv] edges = Conv(image, conv_weight, conv_bias)
    [conv_relu] active = Relu(edges)
    [pool] pooled = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (active)
    [flatten] features = Flatten(pooled)
    [dense] mixed = Gemm(features, dense_weight, dense_bias)
    [dense_relu] hidden = Relu(mixed)
    [head] logits = Gemm(hidden, head_weight, head_bias)
    [softmax] probabilities = Softmax(logits)
}}
"""


def initial_weights(rng: np.random.Generator) -> Weights:
    layers = {"conv": (KERNEL**2, CHANNELS), "dense": (CHANNELS * POOLED**2, HIDDEN), "head": (HIDDEN, 10)}
    weights = {}
    for name, (inputs, outputs) in layers.items():
        weights[f"{name}_weight"] = rng.normal(0, inputs**-0.5, (inputs, outputs)).astype(np.float32)
        weights[f"{name}_bias"] = np.zeros(outputs, np.float32)
    return weights


def evaluate(weights: Weights, images: np.ndarray, digits: np.ndarray) -> tuple[float, Weights]:
    """The share of the images that NETWORK gets right, and the gradients of its cross-entropy."""
    count = len(images)
    patches = sliding_window_view(images, (KERNEL, KERNEL), axis=(1, 2)).reshape(-1, KERNEL**2)
    edges = (patches @ weights["conv_weight"] + weights["conv_bias"]).reshape(count, POOLED, 2, POOLED, 2, CHANNELS)
    pooled = np.maximum(edges.max(axis=(2, 4), keepdims=True), 0)
    features = np.moveaxis(pooled, -1, 1).reshape(count, -1)
    hidden = np.maximum(features @ weights["dense_weight"] + weights["dense_bias"], 0)
    logits = hidden @ weights["head_weight"] + weights["head_bias"]
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))

    d_logits = (odds / odds.sum(axis=1, keepdims=True) - np.eye(10, dtype=np.float32)[digits]) / count
    d_hidden = d_logits @ weights["head_weight"].T * (hidden > 0)
    d_features = d_hidden @ weights["dense_weight"].T * (features > 0)
    d_pooled = np.moveaxis(d_features.reshape(count, CHANNELS, POOLED, 1, POOLED, 1), 1, -1)
    winners = edges == pooled
    shares = d_pooled / np.maximum(winners.sum(axis=(2, 4), keepdims=True, dtype=np.float32), 1)  # blank paper ties
    d_edges = (winners * shares).reshape(-1, CHANNELS)

    layers = {"conv": (patches, d_edges), "dense": (features, d_hidden), "head": (hidden, d_logits)}
    gradients = {}
    for name, (inputs, d_outputs) in layers.items():
        gradients[f"{name}_weight"] = inputs.T @ d_outputs
        gradients[f"{name}_bias"] = d_outputs.sum(axis=0)
    return float(np.mean(logits.argmax(axis=1) == digits)), gradients


def train(rng: np.random.Generator) -> Weights:
    images, digits = data_set(10_000, rng)
    held_out = data_set(1_000, rng)
    weights = initial_weights(rng)
    velocities = {name: np.zeros_like(weight) for name, weight in weights.items()}
    for epoch in range(EPOCHS):
        rate = LEARNING_RATE * (1 - epoch / EPOCHS)
        for batch in rng.permutation(len(images)).reshape(-1, BATCH):
            _, gradients = evaluate(weights, images[batch], digits[batch])
            for name, gradient in gradients.items():
                velocities[name] = MOMENTUM * velocities[name] - rate * gradient
                weights[name] += velocities[name]
        print(f"epoch {epoch + 1}: {evaluate(weights, *held_out)[0]:.1%} of held-out digits are right")
    return weights


def to_onnx(weights: Weights) -> onnx.ModelProto:
    model = onnx.parser.parse_model(NETWORK)
    arrays = weights | {"conv_weight": weights["conv_weight"].T.reshape(CHANNELS, 1, KERNEL, KERNEL)}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in arrays.items())
    onnx.checker.check_model(model, full_check=True)
    return model


if __name__ == "__main__":
    onnx.save(to_onnx(train(np.random.default_rng(0))), Path(__file__).with_name("model.onnx"))
