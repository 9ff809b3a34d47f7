"""The algorithms that compute a nest: what each needs, when it pays, and the rules and options of its fields."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from itertools import accumulate
from operator import mul
from typing import NamedTuple

import numpy as np

from onnx_strata.dialects import index, scalar
from onnx_strata.dialects.diagnostics import CompileError
from onnx_strata.dialects.dtypes import F32, I32
from onnx_strata.dialects.expr import Dim, Expr
from onnx_strata.dialects.primitives import REDUCERS
from onnx_strata.dialects.schedule import ALL_ROWS, Schedule
from onnx_strata.dialects.targets import PORTABLE_LANES, Matrix
from onnx_strata.passes.calls.hand_offs import TileHandOff, hand_offs_in_use
from onnx_strata.passes.contraction import Contraction
from onnx_strata.passes.loop.building import even_turn
from onnx_strata.passes.loop.dots.kernel import build_dot
from onnx_strata.passes.loop.dots.patch import activations_for, lies_in_place, reads_anywhere
from onnx_strata.passes.loop.dots.staging import staged
from onnx_strata.passes.loop.scheduling import costs
from onnx_strata.passes.loop.scheduling.choices import Choices
from onnx_strata.passes.loop.scheduling.costs import Shape
from onnx_strata.passes.loop.scheduling.tile_calls import accepts, build_calls, choose_calls
from onnx_strata.passes.loop.tiling.direct import build_direct, packed_load
from onnx_strata.passes.loop.tiling.nests import Nest, Replacement
from onnx_strata.passes.loop.tiling.nibbles import as_nibbles, build_packed
from onnx_strata.passes.loop.tiling.partial_sums import build_partial_sums
from onnx_strata.passes.loop.tiling.tiler import counter_of, row_axes
from onnx_strata.passes.loop.vectorize import VECTOR_TYPES
from onnx_strata.passes.loop.winograd.kernel import as_convolution, build_winograd

_MOST_ROWS, _MOST_VECTORS, _MOST_SUMS, _MOST_UNROLLED = 32, 32, 128, 128
_FEW_STEPS = 4
"""A run of up to so many matrix instructions on vectors is unrolled whole."""
_FEW_ROWS = 16
"""Up to this many, decoding packed weights for each tile costs less than storing them."""


class Algorithm(NamedTuple):
    needs: str
    applies: Callable[[Nest], bool]
    pays: Callable[[Nest], bool]
    """Whether it is better than those after it."""
    choose: Callable[[Nest, Choices], object]
    build: Callable[[Nest, Schedule], Replacement] | None


def schedule_for(nest: Nest, choices: Choices, among: Collection[str] | None = None) -> Schedule:
    """Raises `ScheduleError` for a given field that breaks a rule."""
    wanted, known = str(choices.given.get("algorithm")), all_algorithms()
    rule = f"it needs {known[wanted].needs}" if wanted in known else f"the algorithms are {', '.join(known)}"
    possible = [name for name, each in known.items() if name in (among or known) and each.applies(nest)]
    best = wanted if wanted in possible else next(name for name in possible if known[name].pays(nest))
    known[choices.pick("algorithm", [best, *possible], rule)].choose(nest, choices)
    target = nest.settings.machine
    if any(nest.contraction.is_constant(load) for load in nest.contraction.loads) and nest.reductions and target.caches:
        choices.pick("prefetch", [costs.prefetch_distance(target, nest.program.weight_bytes), 0, 1, 2])
    if nest.settings.threads > 1:
        loops = [counter_of(nest.product or nest.contraction, name) for name in choices.made.get("order", ())]
        loops += ["block"] if choices.made.get("block") else []
        choices.pick("threads", ["auto", "none", *loops])
    return choices.schedule()


def _pick_tile(choices: Choices, shapes: Iterable[Shape], unit: Shape, field: str = "tile") -> Shape:
    """`unit` is the rows and the columns of one register of sums."""

    def allows(tile: Shape) -> bool:
        (down, rest), (across, other) = divmod(tile[0], unit[0]), divmod(tile[1], unit[1])
        is_small = 0 < down <= _MOST_ROWS and 0 < across <= _MOST_VECTORS and down * across <= _MOST_SUMS
        return is_small and not rest and not other

    rule = (
        f"it is [rows, columns] in whole registers of {unit[0]} by {unit[1]}: "
        f"up to {_MOST_ROWS} down, {_MOST_VECTORS} across and {_MOST_SUMS} in all"
    )
    return choices.pick(field, [(rows * unit[0], vectors * unit[1]) for rows, vectors in shapes], rule, allows)


def _pick_unroll(choices: Choices, extents: Sequence[Dim], usual: int = 1) -> None:
    """`extents` are those of the depth's loops."""
    if extents and isinstance(extents[-1], int):
        whole = accumulate((int(min(index.largest(n), 1 << 20)) for n in reversed(extents)), mul)
        options = [*(n for n in (1, 2, 3, 4, 6, 8, 16) if extents[-1] % n == 0), *(n for n in whole if 0 < n <= 64)]
        rule = f"it counts steps, from 1 to {_MOST_UNROLLED}"
        choices.pick("unroll", [usual, *options], rule, lambda steps: 0 < steps <= _MOST_UNROLLED)


