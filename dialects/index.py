"""Index algebra: integer polynomials that know their ranges.

An index is kept as a sum of products of atoms. An atom is a variable, a symbol, a quotient, a remainder, a minimum, a
maximum, or any other index-typed expression. Division rounds down, and a divisor is never negative; dividing by zero
gives zero.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, wraps
from typing import Any

from onnx_strata.dialects import limits
from onnx_strata.dialects.dtypes import BOOL, INDEX
from onnx_strata.dialects.expr import Dim, Expr, Op, node, to_dim

Monomial = tuple[Expr, ...]
Terms = dict[Monomial, int]

_PROOF_DEPTH = 8


def lift(value: Dim) -> Expr:
    return value if isinstance(value, Expr) else _literal(int(value))


@lru_cache(maxsize=1 << 12)
def _literal(number: int) -> Expr:
    return node("const", (), number, INDEX, lambda: (number, number))


def _remembered(function: Callable[[Expr, Expr], Expr]) -> Callable[[Expr, Expr], Expr]:
    """Caches the results, but for those with loads in them, which would keep a module's tensors alive."""
    cached = lru_cache(maxsize=1 << 12)(function)
    return wraps(function)(lambda a, b: function(a, b) if a.reads or b.reads else cached(a, b))


ZERO, ONE = lift(0), lift(1)
TRUE = node("const", (), True, BOOL, lambda: (1, 1))
FALSE = node("const", (), False, BOOL, lambda: (0, 0))


def var(name: str, extent: Dim) -> Expr:
    """A loop counter in [0, extent)."""
    limit = lift(extent)
    return node("var", (limit,), name, INDEX, lambda: (0, max(limit.hi - 1, 0)))


def extent(variable: Expr) -> Dim:
    return to_dim(variable.args[0])


def extents(axes: Iterable[Expr]) -> list[Dim]:
    return [extent(axis) for axis in axes]


def symbol(name: str, lo: float = 0, hi: float = math.inf) -> Expr:
    """A run-time extent in [lo, hi]."""
    return node("symbol", (), (name, lo, hi), INDEX, lambda: (lo, hi))


def symbols(exprs: Iterable[Dim]) -> list[Expr]:
    """The symbols in `exprs`, by name."""
    found = {v for expr in exprs if isinstance(expr, Expr) for v in expr.vars if v.op == "symbol"}
    return sorted(found, key=lambda v: v.attr)


def largest(value: Dim) -> Any:
    """An upper bound: an integer, or infinity."""
    return value.hi if isinstance(value, Expr) else value


def largest_product(value: Dim) -> Any:
    """`largest` for a product of extents, which knows that a * min(b, n // a) is at most n."""
    if not isinstance(value, Expr) or len(terms(value)) != 1 or value.lo < 0:
        return largest(value)
    ((monomial, factor),) = terms(value).items()
    if not monomial or any(atom.lo < 0 for atom in monomial):
        return value.hi
    last = max(monomial, key=lambda atom: atom.height)
    others = Counter(monomial) - Counter([last])
    bounds = [value.hi]
    for limit in last.args if last.op == "min" else [last]:
        if limit.op == "floordiv" and limit.args[0].lo >= 0 and len(terms(limit.args[1])) == 1:
            (divisor,) = terms(limit.args[1])
            rest = _plain({tuple((others - Counter(divisor)).elements()): factor})
            bounds.append(_times(largest_product(limit.args[0]), largest_product(rest)))
    return min(bounds)


def terms(expr: Expr) -> Terms:
    """The coefficient of each product of atoms; `()` keys the constant. Do not mutate the result."""
    if expr.op == "const":
        return {(): expr.integer} if expr.integer else {}
    if expr.op != "poly":
        return {(expr,): 1}
    if "terms" not in expr.memo:
        expr.memo["terms"] = {tuple(expr.args[i] for i in places): factor for factor, places in expr.monomials}
    return expr.memo["terms"]


def _order(atom: Expr) -> tuple[int, str, int]:
    return (0, atom.attr, atom.digest) if atom.op == "var" else (1, "", atom.digest)


def _times(a: Any, b: Any) -> Any:
    return a * b if a and b else 0  # 0 * inf is 0 here


def _interval(parts: Terms) -> tuple[Any, Any]:
    total_lo = total_hi = 0
    for monomial, factor in parts.items():
        lo = hi = factor
        for atom in monomial:
            corners = [_times(a, b) for a in (lo, hi) for b in (atom.lo, atom.hi)]
            lo, hi = min(corners), max(corners)
        total_lo, total_hi = total_lo + lo, total_hi + hi
    return total_lo, total_hi


