"""What a seed stands for: a graph, and the options that it is compiled and built with."""

import random

from fuzz.graphs import Graph
from fuzz.quantised import four_bits, quantised
from fuzz.recipes import RECIPES, TYPES, arithmetic, attend, convolve, normalise, pool, product
from onnx_strata.dialects.targets import TARGETS, runs_here
from onnx_strata.passes.pipeline import LOWERINGS, default_pipeline

LAYERS = [*[convolve] * 4, product, product, attend, four_bits, normalise, pool, arithmetic]


def first_input(g, style):
    if style == "small":
        shape = [g.pick(1, 1, 2, 3, 4, 5, 7, 8, 9, 16, 19) for _ in range(g.pick(0, 1, 2, 2, 3, 3, 4, 4, 4, 5))]
        shape = [min(n, 4) if len(shape) > 3 and g.chance(0.5) else n for n in shape]
    elif g.chance(0.65):
        shape = [g.pick(1, 1, 2), g.pick(1, 3, 8, 16, 20, 32, 64), *(g.random.randint(4, 22) for _ in range(2))]
    else:
        shape = [*g.pick([], [2], [1]), g.pick(1, 6, 13, 32, 50), g.pick(16, 31, 64, 100, 256)]
    if shape and g.chance(0.3):
        for axis in g.random.sample(range(len(shape)), min(len(shape), g.pick(1, 1, 2))):
            most = shape[axis] + 2
            shape[axis] = (most, least := g.pick(1, (most + 1) // 2), g.random.randint(least, most))
    dtype = g.pick("int8", "uint8", "float32") if style == "quantised" else g.pick(*TYPES, *["float32"] * 12)
    return g.input(shape, "float32" if style == "layers" else dtype)


def generate(seed):
    """A graph of at least two nodes, and its outputs."""
    rng = random.Random(f"graph {seed}")
    while True:
        g = Graph(rng.getrandbits(64), rng.choice([9, 10, 11, 12, 13, 13, 14, 16, 17, 18, 19, 20, 21, 22, 23, 23]))
        style = g.pick("small", "small", "small", "small", "layers", "quantised")
        recipes = RECIPES + {"small": [], "layers": LAYERS * 12, "quantised": [quantised] * 200}[style]
        g.pool, made, wanted = g.attempt(first_input, style), [], g.random.randint(2, 8 if style == "small" else 4)
        for _ in range(60 * len(g.pool)):
            results = g.attempt(g.pick(*recipes), g.pool[-1] if g.chance(0.75) else g.pick(*g.pool))
            made += results
            g.pool += [y for y in results if y.dtype.kind == "f" or not y.error]
            if len(made) >= wanted:
                break
        if len(g.nodes) > 1:
            read = {name for node in g.nodes for name in node.input}
            outputs = [y for y in made if y is made[-1] or g.chance(0.1 if y.name in read else 0.9)]
            return g, outputs + [g.pick(*outputs, *g.pool)] * g.chance(0.1)


def options_for(seed):
    """Keywords of `compile`, and under `cc`, `cflags` and `sanitize` how to build. `ram_limit` is a share."""
    rng = random.Random(f"options {seed}")
    vectors = [name for name, target in TARGETS.items() if target.lanes > 1 and runs_here(target)]
    others = [name for name, target in TARGETS.items() if not runs_here(target) and (target.board or target.emulated)]
    target = rng.choice(rng.choices([["generic"], vectors or ["generic"], others], [52, 44, 4])[0])
    optional = sorted({each.name for each in default_pipeline(TARGETS[target])} - {*LOWERINGS})
    drawn = {
        "disable_pass": (0.4, rng.sample(optional, rng.choice([1, 1, 2, 4, 10]))),
        "io_in_arena": (0.25, True),
        "optimize": (0.2, "size"),
        "strict_float": (0.1, True),
        "threads": (0.15 * (target in vectors), rng.choice([2, 3])),
        "ram_limit": (0.06, rng.choice([0.5, 0.8, 0.95])),
        "sanitize": (0.06 * (target not in others), True),
    }
    options = {"target": target} | {key: value for key, (share, value) in drawn.items() if rng.random() < share}
    if "ram_limit" in options:
        options.pop("disable_pass", None)
    if target == "generic" and "sanitize" not in options and rng.random() < 0.85:
        return options | {"cc": "tcc"}
    level = rng.choices(["-O0", "-O1", "-O2"], [7, 1, 2])[0]
    return options | {"cc": "clang" if "threads" not in options and rng.random() < 0.2 else "gcc", "cflags": [level]}
