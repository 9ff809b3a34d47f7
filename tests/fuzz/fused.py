"""Recipes for the fused operators of transformers, most of them from ONNX Runtime's own domain."""

import numpy as np

from fuzz.graphs import CONTRIB, need
from fuzz.recipes import partner, recipe, weights, width


def tokens(x):
    """Its batch, its length and its depth."""
    need(x.dtype == "float32" and x.rank == 3 and x.filled and x.scale < 8)
    return x.shape[0], x.shape[1], x.fixed(2)


def heads_of(g, depth):
    return g.pick(*(n for n in (1, 2, 4) if depth % n == 0))


@recipe(1)
def layer(g, x):
    need(x.dtype == "float32" and x.rank > 1 and x.filled and x.scale < 30)
    kind = g.pick("BiasGelu", "FastGelu", "QuickGelu", "FusedMatMul", "SkipLayer", "SkipSimplifiedLayer")
    depth, named = x.fixed(-1), {"domain": CONTRIB, "rounding": 16, "floor": 1 + x.scale}
    rows = [g.operand([depth], x.dtype) for _ in range(3)]
    if kind == "FusedMatMul":
        w = weights(g, [width(g), depth], x.dtype, depth)
        return g.op(kind, x, w, transB=1, alpha=g.pick(1.0, 0.5), **named)
    if kind.startswith("Skip"):
        need((skip := partner(g, x)).shape == x.shape)
        rows = rows[: g.pick(1, 2, 2 + (kind == "SkipLayer"))]
        return g.op(f"{kind}Normalization", x, skip, *rows, epsilon=0.125, **named)
    return g.op(kind, x, *rows[: kind != "QuickGelu"], **named)


@recipe(1)
def rotate(g, x):
    batch, length, depth = tokens(x)
    heads = heads_of(g, depth)
    need(depth // heads % 2 == 0)
    tables = [g.operand([40, depth // heads // 2], x.dtype) for _ in range(2)]
    places = g.operand([batch, length], "int64", lambda shape, _: g.numbers.integers(0, 40, shape))
    named = {"num_heads": heads, "interleaved": g.pick(0, 1), "rounding": 4, "floor": x.scale}
    if g.opset >= 23:
        return g.op("RotaryEmbedding", x, *tables, places, **named)
    return g.op("RotaryEmbedding", x, places, *tables, domain=CONTRIB, **named)


@recipe(1)
def heads(g, x):
    """Attention over several heads, with or without a cache and a mask."""
    batch, length, depth = tokens(x)
    count, past = heads_of(g, depth), g.pick(None, 3, (5, 1, 2))
    shared = g.pick(1, count) if g.opset >= 23 else count
    k, v = (weights(g, [batch, length, depth // count * shared], x.dtype, depth) for _ in range(2))
    named = {"results": 3 if past else 1, "rounding": 32, "floor": 1}
    for key in ("past_key", "past_value") if past else ():
        named[key] = weights(g, [batch, shared, past, depth // count], x.dtype, depth)
    if g.chance(0.5):
        sizes = np.broadcast_to(np.add(length, past or 0), 3).tolist()
        keys = tuple(sizes) if len(set(sizes)) > 1 else sizes[0]
        named["attn_mask" if g.opset >= 23 else "attention_bias"] = g.operand([1, 1, length, keys], x.dtype)
    if g.opset >= 23:
        named |= {"is_causal": g.pick(0, 1), "softcap": g.pick(None, 2.0)}
        return g.op("Attention", x, k, v, q_num_heads=count, kv_num_heads=shared, **named)
    return g.op("MultiHeadAttention", x, k, v, num_heads=count, unidirectional=g.pick(0, 1), domain=CONTRIB, **named)


@recipe(1)
def packed(g, x):
    """Attention that makes its own queries, keys and values."""
    batch, _, depth = tokens(x)
    w, bias = weights(g, [depth, 3 * depth], x.dtype, 4 * depth), g.operand([3 * depth], x.dtype)
    ends = g.operand([batch], "int32", lambda shape, _: g.numbers.integers(x.least(1), size=shape) + 1)
    named = {"num_heads": heads_of(g, depth), "unidirectional": g.pick(0, 1), "mask_index": g.pick(None, ends)}
    return g.op("Attention", x, w, bias, domain=CONTRIB, rounding=32, floor=x.scale, **named)


RECIPES = [layer, layer, rotate, heads, heads, packed]
