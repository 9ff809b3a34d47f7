"""Recipes for ai.onnx.ml's models and encoders, and for strings."""

import numpy as np
from onnx import numpy_helper

from fuzz.graphs import ML, WORDS, need
from fuzz.recipes import partner, recipe

MODES = ["LEQ", "LT", "GTE", "GT", "EQ", "NEQ"]
PATTERNS = ["", "a", "[a-z]+", r"\w*\d", "(a|b| )*", ".{2,3}", "(?i)the.*", r"[^\s]+", r"\p{L}+", "a?,b.*c$"]


def numbers(g, count, scale=1.0):
    return (g.draw([count], "float32") * scale).tolist()


def table(x):
    """Its columns."""
    need(x.rank == 2 and x.filled and x.dtype.name in ("float32", "float64", "int32", "int64") and x.scale < 200)
    return x.fixed(1)


def labels(g, count, suffix="ints"):
    if g.chance(0.5):
        return {"classlabels_strings": g.random.sample(WORDS, count)}
    return {f"classlabels_{suffix}": g.random.sample(range(-3, 9), count)}


@recipe(1)
def prepare(g, x):
    size = table(x)
    kind = g.pick("Scaler", "Binarizer", "Normalizer", "Imputer", "ArrayFeatureExtractor", "FeatureVectorizer")
    if kind == "ArrayFeatureExtractor":
        return g.op(kind, x, g.operand([3], "int64", lambda s, _: g.numbers.integers(size, size=s)), domain=ML)
    if kind == "FeatureVectorizer":
        return g.op(kind, x, x, inputdimensions=[size, size], domain=ML, rounding=1)
    named = {
        "Scaler": {"offset": numbers(g, size), "scale": numbers(g, size), "rounding": 8, "floor": x.scale},
        "Binarizer": {"threshold": 0.25},
        "Normalizer": {"norm": g.pick("L1", "L2"), "rounding": 8},
        "Imputer": {"imputed_value_floats": numbers(g, g.pick(1, size)), "replaced_value_float": 0.25},
    }
    return g.op(kind, x, domain=ML, **named[kind])


@recipe(1)
def linear(g, x):
    size, count = table(x), g.pick(1, 3, 4)
    named = {"coefficients": numbers(g, count * size), "intercepts": numbers(g, count)}
    named |= {"domain": ML, "rounding": 16, "floor": x.scale}
    if count == 1 or g.chance(0.4):
        return g.op("LinearRegressor", x, targets=count, **named)
    named["coefficients"] = g.numbers.standard_normal(count * size).tolist()  # off the grid, so no scores tie
    named["intercepts"] = g.numbers.standard_normal(count).tolist()
    transform = g.pick("NONE", "SOFTMAX", "LOGISTIC")
    return g.op("LinearClassifier", x, results=2, post_transform=transform, **labels(g, count), **named)


