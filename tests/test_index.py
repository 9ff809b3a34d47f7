"""The index algebra against brute force."""

import itertools
import operator
import random

import numpy as np
import pytest

from onnx_strata.dialects import index, scalar
from onnx_strata.dialects.evaluation import Evaluator
from onnx_strata.dialects.expr import substitute
from onnx_strata.passes.formulas.checked_ranges import compares_extents, implies

N, M = index.symbol("n", 1, 5), index.symbol("m", 2, 4)
I, J, K = index.var("i", 6), index.var("j", 4), index.var("k", N)  # noqa: E741
POINTS = np.array([p for p in itertools.product(range(1, 6), range(2, 5), range(6), range(4), range(5)) if p[4] < p[0]])
VALUES = dict(zip((N, M, I, J, K), POINTS.T))


def evaluate(expr):
    return np.broadcast_to(Evaluator(VALUES, None)([expr])[0], len(POINTS))


def random_index(rng, depth):
    """An expression, and its values at every point by plain arithmetic."""
    if depth == 0:
        leaf = rng.choice([*VALUES, *VALUES, *range(-3, 9)])
        return index.lift(leaf), np.full(len(POINTS), leaf) if isinstance(leaf, int) else VALUES[leaf]
    (a, x), (b, y) = random_index(rng, depth - 1), random_index(rng, rng.randrange(depth))
    d = index.lift(rng.choice([2, 3, 4, 6, 8, 12, N, M, 2 * N, N * M, N + 1]))
    z = evaluate(d)
    return rng.choice(
        [
            lambda: (a + b, x + y),
            lambda: (a - b, x - y),
            lambda: (a * d + b, x * z + y),
            lambda: (a // d, x // z),
            lambda: (a % d, x % z),
            lambda: (a // d * d + a % d + b, x + y),
            lambda: (scalar.apply("min", a, b), np.minimum(x, y)),
            lambda: (scalar.apply("max", a, b), np.maximum(x, y)),
        ]
    )()


@pytest.mark.parametrize("seed", range(8))
def test_simplifying_keeps_values_bounds_and_comparisons(seed):
    rng = random.Random(seed)
    for _ in range(150):
        (a, x), (b, y) = random_index(rng, rng.randint(1, 4)), random_index(rng, 1)
        np.testing.assert_array_equal(evaluate(a), x, err_msg=repr(a))
        assert a.lo <= x.min() and x.max() <= a.hi, a
        for ours, plain in ((a < b, operator.lt), (a >= b, operator.ge), (scalar.apply("eq", a, b), operator.eq)):
            np.testing.assert_array_equal(evaluate(ours), plain(x, y), err_msg=f"{a} against {b}")


@pytest.mark.parametrize("seed", range(4))
def test_proofs_hold_at_every_point(seed):
    """Each claim is shifted until it is just false, which no proof may show, or just true, which some must."""
    rng, proved = random.Random(seed), 0
    for _ in range(150):
        (a, x), (b, y) = random_index(rng, rng.randint(1, 3)), random_index(rng, rng.randint(0, 2))
        claim, values = rng.choice([(a - b, x - y), (a * b, x * y), (N * b - a, VALUES[N] * y - x)])
        tight = claim - int(values.min())
        assert not index.proves(tight - 1), claim
        proved += tight.lo < 0 and index.proves(tight)
    assert proved


@pytest.mark.parametrize("seed", range(2))
def test_strides_exact_quotients_and_largest_products(seed):
    rng = random.Random(seed)
    for _ in range(200):
        (a, x), d = random_index(rng, rng.randint(1, 3)), index.lift(rng.choice([2, 3, N, M, N * M]))
        if (step := index.stride(a, J)) is not None:
            at_zero = evaluate(substitute([a], {J: index.ZERO})[0])
            np.testing.assert_array_equal(at_zero + evaluate(index.lift(step)) * VALUES[J], x, err_msg=repr(a))
        if (quotient := index.divide_exactly(a, d)) is not None:
            np.testing.assert_array_equal(evaluate(index.lift(quotient)) * evaluate(d), x, err_msg=repr(a))
        product = rng.choice([d, N, 3 * M]) * scalar.apply("min", index.lift(rng.choice([7, M])), a // d)
        assert index.largest_product(product) >= evaluate(product).max(), product


def test_ranges_remove_divisions():
    assert (4 * I + J) // 4 is I
    assert (4 * I + J) % 4 is J
    assert (I * N + K) // N is I
    assert (I * N + K) % N is K


@pytest.mark.parametrize("shape", [(2, 3, 4), (N, 4, M), (3, 1, N)])
def test_flatten_undoes_unflatten(shape):
    position = index.var("p", index.size(shape))
    assert index.flatten(index.unflatten(position, shape), shape) is position


def test_a_padding_guard_vanishes_in_the_interior():
    guard = scalar.within([I + J - 1], [7])
    assert guard is not index.TRUE
    assert substitute([guard], {I: index.var("inner", 4) + 1})[0] is index.TRUE


def test_whole_tiles_are_in_range():
    length = index.symbol("length", 1, 256)
    assert index.var("tile", length // 4) * 4 + J < length


def test_a_condition_is_as_simple_as_its_own_text_read_back():
    block = index.var("block", 2)
    patch = block * 20 + scalar.apply("min", index.var("patch", 20), 34 - block * 20)  # at most 34
    assert (4 * (patch // 7) < 19) is index.TRUE
    assert (4 * (patch // 7) + 3 < 20) is index.TRUE


def test_two_bounds_on_one_index_fold_where_they_always_or_never_hold():
    bounds = [test for n in range(1, 5) for test in (n <= I, n > I, scalar.apply("eq", I, n))]
    for a, b in itertools.product(bounds, bounds):
        both, either = evaluate(a) & evaluate(b), evaluate(a) | evaluate(b)
        assert ((a & b) is index.FALSE) == (not both.any()), (a, b)
        assert either.all() or (a | b) is not index.TRUE, (a, b)
    assert ((I >= 2) | (I < 2)) is index.TRUE


@pytest.mark.parametrize("seed", range(4))
def test_what_follows_from_a_check_holds_wherever_it_passes(seed):
    rng, proved = random.Random(seed), 0
    for _ in range(300):
        (a, x), (b, y) = random_index(rng, rng.randint(0, 2)), random_index(rng, rng.randint(0, 1))
        least = int(rng.choice(x))
        claim, values = rng.choice([(a // 2, x // 2), (a * b, x * y), (a + b, x + y), (b, y)])
        tight = claim - int(values[x >= least].min())
        if compares_extents(fact := a >= least):
            assert not (compares_extents(tight > 0) and implies([fact], tight > 0)), f"{fact} and {tight}"
            proved += compares_extents(tight >= 0) and implies([fact], tight >= 0)
    assert proved
