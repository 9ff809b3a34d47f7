"""Text, speech and recurrent models. Those with a name on Hugging Face have their published weights."""

import numpy as np
import onnx
import torch
import transformers
from huggingface_hub import hf_hub_download
from torch import nn
from torch.nn import functional

from benchmarks.wide.exporting import Calling, Case, exported, normal, tokens


def minilm(file="model.onnx", batch=1, length=128):
    ids = tokens(batch, length)
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    return Case(onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}")), feeds)


def text_encoder(name, batch=1, length=128, kind=transformers.AutoModel):
    network = kind.from_pretrained(name)
    network.config.use_cache = False
    module = Calling(network, lambda network, ids, mask: network(ids, attention_mask=mask)[0])
    return exported(module, {"ids": tokens(batch, length), "mask": np.ones((batch, length), np.int64)})


def t5_encoder():
    return text_encoder("google-t5/t5-small", kind=transformers.T5EncoderModel)


def encoder(name, *shape):
    network = transformers.AutoModel.from_pretrained(name)
    network = network.get_encoder() if network.config.is_encoder_decoder else network
    return exported(Calling(network, lambda network, x: network(x)[0]), {"x": normal(*shape)})


def attention():
    feeds = dict(zip("qkv", normal(3, 1, 6, 1500, 64)))
    return exported(Calling(nn.Identity(), lambda _, *qkv: functional.scaled_dot_product_attention(*qkv)), feeds)


def recurrent(cell, width, batch, steps, **options):
    """Two layers over 80 features, and a classifier for each step."""
    layers = nn.ModuleList([cell(80, width, 2, **options), nn.LazyLinear(64)])
    module, x = Calling(layers, lambda layers, x: layers[1](layers[0](x)[0])), normal(steps, batch, 80)
    module(torch.from_numpy(x))
    return exported(module, {"x": x})


def recommender():
    """Sums of looked-up rows, and dense layers on them."""
    layers = nn.Sequential(nn.Flatten(), nn.Linear(26 * 32, 256), nn.ReLU(), nn.Linear(256, 1), nn.Sigmoid())
    parts = nn.ModuleList([nn.Embedding(30000, 32), layers])
    return exported(Calling(parts, lambda parts, ids: parts[1](parts[0](ids).sum(2))), {"ids": tokens(128, 26, 8)})