def _plain(parts: Terms) -> Expr:
    parts = {monomial: factor for monomial, factor in parts.items() if factor}
    if len(parts) <= 1:
        monomial, factor = next(iter(parts.items()), ((), 0))
        if not monomial:
            return lift(factor)
        if factor == 1 and len(monomial) == 1:
            return monomial[0]
    ordered = sorted(parts, key=lambda m: (-len(m), -abs(parts[m]), [_order(atom) for atom in m]))
    places = {atom: i for i, atom in enumerate(dict.fromkeys(atom for m in ordered for atom in m))}
    attr = tuple((parts[m], tuple(places[atom] for atom in m)) for m in ordered)
    return node("poly", tuple(places), attr, INDEX, lambda: _interval(parts))


def from_terms(parts: Terms) -> Expr:
    poly = _plain(parts)
    if poly.op != "poly" or divisions(poly) < 2:
        return poly
    if "recombined" not in poly.memo:
        poly.memo["recombined"] = _recombine(poly)
    return poly.memo["recombined"]


def _sum(left: Terms, right: Terms, scale: int = 1) -> Terms:
    total = dict(left)
    for monomial, factor in right.items():
        total[monomial] = total.get(monomial, 0) + scale * factor
    return total


def _product(left: Terms, right: Terms) -> Terms:
    degree = max(map(len, left), default=0) + max(map(len, right), default=0)
    if degree > 2 and len(left) * len(right) * degree > limits.limit("factors"):
        raise limits.LimitError("factors", "a product of extents or indices, multiplied out,")
    total: Terms = {}
    for a, p in left.items():
        for b, q in right.items():
            monomial = tuple(sorted(a + b, key=_order)) if a and b else a or b
            total[monomial] = total.get(monomial, 0) + p * q
    return total


def add(a: Expr, b: Expr, scale: int = 1) -> Expr:
    return a if b is ZERO else from_terms(_sum(terms(a), terms(b), scale))


@_remembered
def mul(a: Expr, b: Expr) -> Expr:
    return a if b is ONE else b if a is ONE else from_terms(_product(terms(a), terms(b)))


def with_atoms(poly: Expr, atoms: Sequence[Expr]) -> Expr:
    """The polynomial with other expressions in place of its atoms."""
    total: Terms = {}
    for factor, places in poly.monomials:
        term: Terms = {(): factor}
        for place in places:
            term = _product(term, terms(atoms[place]))
        total = _sum(total, term)
    return from_terms(total)


def atoms(expr: Expr) -> tuple[Expr, ...]:
    """The factors of its terms, each once."""
    return expr.args if expr.op == "poly" else () if expr.op == "const" else (expr,)


def divisions(expr: Expr) -> int:
    """How many of its atoms are quotients or remainders."""
    return sum(atom.op in ("floordiv", "mod") for atom in atoms(expr))


def _split_on(expr: Expr, atom: Expr) -> tuple[Expr, Expr] | None:
    """(a, b) with expr = a * atom + b, unless the atom is raised to a power."""
    slope: Terms = {}
    rest: Terms = {}
    for monomial, factor in terms(expr).items():
        others = tuple(other for other in monomial if other is not atom)
        if len(others) < len(monomial) - 1:
            return None
        (slope if len(others) < len(monomial) else rest)[others] = factor
    return _plain(slope), _plain(rest)


def stride(expr: Expr, variable: Expr) -> Dim | None:
    """How much `expr` grows per step of `variable`, or None where that is not the same for every step."""
    if variable not in expr.vars:
        return 0
    if any(atom.op != "var" and variable in atom.vars for atom in atoms(expr)):
        return None
    parts = _split_on(expr, variable)
    return None if parts is None else to_dim(parts[0])


def usual_stride(expr: Expr, variable: Expr) -> Dim | None:
    """`stride` when nothing broadcasts at run time. An axis of n elements that may do so steps by min(n - 1, 1)."""
    if not isinstance(step := stride(expr, variable), Expr):
        return step
    ones = [ONE if atom.op == "min" and atom.args[1] is ONE else atom for atom in atoms(step)]
    return to_dim(with_atoms(step, ones) if step.op == "poly" else ones[0])


def _recombine(poly: Expr) -> Expr:
    """d * (x // d) + x % d  ->  x,  and  d * (x // d % e) + x % d  ->  x % (d * e)"""
    remainders = [atom for atom in poly.args if atom.op == "mod"]
    for low in remainders:
        if (parts := _split_on(poly, low)) is None:
            continue
        (x, d), (scale, rest) = low.args, parts
        quotient = floordiv(x, d)
        options = [(quotient, x)]
        options += [(h, mod(x, d * h.args[1])) for h in remainders if h is not low and mod(quotient, h.args[1]) is h]
        for high, whole in options:
            change = _sum(terms(whole), _product(terms(d), terms(high)), -1)
            merged = _plain(_sum(terms(rest), _product(terms(scale), change)))
            if divisions(merged) < divisions(poly) and all(a not in atoms(merged) for a in atoms(high) if divisions(a)):
                return from_terms(terms(merged))
    return poly