def _pick_rows(choices: Choices, contraction: Contraction, names: Sequence[str], cycles: Callable[[Dim], float]) -> Dim:
    """Picks the axis of the tile's rows, and gives their number. The first of the `names` has the nearest."""
    rows = {name: index.points(row_axes(contraction, name)) for name in names}
    along = choices.pick(
        "along", sorted(rows, key=lambda n: cycles(rows[n]) * (1 if n == names[0] else costs.FAR_ROWS))
    )
    return rows[along]


def _pick_loops(
    nest: Nest, choices: Choices, contraction: Contraction, outer: Sequence[Expr], weight_bytes: float
) -> None:
    """Picks the order and the cache block. The loops are the rows', the column's and those of `outer`."""
    along, height, target = choices.made["along"], choices.made["tile"][0], nest.settings.machine
    cut, column = row_axes(contraction, along), contraction.column.name
    extents = {axis.name: index.extent(axis) for axis in contraction.rows if axis not in cut} | {
        along: index.points(cut)
    }
    loaded = sum(
        nest.bytes[name] for name in {load.buffer for load in contraction.activations if load.buffer in nest.bytes}
    )
    loaded /= max(
        index.most_points(a for a in contraction.batch if any(a in x.vars for x in contraction.activations)), 1
    )
    inside, block = costs.rows_per_panel(target, weight_bytes, loaded, list(extents.values()), height)
    others = [a.name for a in contraction.axes if a not in cut and (a in outer or a in contraction.rows)]
    rows = [*others, along] if along else others
    inner = [name for name in list(extents)[len(extents) - inside :] if name]
    usual = (*(name for name in rows if name not in inner), column, *inner)
    orders = [usual, *((*rows[:n], column, *rows[n:]) for n in range(len(rows), -1, -1))]
    rule = f"it names each of {', '.join(usual)} once"
    order = choices.pick("order", orders, rule, lambda order: sorted(order) == sorted(usual))
    if order[-1] != column:
        blocked = order[order.index(column) + 1]
        unit = height if blocked == along else 1
        tiles = math.ceil(min(index.largest(extents.get(blocked, 1)), 1 << 20) / unit)
        options = [math.ceil(tiles / n) * unit for n in (2, 3, 4, 7, 8, 16, 32) if n <= tiles]
        rule = "it counts steps of the loop within the column's, or is 0 for all"
        choices.pick("block", [block if order == usual else 0, 0, *options], rule, lambda steps: 0 <= steps < 1 << 24)


def _vectors(contraction: Contraction, lanes: int) -> int:
    return max(math.ceil(min(index.most_points([contraction.column]), 1 << 16) / lanes), 1)


def _has_vectors(nest: Nest) -> bool:
    return nest.settings.machine.lanes > 1 and all(write.dtype in VECTOR_TYPES for write in nest.writes)


def _is_contiguous(loads: Iterable[Expr], axis: Expr) -> bool:
    """Whether each load stays where it is along the axis, or moves to the next element."""
    return all(index.usual_stride(scalar.address(load), axis) in (0, 1) for load in loads)


def _is_rectangular(nest: Nest) -> bool:
    return all(index.lift(extent).vars.isdisjoint(nest.axes) for extent in index.extents(nest.axes))


def _direct_applies(nest: Nest) -> bool:
    return bool(nest.axes) and _is_rectangular(nest) and (_has_vectors(nest) or nest.settings.machine.lanes == 1)