@recipe(1)
def support_vectors(g, x):
    size, classes = table(x), g.pick(1, 3, 4)
    need(x.scale < 6)
    each = [g.random.randint(1, 3) for _ in range(classes)]
    count, normal = sum(each), lambda n: g.numbers.standard_normal(n).tolist()
    named = {"kernel_type": g.pick("LINEAR", "POLY", "RBF", "SIGMOID"), "kernel_params": [0.5 / size, 0.5, 2.0]}
    named |= {"support_vectors": numbers(g, count * size), "domain": ML, "rounding": 32, "floor": 1 + x.scale}
    if classes == 1:
        return g.op("SVMRegressor", x, n_supports=count, coefficients=normal(count), rho=normal(1), **named)
    named |= {"coefficients": normal(count * (classes - 1)), "rho": normal(classes * (classes - 1) // 2)}
    return g.op("SVMClassifier", x, results=2, vectors_per_class=each, **labels(g, classes), **named)


def grow(g, columns, modes, depth):
    """A tree as (feature, mode, threshold, if true, if false), where a leaf is None."""
    if depth == 0:
        return None
    below = (grow(g, columns, modes, g.pick(depth - 1, depth - 1, 0)) for _ in range(2))
    return g.random.randrange(columns), g.pick(*modes), g.random.randint(-4, 4) / 4, *below


def numbered(trees):
    """The attributes of the nodes, as ai.onnx.ml has them up to version 4, and the leaves as (tree, node)."""
    rows, leaves = [], []

    def visit(tree, node, first):
        row = {"treeids": tree, "nodeids": (own := len(rows) - first), "featureids": 0, "modes": "LEAF", "values": 0.0}
        rows.append(row := row | {"truenodeids": 0, "falsenodeids": 0})
        if node is None:
            leaves.append((tree, own))
        else:
            row |= {"featureids": node[0], "modes": f"BRANCH_{node[1]}", "values": node[2]}
            row |= {"truenodeids": visit(tree, node[3], first), "falsenodeids": visit(tree, node[4], first)}
        return own

    for tree, root in enumerate(trees):
        visit(tree, root, len(rows))
    return {f"nodes_{key}": [row[key] for row in rows] for key in rows[0]}, leaves


def ensemble(g, x, trees, targets, **named):
    """TreeEnsemble, which keeps its branches and its leaves in separate lists."""
    rows, leaves = [], []

    def visit(node):
        if node is None:
            leaves.append(g.random.randrange(targets))
            return len(leaves) - 1
        own = len(rows)
        rows.append(row := {"featureids": node[0], "modes": MODES.index(node[1]), "splits": node[2]})
        for side, child in zip(("true", "false"), node[3:]):
            row |= {f"{side}nodeids": visit(child), f"{side}leafs": int(child is None)}
        return own

    named["tree_roots"] = [visit(root) for root in trees]
    named |= {f"nodes_{key}": [row[key] for row in rows] for key in rows[0]}
    named |= {"leaf_weights": numbers(g, len(leaves)), "leaf_targetids": leaves, "n_targets": targets}
    for key, dtype in (("nodes_modes", "uint8"), ("nodes_splits", x.dtype), ("leaf_weights", x.dtype)):
        named[key] = numpy_helper.from_array(np.array(named[key], dtype))
    return g.op("TreeEnsemble", x, aggregate_function=g.pick(0, 1), **named)


@recipe(2)
def forest(g, x):
    size, count, modes = table(x), g.pick(1, 3, 4), g.pick(["LEQ"], ["LT"], MODES)
    trees = [grow(g, size, modes, g.pick(1, 3, 6)) for _ in range(g.pick(1, 2, 5, 20))]
    common = {"domain": ML, "rounding": 16, "floor": 1}
    if g.opsets[ML] == 5:
        return ensemble(g, x, trees, count, **common)
    (named, leaves), classifies = numbered(trees), count > 1 and g.chance(0.6)
    entries = [(*leaf, target, float(g.numbers.standard_normal())) for leaf in leaves for target in range(count)]
    prefix = "class" if classifies else "target"
    for key, column in zip(("treeids", "nodeids", "ids", "weights"), zip(*entries)):
        named[f"{prefix}_{key}"] = list(column)
    named |= common | {"base_values": g.pick(None, numbers(g, count))}
    if classifies:
        named |= labels(g, count, "int64s") | {"post_transform": g.pick("NONE", "SOFTMAX", "LOGISTIC")}
        return g.op("TreeEnsembleClassifier", x, results=2, **named)
    combine = g.pick("SUM", "AVERAGE", "MIN", "MAX")
    return g.op("TreeEnsembleRegressor", x, n_targets=count, aggregate_function=combine, **named)


@recipe(1, text=True)
def encode(g, x):
    need(not x.error and x.filled and x.dtype.name in ("object", "int64", "float32"))
    kinds = {
        "strings": g.random.sample(WORDS, 6),
        "int64s": g.random.sample(range(-4, 5), 6),
        "floats": [n / 4 for n in g.random.sample(range(-4, 5), 6)],
    }
    own = {"O": "strings", "i": "int64s", "f": "floats"}[x.dtype.kind]
    kind = g.pick("LabelEncoder", "LabelEncoder", "CategoryMapper", "OneHotEncoder")
    if kind == "LabelEncoder":
        other = g.pick(*kinds)
        named = {f"keys_{own}": kinds[own], f"values_{other}": kinds[other][::-1]}
    elif kind == "CategoryMapper":
        named = {f"cats_{key}": kinds[key] for key in ("strings", "int64s")}
    else:
        need(own != "floats")
        named = {f"cats_{own}": kinds[own]}
    return g.op(kind, x, domain=ML, **named)


@recipe(2, text=True)
def words(g, x):
    need(x.filled and x.arrays[0].size < 300)
    if not x.is_text:
        need(x.dtype.kind in "iu")
        return g.op("Cast", x, to=8)
    kind = g.pick("StringConcat", "StringSplit", "RegexFullMatch", "StringNormalizer")
    if kind == "StringConcat":
        return g.op(kind, x, partner(g, x))
    if kind == "StringSplit":
        return g.op(kind, x, delimiter=g.pick(None, ",", " ", "a"), maxsplit=g.pick(None, 1), results=2)
    if kind == "RegexFullMatch":
        return g.op(kind, x, pattern=g.pick(*PATTERNS))
    named = {"case_change_action": g.pick("NONE", "LOWER", "UPPER"), "is_case_sensitive": g.pick(0, 1)}
    row = g.op("Reshape", x, g.constant([-1]))
    return g.op(kind, row, stopwords=g.pick(None, ["a", "the"]), locale="C.UTF-8", **named)


@recipe(1, text=True)
def ngrams(g, x):
    need(x.rank in (1, 2) and x.filled and x.dtype.name in ("object", "int32", "int64"))
    seen = sorted({*np.concatenate([each.ravel() for each in x.arrays]).tolist()})
    singles = g.random.sample(seen, min(len(seen), 4))
    pairs = list(dict.fromkeys((g.pick(*seen), g.pick(*seen)) for _ in range(8)))
    count, least = len(singles) + len(pairs), g.pick(1, 2)
    named = {"pool_strings" if x.is_text else "pool_int64s": singles + [word for pair in pairs for word in pair]}
    named |= {"ngram_counts": [0, len(singles)], "ngram_indexes": [*range(count)], "weights": numbers(g, count)}
    named |= {"min_gram_length": least, "max_gram_length": g.pick(least, 2), "max_skip_count": g.pick(0, 2)}
    return g.op("TfIdfVectorizer", x, mode=g.pick("TF", "IDF", "TFIDF"), rounding=4, **named)


RECIPES = [prepare, linear, support_vectors, forest, forest, encode, encode, words, words, words, ngrams]
