"""Writes model_int8.onnx beside this file: model.onnx as ONNX Runtime's quantiser turns it into int8."""

from pathlib import Path

import numpy as np
from font import data_set
from onnxruntime.quantization import CalibrationDataReader, quantize_static


class Drawings(CalibrationDataReader):
    def __init__(self) -> None:
        images, _ = data_set(200, np.random.default_rng(0))
        self.feeds = ({"image": image[None, None]} for image in images)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.feeds, None)


if __name__ == "__main__":
    here = Path(__file__).parent
    quantize_static(here / "model.onnx", here / "model_int8.onnx", Drawings(), per_channel=True)
