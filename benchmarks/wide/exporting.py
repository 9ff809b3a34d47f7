"""Turns modules into ONNX models, and those into other types with ONNX Runtime's own tools."""

import io
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import torch
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.float16 import convert_float_to_float16


class Case(NamedTuple):
    model: onnx.ModelProto
    feeds: dict
    flags: str = ""
    """For onnx-compile. Without any, each input has the shape that it has in `feeds`."""


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def tokens(*shape):
    return np.random.default_rng(0).integers(1000, 30000, shape)


def with_statistics(module, *inputs):
    """Seeded weights let values vanish or grow from layer to layer, unless the batch norms have seen some."""
    for norm in module.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.momentum = None
    with torch.no_grad():
        module.train()(*map(torch.from_numpy, inputs))
    return module


def exported(module, feeds, flags="", **options):
    file, inputs = io.BytesIO(), tuple(map(torch.from_numpy, feeds.values()))
    torch.onnx.export(module.eval(), inputs, file, input_names=list(feeds), **{"dynamo": False} | options)
    return Case(onnx.load_from_string(file.getvalue()), feeds, flags)


class Calling(torch.nn.Module):
    """`function(module, *inputs)` as a module."""

    def __init__(self, module, function):
        super().__init__()
        self.module, self.function = module, function

    def forward(self, *inputs):
        return self.function(self.module, *inputs)


def float16(case):
    return case._replace(model=convert_float_to_float16(case.model, keep_io_types=True))


def int4(case, accuracy_level=None):
    quantizer = MatMulNBitsQuantizer(case.model, block_size=32, is_symmetric=True, accuracy_level=accuracy_level)
    quantizer.process()
    return case._replace(model=quantizer.model.model)


def _quantized(case, quantize, *arguments, **options):
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "float.onnx"), Path(folder, "quantized.onnx")
        onnx.save(case.model, source)
        quantize(source, result, *arguments, **options)
        return case._replace(model=onnx.load(result))


def dynamic_int8(case):
    return _quantized(case, quantization.quantize_dynamic)


class _Samples(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self.left = [feeds]

    def get_next(self):
        return self.left.pop() if self.left else None


def qdq(case):
    """With unsigned activations, which ONNX Runtime is fastest with on x86."""
    options = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8}
    return _quantized(case, quantization.quantize_static, _Samples(case.feeds), **options)