def _divide(x: Expr, d: Expr) -> tuple[Expr, Expr]:
    """(q, r) with x = q * d + r, taking into q the terms that d divides."""
    (lead, lead_factor), *lower = terms(d).items()
    quotient: Terms = {}
    rest = terms(x)
    for _ in range(4 if lower else 1):
        step: Terms = {}
        for monomial, factor in rest.items():
            if factor and factor % lead_factor == 0 and not Counter(lead) - Counter(monomial):
                step[tuple((Counter(monomial) - Counter(lead)).elements())] = factor // lead_factor
        quotient, rest = _sum(quotient, step), _sum(rest, _product(step, terms(d)), -1)
    if lower and len(terms(_plain(rest))) > len(terms(x)):
        return ZERO, x
    return _plain(quotient), _plain(rest)


def divide_exactly(x: Dim, d: Dim) -> Dim | None:
    """x / d where the terms show that d divides x."""
    if d == 0:
        return None
    quotient, rest = _divide(lift(x), lift(d))
    return to_dim(quotient) if rest is ZERO else None


def _known_quotient(x: Expr, d: Expr) -> int | None:
    if d.op == "const" and x.hi - x.lo < d.integer and x.lo // d.integer == x.hi // d.integer:
        return int(x.lo) // d.integer
    return 0 if x.lo >= 0 and proves(d - 1 - x) else None


def _common_factor(x: Expr, d: Expr) -> tuple[Expr, Expr, Expr, Expr] | None:
    """(g, a, b, e) with x = g * a + b, 0 <= b < g and d = g * e."""
    if len(terms(d)) != 1:
        return None
    ((d_atoms, d_factor),) = terms(d).items()
    for monomial, factor in terms(x).items():
        g = _plain({tuple((Counter(monomial) & Counter(d_atoms)).elements()): math.gcd(factor, d_factor)})
        if monomial and g is not ONE and g is not d and g.lo > 0:
            a, b = _divide(x, g)
            if (carry := _known_quotient(b, g)) is not None:
                return g, a + carry, b - carry * g, _divide(d, g)[0]
    return None


def _is_positive(d: Expr, x: Expr) -> bool:
    """Whether d > 0 wherever x is divided by it. An extent that divides a loop counter is one of that loop's."""
    return d.lo > 0 or any(v.op == "var" for v in x.vars)


