"""TfIdfVectorizer. The pool is a trie over the numbers of its tokens, with all edges in one sorted table."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from onnx_strata.dialects.dtypes import F32, I32, I64, STRING, DType
from onnx_strata.passes.formulas.language import Tensor, cast, constant, full, minimum, require
from onnx_strata.passes.formulas.ml.scores import as_rows
from onnx_strata.passes.formulas.operands import chosen
from onnx_strata.passes.formulas.registry import lowers
from onnx_strata.passes.formulas.routine import Routine
from onnx_strata.passes.formulas.structure.lookup import look_up, positions


def _grams(pool: list[Any], starts: list[int]) -> list[list[Any]]:
    grams = []
    for n, (start, stop) in enumerate(pairwise([*starts, len(pool)]), 1):
        whole = 0 <= start <= stop <= len(pool) and (stop - start) % n == 0
        require(whole, f"ngram_counts does not cut out whole {n}-grams")
        grams += [pool[k : k + n] for k in range(start, stop, n)]
    return grams


class _Trie:
    """The n-grams of some lengths. Node 0 is the root, and the edge from a node has the key token << 32 | node."""

    def __init__(self, grams: list[list[Any]], lengths: range) -> None:
        self.tokens = {token: n for n, token in enumerate(dict.fromkeys(token for gram in grams for token in gram))}
        self.edges: dict[int, int] = {}
        ends: dict[int, int] = {}
        for position, gram in enumerate(grams):
            if len(gram) in lengths:
                last = 0
                for token in gram:
                    last = self.edges.setdefault(self.tokens[token] << 32 | last, len(self.edges) + 1)
                require(last not in ends, f"its pool has {gram} twice")
                ends[last] = position
        self._ends = [ends.get(node, -1) for node in range(len(self.edges) + 1)]

    def by_node(self, values: Sequence[float], dtype: DType) -> Tensor:
        """For each node, the value of the n-gram that ends there, or -1."""
        return constant(np.append(values, -1)[self._ends], dtype)


def _totals(x: Tensor, trie: _Trie, columns: list[int], weights: list[float], skips: int, once: bool) -> Tensor:
    """For each row, the weights of its n-grams in their columns: summed over all occurrences, or taken `once`."""
    column_of, weight_of = trie.by_node(columns, I32), trie.by_node(weights, F32)
    tokens, r = positions(x, list(trie.tokens)), Routine()
    y, (rows, width) = r.copy(full([x.shape[0], max(columns) + 1], 0, F32)), x.shape
    for row, skip, start in r.ranges([rows, minimum(skips + 1, width), width]):
        node, k = r.variable(cast(0, I32)), r.variable(start)
        with r.repeat((node.get >= 0) & (k.get < width)):
            node.set(look_up(r, cast(tokens.at(row, k.get), I64) << 32 | cast(node.get, I64), trie.edges))
            with r.when((node.get >= 0) & ((skip < 1) | (k.get > start))):  # a 1-gram counts once, not once per skip
                column = r.let(column_of[node.get])
                y[row, column] = weight_of[node.get] if once else y[row, column] + weight_of[node.get]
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
    """The weights go by position in the pool, as specified. ONNX's reference takes them by output column."""
    once = chosen("mode", mode, {"TF": False, "TFIDF": False, "IDF": True})
    pool: list[Any] = (pool_strings if x.dtype is STRING else pool_int64s) or []
    require(bool(pool) and not (pool_strings and pool_int64s), f"it needs one pool, of the kind of {x}")
    require(1 <= min_gram_length <= max_gram_length and max_skip_count >= 0, "a gram length or skip is out of range")
    grams, lengths = _grams(pool, ngram_counts), range(min_gram_length, max_gram_length + 1)
    require(len(grams) == len(ngram_indexes) and min(ngram_indexes) >= 0, f"it needs {len(grams)} ngram_indexes")
    require(len(weights or grams) == len(grams), f"it needs {len(grams)} weights")
    weights = weights if weights and mode != "TF" else [1.0] * len(grams)
    rows = as_rows(x if x.dtype is STRING else x.astype(I64))
    y = _totals(rows, _Trie(grams, lengths), ngram_indexes, weights, max_skip_count, once)
    return y.reshape(*y.shape[-x.rank :])