def _direct_pays(nest: Nest) -> bool:
    """Without vectors or sums, only long contiguous runs of one float formula gain, on an unknown processor."""
    contraction, packed = nest.contraction, packed_load(nest)
    is_contiguous = _is_contiguous((load for load in contraction.loads if load is not packed), contraction.column)
    if nest.reductions or _has_vectors(nest):
        return is_contiguous or not nest.reductions
    is_one_formula = len(nest.body) == 1 and all(write.dtype is F32 for write in nest.writes)
    is_long = index.most_points([contraction.column]) >= 4 * PORTABLE_LANES
    return nest.settings.machine.portable and not nest.settings.compact and is_one_formula and is_long and is_contiguous


def _choose_direct(nest: Nest, choices: Choices) -> None:
    contraction, target = nest.contraction, nest.settings.machine
    vectors, weight_bytes = _vectors(contraction, target.lanes), 0.0
    names = [axis.name for axis in reversed(contraction.rows or contraction.batch)] or [""]
    if not nest.reductions:
        choices.pick("along", [""])
        shapes = [(1, n * (2 * PORTABLE_LANES if target.portable else 1)) for n in (1, 2, 4) if n == 1 or n <= vectors]
    elif contraction.is_outer_product:

        def cycles(rows: Dim) -> float:
            best = costs.product_shapes(target, rows, vectors)[0]
            return 1 if target.portable else costs.tile_cycles(target, rows, vectors, best)

        rows = _pick_rows(choices, contraction, names if contraction.rows else [""], cycles)
        shapes = costs.product_shapes(target, rows, vectors)
        weight_bytes = 4 * index.most_points([contraction.column, *contraction.depth])
    else:
        shapes = costs.stencil_shapes(target, _pick_rows(choices, contraction, names, lambda _: 1), vectors)
    if choices.made["along"]:
        _pick_tile(choices, shapes, (1, target.lanes))
    else:
        tiles = [(1, n * target.lanes) for _, n in shapes]
        rule = f"it has one row, and up to {_MOST_VECTORS} vectors of {target.lanes} columns"
        choices.pick("tile", tiles, rule, [(1, (n + 1) * target.lanes) for n in range(_MOST_VECTORS)].__contains__)
    _pick_loops(nest, choices, contraction, contraction.batch, weight_bytes)
    _pick_unroll(choices, index.extents(contraction.depth))


def _partial_sums_apply(nest: Nest) -> bool:
    if not nest.reductions or len(nest.writes) != 1 or not _is_rectangular(nest) or scalar.subscripts(nest.writes[0]):
        return False
    step, depth, settings = nest.writes[0].args[0], nest.reductions[-1].var, nest.settings
    is_one_nest = all(outer.is_ancestor(nest.reductions[-1]) for outer in nest.reductions)
    if (
        step.op not in REDUCERS
        or nest.total not in step.args
        or depth in nest.contraction.guard.vars
        or not is_one_nest
    ):
        return False
    if settings.strict_float and step.dtype.is_float and step.op in ("add", "mul"):
        return False
    # C compilers reorder integers by themselves.
    has_lanes = step.dtype.is_float if settings.machine.portable else _has_vectors(nest)
    return has_lanes and _is_contiguous(nest.contraction.loads, depth)


def _partial_sums_pay(nest: Nest) -> bool:
    target, contraction = nest.settings.machine, nest.contraction
    shortest = 4 * PORTABLE_LANES if target.portable else target.lanes / 2
    if index.most_points(contraction.depth[-1:]) < shortest or (target.portable and nest.settings.compact):
        return False
    return not nest.axes or not _is_contiguous(contraction.loads, contraction.column)


def _choose_partial_sums(nest: Nest, choices: Choices) -> None:
    target, names = nest.settings.machine, tuple(axis.name for axis in nest.axes)
    choices.pick("along", names[-1:] or [""])
    rows = 1 if target.portable else max(index.most_points(nest.axes[-1:]), 1)
    lanes = PORTABLE_LANES if target.portable else target.lanes
    choices.pick("tile", [(int(min(rows, height)), lanes) for height in (4, 1, 2, 3, 6, 8)])
    choices.pick("order", [names])


def _matrices(nest: Nest, among: Sequence[Matrix] = ()) -> list[int]:
    """The instructions, by default of the target, whose types hold the operands."""
    product, matrices = nest.product, among or nest.settings.machine.matrices
    if product is None or not _is_rectangular(nest) or 0 in index.extents([product.column, *product.depth]):
        return []

    def holds(matrix: Matrix) -> bool:
        if matrix.sums is I32:
            low, high = nest.value_range(product.weight)
            return matrix.weights.limits[0] <= low and high <= matrix.weights.limits[1]
        weights = nest.values_in(product.weight)
        is_exact = np.isfinite(weights).all() and (weights.astype(matrix.weights.numpy) == weights).all()
        return is_exact and not nest.settings.strict_float

    own = [n for n, each in enumerate(matrices) if each.sums is nest.total.dtype and activations_for(product, each)]
    return [n for n in own if holds(matrices[n])]


