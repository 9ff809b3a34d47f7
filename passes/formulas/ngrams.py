"""TfIdfVectorizer. The pool is a trie over the numbers of its tokens, with all edges in one sorted table."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import numpy as np

from onnx_strata.dialects.dtypes import F32, I32, I64, STRING
from onnx_strata.passes.formulas.arithmetic import chosen
from onnx_strata.passes.formulas.language import Tensor, cast, constant, elementwise, full, minimum, require
from onnx_strata.passes.formulas.lookup import find, positions
from onnx_strata.passes.formulas.ml_scores import as_rows
from onnx_strata.passes.formulas.registry import lowers
from onnx_strata.passes.formulas.routine import Routine


def _grams(pool: list[Any], starts: list[int]) -> list[list[Any]]:
    grams = []
    for n, (start, stop) in enumerate(pairwise([*starts, len(pool)]), 1):
        require(0 <= start <= stop and (stop - start) % n == 0, f"ngram_counts does not cut out whole {n}-grams")
        grams += [pool[k : k + n] for k in range(start, stop, n)]
    return grams


def _counts(x: Tensor, grams: list[list[Any]], columns: list[int], lengths: range, skips: int) -> Tensor:
    """How often each row has each of the n-grams of these lengths. The edge from a node is token << 32 | node."""
    numbers = {token: n for n, token in enumerate(dict.fromkeys(token for gram in grams for token in gram))}
    edges: dict[int, int] = {}
    ends: dict[int, int] = {}
    for gram, column in zip(grams, columns):
        if len(gram) in lengths:
            last = 0
            for token in gram:
                last = edges.setdefault(numbers[token] << 32 | last, len(edges) + 1)
            require(last not in ends, f"its pool has {gram} twice")
            ends[last] = column
    column_of = constant([ends.get(node, -1) for node in range(len(edges) + 1)], I32)
    tokens, r = positions(x, list(numbers)), Routine()
    y, (rows, width) = r.copy(full([x.shape[0], max(columns) + 1], 0, F32)), x.shape
    for row, skip, start in r.ranges([rows, minimum(skips + 1, width), width]):
        node, k = r.variable(cast(0, I32)), r.variable(start)
        with r.repeat((node.get >= 0) & (k.get < width)):
            node.set(find(r, cast(tokens.at(row, k.get), I64) << 32 | cast(node.get, I64), edges))
            with r.when((node.get >= 0) & ((skip < 1) | (k.get > start))):  # a 1-gram counts once, not once per skip
                y[row, r.let(column_of[node.get])] += 1
            k.set(k.get + skip + 1)
    return r.finish(y)[0]


@lowers("TfIdfVectorizer")
def tf_idf_vectorizer(
    x: Tensor,
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: list[int],
    ngram_indexes: list[int],
    pool_strings: list[str] | None,
    pool_int64s: list[int] | None,
    weights: list[float] | None,
) -> Tensor:
    """The weights go by output column, as in ONNX's reference and in ONNX Runtime."""
    frequency = chosen("mode", mode, {"TF": None, "TFIDF": lambda n: n, "IDF": lambda n: minimum(n, 1)})
    pool: list[Any] = (pool_strings if x.dtype is STRING else pool_int64s) or []
    require(bool(pool) and not (pool_strings and pool_int64s), f"it needs one pool, of the kind of {x}")
    require(1 <= min_gram_length <= max_gram_length and max_skip_count >= 0, "a gram length or skip is out of range")
    grams, lengths = _grams(pool, ngram_counts), range(min_gram_length, max_gram_length + 1)
    require(len(grams) == len(ngram_indexes) and min(ngram_indexes) >= 0, f"it needs {len(grams)} ngram_indexes")
    y = _counts(as_rows(x if x.dtype is STRING else x.astype(I64)), grams, ngram_indexes, lengths, max_skip_count)
    if frequency:
        scales, columns = weights or np.ones(int(y.shape[1])), y.shape[1]
        require(len(scales) >= columns, f"it has {len(scales)} weights for {columns} columns")
        y = elementwise(frequency, y) * constant(scales[:columns], F32)
    return y.reshape(*y.shape[-x.rank :])
