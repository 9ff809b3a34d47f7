"""Einstein summation, as a series of contractions of two operands."""

from __future__ import annotations

import operator
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from itertools import combinations
from typing import NamedTuple

from onnx_strata.dialects import index
from onnx_strata.dialects.expr import Dim, Expr
from onnx_strata.passes.formulas.language import Tensor, broadcast_shapes, compute, equal, require, size, sum_over
from onnx_strata.passes.formulas.registry import lowers

_TERM = re.compile(r"[A-Za-z]*(\.\.\.)?[A-Za-z]*")


class _Term(NamedTuple):
    labels: Sequence[str]
    tensor: Tensor


def _labels(text: str, hidden: int) -> list[str]:
    """One label for each axis. The `hidden` axes of an ellipsis are numbered from its end, as they broadcast."""
    require(bool(_TERM.fullmatch(text)), f"'{text}' in the equation must be letters and at most one ellipsis")
    front, dots, back = text.partition("...")
    return [*front, *(f".{k}" for k in reversed(range(hidden if dots else 0))), *back]


def _parse(equation: str, operands: Sequence[Tensor]) -> tuple[list[_Term], list[str]]:
    """The operands with their labels, and the labels of the result."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    texts = left.split(",")
    require(len(texts) == len(operands), f"the equation has {len(texts)} terms for {len(operands)} operands")
    terms = [_Term(_labels(text, x.rank - len(text) + len("...")), x) for text, x in zip(texts, operands)]
    for text, (labels, x) in zip(texts, terms):
        require(len(labels) == x.rank, f"'{text}' in the equation does not fit {x}")
    uses = Counter(label for term in terms for label in term.labels)
    implicit = "..." + "".join(sorted(label for label in uses if label.isalpha() and uses[label] == 1))
    result = _labels(right if arrow else implicit, sum(not label.isalpha() for label in uses))
    require(len(uses.keys() & result) == len(result), f"the labels in '{right}' must differ, and occur in an operand")
    return terms, result


def _extents(terms: Sequence[_Term]) -> dict[str, Dim]:
    """Each label's extent. It broadcasts between operands, but a diagonal must be square."""
    extents: dict[str, Dim] = {}
    for labels, x in terms:
        for label, n in zip(labels, x.shape):
            require(equal(n, x.shape[labels.index(label)]), f"the axes '{label}' of {x} differ")
            (extents[label],) = broadcast_shapes([extents.get(label, 1)], [n])
    return extents


def _all_labels(terms: Iterable[_Term]) -> list[str]:
    return list(dict.fromkeys(label for term in terms for label in term.labels))


def _contract(terms: Sequence[_Term], kept: Sequence[str], extents: Mapping[str, Dim]) -> Tensor:
    """The product of the terms, summed over every label that is not kept."""
    gone = [label for label in _all_labels(terms) if label not in kept]

    def product(*indices: Expr) -> Expr:
        at = dict(zip([*kept, *gone], indices))
        factors = (x.broadcast_at([at[c] for c in labels], [extents[c] for c in labels]) for labels, x in terms)
        return reduce(operator.mul, factors)

    inner = [extents[label] for label in gone]
    return compute([extents[label] for label in kept], lambda *i: sum_over(inner, lambda *k: product(*i, *k)))


@lowers("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    """Each label is summed as soon as nothing else needs it, and the cheapest pair is contracted first."""
    terms, result = _parse(equation, operands)
    extents = _extents(terms)

    def merged(group: Sequence[int]) -> _Term:
        own, rest = [terms[n] for n in group], [term for n, term in enumerate(terms) if n not in group]
        kept = [label for label in _all_labels(own) if label in result or label in _all_labels(rest)]
        return own[0] if [term.labels for term in own] == [kept] else _Term(kept, _contract(own, kept, extents))

    def cost(pair: Sequence[int]) -> float:
        return index.largest(size(extents[label] for label in _all_labels(terms[n] for n in pair)))

    terms = [merged([n]) for n in range(len(terms))]
    while len(terms) > 2:
        pair = min(combinations(range(len(terms)), 2), key=cost)
        terms = [merged(pair), *(term for n, term in enumerate(terms) if n not in pair)]
    return _contract(terms, result, extents)