def _dot_pays(nest: Nest) -> bool:
    """If the columns fill a quarter of the instruction's."""
    assert nest.product is not None
    return 4 * index.most_points([nest.product.column]) >= nest.settings.machine.matrices[_matrices(nest)[0]].columns


def _choose_dot(nest: Nest, choices: Choices) -> None:
    product, settings, target = nest.product, nest.settings, nest.settings.machine
    matrix = target.matrices[choices.pick("instruction", _matrices(nest))]
    x = product and activations_for(product, matrix)
    assert product and x
    in_place = lies_in_place(product, matrix, x.value)
    copy = staged(product, matrix, x, target.lanes) if reads_anywhere(matrix) and target.lanes > 1 else None
    ways = {"in-place": in_place, "staged": copy is not None, "gathered": True}
    # Only a large core has the registers for several runs.
    pays = {"in-place": len(product.depth) == 1 or target.spends_memory, "gathered": True}
    fits = copy is not None and copy.type.capacity * matrix.activations.bits <= 8 * target.last_cache
    pays["staged"] = fits and target.spends_memory and settings.ram_limit is None
    way = choices.pick("activations", sorted(filter(ways.get, ways), key=lambda way: not pays[way]))
    is_gathered, runs = way == "gathered", product.depth
    if way == "staged" and copy is not None:
        runs = copy.product.depth
    steps = math.ceil(index.most_points(runs if is_gathered else runs[-1:]) / matrix.depth)
    extents = [steps] if is_gathered else [*index.extents(runs[:-1]), steps]
    vectors = _vectors(product, matrix.columns)

    def cycles(rows: Dim) -> float:
        best = costs.matrix_shapes(target, matrix, rows, vectors)[0]
        return costs.tile_cycles(target, index.ceildiv(rows, matrix.rows), vectors, best)

    lines = [axis.name for axis in product.rows[-1:] if len(product.rows) > 1]
    rows = _pick_rows(choices, product, [ALL_ROWS, *lines] if is_gathered else [*lines, ALL_ROWS], cycles)
    height, _ = _pick_tile(choices, costs.matrix_shapes(target, matrix, rows, vectors), (matrix.rows, matrix.columns))
    held_bits = height * index.size(extents) * matrix.depth * matrix.activations.bits
    can_hold = matrix.columns == 1 < target.lanes and len(extents) == 1 and reads_anywhere(matrix)
    if can_hold and held_bits <= target.registers * target.vector_bits:
        pays_to_hold = matrix.activations.bits == 8 and 2 * held_bits <= target.registers * target.vector_bits
        choices.pick("hold", [int(pays_to_hold), 0, 1])
    if is_gathered or choices.made.get("hold"):
        outer = [axis.name for axis in product.rows if axis not in row_axes(product, choices.made["along"])]
        choices.pick("order", [(*outer, choices.made["along"], product.column.name)])
    else:
        weight_bytes = index.most_points([product.column, *product.depth]) * matrix.weights.bits / 8
        _pick_loops(nest, choices, product, [], weight_bytes)
    per_turn = steps if matrix.columns > 1 and steps <= _FEW_STEPS else matrix.unroll
    _pick_unroll(choices, extents, 1 if settings.compact else even_turn(steps, per_turn))


def _packed_applies(nest: Nest) -> bool:
    return _has_vectors(nest) and not nest.settings.strict_float and _is_rectangular(nest) and bool(as_nibbles(nest))


