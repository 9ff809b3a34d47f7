"""What follows from the checks that a call has already passed, such as that a convolution's output is not empty."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable

from onnx_strata.dialects import index, scalar
from onnx_strata.dialects.expr import Expr, substitute


def compares_extents(condition: Expr) -> bool:
    return condition.op == "nonneg" and not condition.reads


def implies(checked: Iterable[Expr], goal: Expr) -> bool:
    """Whether an inequality of extents can be shown to hold wherever all of the `checked` ones do."""
    related = [fact for fact in checked if not fact.vars.isdisjoint(goal.vars)]
    least: dict[Expr, float] = {}
    for fact in related:
        if len(symbols := index.symbols([fact])) == 1:
            least[symbols[0]] = max(least.get(symbols[0], symbols[0].lo), _least(symbols[0], fact))
    narrowed = {symbol: index.symbol(symbol.name, lo, symbol.hi) for symbol, lo in least.items()}
    if substitute([goal], narrowed)[0] is index.TRUE:
        return True
    return any(index.proves(_margin(goal) - _margin(fact)) for fact in related)


def _least(symbol: Expr, fact: Expr) -> int:
    """A value of the symbol below which the fact fails."""

    def may_hold(most: int) -> bool:
        return substitute([fact], {symbol: index.symbol(symbol.name, symbol.lo, most)})[0] is not index.FALSE

    if "least" not in fact.memo:
        values = range(int(symbol.lo), int(min(symbol.hi, scalar.INDEX_LIMIT)))
        fact.memo["least"] = values.start + bisect_left(values, True, key=may_hold)
    return fact.memo["least"]


def _margin(inequality: Expr) -> Expr:
    """An index that is negative just where the inequality fails:  x // d + c >= 0  ->  x + c * d"""
    (margin,) = inequality.args
    for atom in index.atoms(margin):
        if atom.op == "floordiv" and atom.args[1].lo > 0 and (rest := margin - atom).op == "const":
            return atom.args[0] + rest * atom.args[1]
    return margin