@_remembered
def floordiv(x: Expr, d: Expr) -> Expr:
    if d is ZERO or x is ZERO:
        return ZERO
    whole, x = _divide(x, d) if _is_positive(d, x) else (ZERO, x)
    if (known := _known_quotient(x, d)) is not None:
        return whole + known
    if (factored := _common_factor(x, d)) is not None:
        return whole + floordiv(factored[1], factored[3])
    if x.op == "mod" and (digits := divide_exactly(x.args[1], d)) is not None:
        return whole + mod(floordiv(x.args[0], d), lift(digits))
    for inner in atoms(x):
        if inner.op == "floordiv" and inner.args[1].lo > 0 and (parts := _split_on(x, inner)) and parts[0] is ONE:
            return whole + floordiv(inner.args[0] + parts[1] * inner.args[1], inner.args[1] * d)

    def bounds() -> tuple[Any, Any]:
        divisors = (max(d.lo, 1), min(max(d.hi, 1), 1 << 62))
        corners = [a if math.isinf(a) else a // b for a in (x.lo, x.hi) for b in divisors] + [0] * (d.lo <= 0)
        return min(corners), max(corners)

    return whole + node("floordiv", (x, d), None, INDEX, bounds)


@_remembered
def mod(x: Expr, d: Expr) -> Expr:
    if d is ZERO:
        return x
    if _is_positive(d, x):
        x = _divide(x, d)[1]
    if (known := _known_quotient(x, d)) is not None:
        return x - known * d
    if (factored := _common_factor(x, d)) is not None:
        g, a, b, e = factored
        return g * mod(a, e) + b
    if x.op == "mod" and divide_exactly(x.args[1], d) is not None:
        return mod(x.args[0], d)

    def bounds() -> tuple[Any, Any]:
        if not _is_positive(d, x):
            return min(x.lo, 0), max(x.hi, d.hi - 1)
        return 0, min(d.hi - 1, x.hi if x.lo >= 0 else math.inf)

    return node("mod", (x, d), None, INDEX, bounds)


def extreme(op: Op, a: Expr, b: Expr) -> Expr:
    """The "min" or "max" of two indices."""
    for low, high in ((a, b), (b, a)):
        if proves(high - low):
            return low if op == "min" else high
    pick = min if op == "min" else max
    args = tuple(sorted((a, b), key=lambda e: (e.op == "const", e.digest)))
    return node(op, args, None, INDEX, lambda: (pick(a.lo, b.lo), pick(a.hi, b.hi)))


def nonnegative(x: Expr) -> Expr:
    """The condition x >= 0, the one form that an inequality of indices takes."""
    if proves(x):
        return TRUE
    if proves(-1 - x):
        return FALSE
    parts = terms(x)
    if (common := math.gcd(*(factor for monomial, factor in parts.items() if monomial))) > 1:
        return nonnegative(_plain({monomial: factor // common for monomial, factor in parts.items()}))
    return node("nonneg", (x,), None, BOOL)


def is_zero(x: Expr) -> Expr:
    """The condition x == 0."""
    if x is ZERO:
        return TRUE
    if terms(x).get((), 0) % (math.gcd(*(factor for monomial, factor in terms(x).items() if monomial)) or 1):
        return FALSE  # as 2 * n - 1 is odd
    if proves(x):
        return nonnegative(-x)
    if proves(-x):
        return nonnegative(x)
    return node("zero", (x if next(iter(terms(x).values())) > 0 else -x,), None, BOOL)


def proves(x: Expr, depth: int = _PROOF_DEPTH) -> bool:
    """Whether x >= 0 can be shown, by replacing one atom after another with its worst case."""
    if x.lo >= 0 or x.hi < 0 or depth == 0:
        return x.lo >= 0
    if all(atom.op == "var" and atom.args[0].op == "const" for atom in atoms(x)):
        return False
    key = f"proves{depth}"
    if key not in x.memo:
        x.memo[key] = False  # building the cases may ask the same question
        x.memo[key] = any(all(proves(goal, depth - 1) for goal in goals) for goals in _worst_cases(x, depth))
    return x.memo[key]


def _worst_cases(x: Expr, depth: int) -> Iterable[list[Expr]]:
    """Alternative lists of goals, each of which implies x >= 0."""
    atom = max(atoms(x), key=lambda a: (a.height, a.digest))
    if (parts := _split_on(x, atom)) is None:
        return
    slope, rest = parts
    rising = proves(slope, depth - 1)
    if not rising and not proves(-slope, depth - 1):
        return
    if atom.op in ("min", "max"):
        goals = [slope * arg + rest for arg in atom.args]
        yield from [goals] if rising == (atom.op == "min") else [[goal] for goal in goals]
        return
    if not rising and (atom.op == "var" or (atom.op == "mod" and atom.lo == 0 and atom.args[1].lo > 0)):
        yield [slope * (atom.args[-1] - 1) + rest]
    if atom.op == "floordiv" and atom.args[1].lo > 0:
        top, d = atom.args
        yield [slope * (top - d + 1 if rising else top) + d * rest + d - 1]
    if not math.isinf(limit := atom.lo if rising else atom.hi):
        yield [slope * limit + rest]


def size(shape: Iterable[Dim]) -> Dim:
    """The number of elements."""
    total: Dim = 1
    for dim in shape:
        total = total * dim
    return to_dim(total)


def flatten(indices: Sequence[Dim], shape: Sequence[Dim]) -> Expr:
    """The row-major position of an element."""
    total: Terms = {}
    for position, dim in zip(indices, shape, strict=True):
        total = _sum(_product(total, terms(lift(dim))), terms(lift(position)))
    return from_terms(total)


def unflatten(position: Dim, shape: Sequence[Dim]) -> tuple[Expr, ...]:
    """The indices of the element at a row-major position."""
    rest, digits = lift(position), []
    for dim in reversed(shape[1:]):
        digits.append(rest % dim)
        rest = rest // dim
    return (ZERO if shape[0] == 1 else rest, *reversed(digits)) if shape else ()


def points(axes: Iterable[Expr]) -> Dim:
    """How many steps a nest of loops over the axes takes."""
    return size(extents(axes))


def most_points(axes: Iterable[Expr]) -> Any:
    """`points` with every extent at its upper bound: an integer, or infinity."""
    return math.prod(map(largest, extents(axes)))


def step_number(axes: Sequence[Expr]) -> Expr:
    """Counts the steps of a nest of loops over the axes, the first outermost."""
    return flatten(axes, extents(axes))


def at_step(number: Dim, axes: Sequence[Expr]) -> dict[Expr, Expr]:
    """What each axis is at the step with this `step_number`."""
    return dict(zip(axes, unflatten(number, extents(axes))))


def ceildiv(x: Dim, d: Dim) -> Dim:
    return to_dim((x + d - 1) // d)