def _choose_packed(nest: Nest, choices: Choices) -> None:
    product, target = nest.product, nest.settings.machine
    assert product is not None
    rows, vectors, lanes = index.points(product.rows), _vectors(product, target.lanes), target.lanes
    choices.pick("along", [ALL_ROWS])
    _, width = _pick_tile(choices, costs.decoding_shapes(target, vectors), (1, lanes), "decode_tile")
    may_store = target.spends_memory and nest.settings.ram_limit is None
    most = int(min(index.largest(rows), 1 << 30))
    limits = [min(_FEW_ROWS, most) if may_store else most, *(min(n, most) for n in (0, 4, 8, 32))]
    choices.pick("decode_rows", limits, "it counts rows", lambda count: 0 <= count <= 1 << 30)
    room = max(target.last_cache // 2 // (4 * lanes * index.most_points(product.depth)), 2)
    shapes = [(r, v) for r, v in costs.product_shapes(target, rows, vectors) if width // lanes % v == 0]
    tiles = [(r, v * lanes) for r, v in sorted(shapes, key=lambda shape: shape[1] > room)]
    choices.pick("tile", tiles, "it fits the registers, and its columns divide those of decode_tile")
    choices.pick("order", [(product.column.name, ALL_ROWS)])


def _winograd_plans(nest: Nest) -> list[costs.WinogradPlan]:
    convolution = as_convolution(nest.product) if nest.product and nest.total.dtype is F32 else None
    return costs.winograd_plans(convolution, nest.settings, nest.program.weight_bytes) if convolution else []


def _winograd_applies(nest: Nest) -> bool:
    if nest.settings.strict_float or nest.kernel.exact or not _has_vectors(nest) or not _winograd_plans(nest):
        return False
    assert nest.product is not None
    return _is_rectangular(nest) and bool(np.isfinite(nest.values_in(nest.product.weight)).all())


def _winograd_pays(nest: Nest) -> bool:
    settings = nest.settings
    has_room = settings.machine.spends_memory and settings.ram_limit is None and not settings.compact
    return has_room and _winograd_plans(nest)[0].pays


def _choose_winograd(nest: Nest, choices: Choices) -> None:
    plans = _winograd_plans(nest)
    outputs = choices.pick("outputs", [plan.outputs for plan in plans])
    plans, lanes = [plan for plan in plans if plan.outputs == outputs], nest.settings.machine.lanes
    height, width = _pick_tile(choices, [plan.shape for plan in plans], (1, lanes))
    block = next((plan for plan in plans if plan.shape == (height, width // lanes)), plans[0]).block
    options = [math.ceil(block * factor / height) * height for factor in (1, 1 / 2, 2, 1 / 4, 4, 1 / 8)]
    choices.pick("block", options, "it counts patches, from 1 to 65536", lambda patches: 0 < patches <= 1 << 16)
    convolution = nest.product and as_convolution(nest.product)
    assert convolution
    _pick_unroll(choices, index.extents(convolution.product.depth[-1:]))


def _always(*_: object) -> bool:
    return True


ALGORITHMS = {
    "dot": Algorithm(
        "a product with constant weights, whose types one of the target's matrix instructions holds",
        lambda nest: bool(_matrices(nest)),
        _dot_pays,
        _choose_dot,
        build_dot,
    ),
    "packed": Algorithm(
        "a product of floats and constant 4-bit weights in blocks, a target with vectors, and no --strict-float",
        _packed_applies,
        _always,
        _choose_packed,
        build_packed,
    ),
    "winograd": Algorithm(
        "a float32 convolution of stride 1 with one or two windows of 3 to 5 taps, finite constant weights, results "
        "that are not compared or rounded, a target with vectors, and no --strict-float",
        _winograd_applies,
        _winograd_pays,
        _choose_winograd,
        build_winograd,
    ),
    "partial-sums": Algorithm(
        "one reduction that vectors can run along, without padding, and for a float sum no --strict-float",
        _partial_sums_apply,
        _partial_sums_pay,
        _choose_partial_sums,
        build_partial_sums,
    ),
    "direct": Algorithm(
        "an axis, and types that the target's vectors hold", _direct_applies, _direct_pays, _choose_direct, build_direct
    ),
    "plain": Algorithm("nothing", _always, _always, _always, None),
}
"""The first that applies and pays is the usual choice."""


def all_algorithms() -> dict[str, Algorithm]:
    """The plugins' come before ours."""
    own: dict[str, Algorithm] = {}
    for each in hand_offs_in_use(TileHandOff):
        if each.name in own | ALGORITHMS:
            raise CompileError(f"there is an algorithm named '{each.name}' already", help="rename the plugin's")
        needs = "a product with constant weights, whose types the plugin's tile holds and that its condition accepts"
        choose, build = partial(choose_calls, each), partial(build_calls, each)
        own[each.name] = Algorithm(needs, partial(_calls_apply, each), _always, choose, build)
    return own | ALGORITHMS


def _calls_apply(hand_off: TileHandOff, nest: Nest) -> bool:
    return bool(_matrices(nest, [hand_off.matrix])) and accepts(hand_off, nest)
