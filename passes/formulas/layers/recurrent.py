"""RNN, LSTM and GRU: one loop over time for each direction, with the product of the input taken before it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from onnx_strata.dialects.dtypes import INDEX
from onnx_strata.dialects.expr import Dim, Expr
from onnx_strata.passes.formulas.control import repeat
from onnx_strata.passes.formulas.language import Tensor, clamp, compute, elementwise, full, reduce_axes, require, where
from onnx_strata.passes.formulas.numeric.activations import ACTIVATIONS
from onnx_strata.passes.formulas.numeric.products import matmul
from onnx_strata.passes.formulas.operands import chosen, item_of, require_all_below, require_shape
from onnx_strata.passes.formulas.quantized.products import dynamic_quantize_matmul
from onnx_strata.passes.formulas.registry import lowers, lowers_contrib
from onnx_strata.passes.formulas.structure.movement import cut, pieces, stack, take

Function: TypeAlias = Callable[[Tensor], Tensor]
Cell: TypeAlias = Callable[..., Sequence[Tensor]]
"""Takes the input's part of the gates at one step, and the states. Gives the next states, the hidden one first."""

_BACKWARD = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


def _activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[Function]:
    """Only an activation that takes an alpha or a beta consumes one. Names match in any case."""
    spellings, supplies = {name.lower(): name for name in ACTIVATIONS}, (iter(alphas), iter(betas))

    def function(name: str) -> Function:
        activation = chosen("activations", spellings.get(name.lower(), name), ACTIVATIONS)
        parameters = [next(supply, default) for supply, default in zip(supplies, activation.defaults.values())]
        require(None not in parameters, f"{name} needs an activation_alpha and an activation_beta")
        return partial(activation.apply, parameters)

    return [function(name) for name in names]


def _split(x: Tensor, count: int) -> list[Tensor]:
    """Equal parts of the last axis."""
    return pieces(x, x.rank - 1, [x.shape[-1] // count] * count)


class _Layer:
    """What the operators share. Inside it, time is the first axis, whatever the layout."""

    def __init__(
        self,
        x: Tensor,
        w: Tensor,
        r: Tensor,
        b: Tensor | None,
        lengths: Tensor | None,
        gates: int,
        default_activations: Sequence[str],
        *,
        direction: str = "forward",
        hidden_size: int | None = None,
        layout: int = 0,
        clip: float | None = None,
        activations: Sequence[str] = (),
        activation_alpha: Sequence[float] = (),
        activation_beta: Sequence[float] = (),
        output_sequence: int = 0,
    ) -> None:
        """`output_sequence` only says whether Y may be left out. "foward" is the default in GRU's first schema."""
        require(x.rank == r.rank == 3, f"the input {x} and the recurrence weights {r} must have 3 axes")
        require(clip is None or clip > 0, f"its attribute clip is {clip}, and must be positive")
        self.backward = chosen("direction", "forward" if direction == "foward" else direction, _BACKWARD)
        self.batch_first = chosen("layout", layout, {0: False, 1: True})
        self.x, self.lengths, self.clip = self._swapped(x), lengths, clip
        self.steps, self.batch, features = self.x.shape
        self.hidden = r.shape[2] if hidden_size is None else hidden_size
        count, rows = len(self.backward), gates * self.hidden
        require_shape(w, [count, rows, features], "W")
        require_shape(r, [count, rows, self.hidden], "R")
        self.bias = full([count, 2 * rows], 0, x.dtype) if b is None else b
        require_shape(self.bias, [count, 2 * rows], "B")
        if lengths is not None:
            require_shape(lengths, [self.batch], "sequence_lens")
            require_all_below(
                lengths, self.steps + 1, "a sequence length is negative, or more than the input has steps"
            )
        each = len(default_activations)
        names = activations or [*default_activations] * count
        require(len(names) == each * count, f"it needs {each * count} activations, and has {len(names)}")
        functions = _activations(names, activation_alpha, activation_beta)
        self.activations = [functions[d * each : (d + 1) * each] for d in range(count)]

    def _swapped(self, x: Tensor) -> Tensor:
        return x.transpose([1, 0, 2]) if self.batch_first else x

    def _length(self, b: Expr) -> Dim:
        return self.steps if self.lengths is None else self.lengths.index_at(b)

    def _start(self, state: Tensor | None) -> Tensor:
        shape = [len(self.backward), self.batch, self.hidden]
        start = full(shape, 0, self.x.dtype) if state is None else self._swapped(state)
        require_shape(start, shape, "an initial state, with the directions first,")
        return start

    def clipped(self, x: Tensor) -> Tensor:
        return x if self.clip is None else elementwise(clamp, x, -self.clip, self.clip)

    def biases(self, d: int) -> list[Tensor]:
        """That of the input, and that of the recurrence."""
        return _split(take(self.bias, 0, d), 2)

    def run(self, direction: Callable[[int], tuple[Tensor, Cell]], *initial: Tensor | None) -> list[Tensor]:
        """Y and the last states. `direction(d)` gives the input's part of the gates at all steps, and the cell."""
        starts = [self._start(state) for state in initial]
        runs = [
            self._scan(*direction(d), [take(start, 0, d) for start in starts], backward)
            for d, backward in enumerate(self.backward)
        ]
        y, *states = map(stack, zip(*runs))
        return [y.transpose([2, 1, 0, 3] if self.batch_first else [1, 0, 2, 3]), *map(self._swapped, states)]

    def _scan(self, inputs: Tensor, cell: Cell, starts: Sequence[Tensor], backward: bool) -> list[Tensor]:
        """Past a sequence's end the hidden state is zero, and a further state stays. An empty sequence gives zeros."""

        def in_order(x: Tensor, t: Expr, b: Expr, j: Expr) -> Expr:
            return x[self._length(b) - 1 - t, b, j] if backward else x.at(t, b, j)

        def until_end(t: Dim, new: Tensor, old: Tensor | None = None) -> Tensor:
            return compute(new.shape, lambda b, j: where(t < self._length(b), new.at(b, j), old.at(b, j) if old else 0))

        def step(t: Expr, *states: Tensor) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
            h, *others = cell(compute(inputs.shape[1:], partial(in_order, inputs, t)), *states)
            if self.lengths is not None:
                h, others = until_end(t, h), [until_end(t, new, old) for new, old in zip(others, states[1:])]
            return [h, *others], [h]

        (h, *others), (y,) = repeat(self.steps, starts, step)
        if self.lengths is not None:
            h = compute(h.shape, lambda b, j: y[self._length(b) - 1, b, j])
        return [compute(y.shape, partial(in_order, y)), *(until_end(0, state) for state in (h, *others))]


@lowers("RNN")
def rnn(
    x: Tensor, w: Tensor, r: Tensor, b: Tensor | None, lengths: Tensor | None, h0: Tensor | None, **options: Any
) -> list[Tensor]:
    """The schema's default names two activations, even for one direction."""
    if options["direction"] != "bidirectional" and len(options["activations"]) == 2:
        options["activations"] = options["activations"][:1]
    layer = _Layer(x, w, r, b, lengths, 1, ["Tanh"], **options)

    def direction(d: int) -> tuple[Tensor, Cell]:
        (f,), (wb, rb), recurrence = layer.activations[d], layer.biases(d), take(r, 0, d).T
        inputs = matmul(layer.x, take(w, 0, d).T) + (wb + rb)
        return inputs, lambda given, h: [f(layer.clipped(given + matmul(h, recurrence)))]

    return layer.run(direction, h0)


@lowers("GRU")
def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None,
    lengths: Tensor | None,
    h0: Tensor | None,
    *,
    linear_before_reset: int = 0,
    **options: Any,
) -> list[Tensor]:
    layer = _Layer(x, w, r, b, lengths, 3, ["Sigmoid", "Tanh"], **options)

    def direction(d: int) -> tuple[Tensor, Cell]:
        (f, g), (wb, rb), recurrence, n = layer.activations[d], layer.biases(d), take(r, 0, d).T, layer.hidden
        r_gates, r_hidden = pieces(recurrence, 1, [2 * n, n])
        b_gates, b_hidden = pieces(rb, 0, [2 * n, n])

        def cell(given: Tensor, h: Tensor) -> list[Tensor]:
            keep, reset = _split(f(layer.clipped(cut(given, 1, 0, 2 * n) + matmul(h, r_gates) + b_gates)), 2)
            if linear_before_reset:
                recalled = reset * (matmul(h, r_hidden) + b_hidden)
            else:
                recalled = matmul(reset * h, r_hidden) + b_hidden
            return [(1 - keep) * g(layer.clipped(cut(given, 1, 2 * n, n) + recalled)) + keep * h]

        return matmul(layer.x, take(w, 0, d).T) + wb, cell

    return layer.run(direction, h0)


def _lstm_direction(
    layer: _Layer, d: int, product: Tensor, recur: Function, peepholes: Tensor | None, input_forget: int
) -> tuple[Tensor, Cell]:
    """`clip` bounds the gates' sums and not the cell state, as in ONNX Runtime."""
    (f, g, squash), (wb, rb) = layer.activations[d], layer.biases(d)
    if peepholes is not None:
        require_shape(peepholes, [len(layer.backward), 3 * layer.hidden], "P")
    peeps = [] if peepholes is None else _split(take(peepholes, 0, d), 3)

    def cell(given: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        sums = _split(given + recur(h), 4)

        def gate(n: int, seen: Tensor) -> Tensor:
            return f(layer.clipped(sums[n] + peeps[n] * seen if peeps else sums[n]))

        admit = gate(0, c)
        c = (1 - admit if input_forget else gate(2, c)) * c + admit * g(layer.clipped(sums[3]))
        return [gate(1, c) * squash(c), c]

    return product + (wb + rb), cell


@lowers("LSTM")
def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None,
    lengths: Tensor | None,
    h0: Tensor | None,
    c0: Tensor | None,
    peepholes: Tensor | None,
    *,
    input_forget: int,
    **options: Any,
) -> list[Tensor]:
    layer = _Layer(x, w, r, b, lengths, 4, ["Sigmoid", "Tanh", "Tanh"], **options)

    def direction(d: int) -> tuple[Tensor, Cell]:
        product, recur = matmul(layer.x, take(w, 0, d).T), partial(matmul, b=take(r, 0, d).T)
        return _lstm_direction(layer, d, product, recur, peepholes, input_forget)

    return layer.run(direction, h0, c0)


@lowers_contrib("DynamicQuantizeLSTM")
def dynamic_quantize_lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None,
    lengths: Tensor | None,
    h0: Tensor | None,
    c0: Tensor | None,
    peepholes: Tensor | None,
    w_scale: Tensor,
    w_zero: Tensor,
    r_scale: Tensor,
    r_zero: Tensor,
    *,
    input_forget: int = 0,
    **options: Any,
) -> list[Tensor]:
    """The input is quantised once, up to the longest sequence's end, and the hidden state at every step."""
    layer = _Layer(x, w.T, r.T, b, lengths, 4, ["Sigmoid", "Tanh", "Tanh"], **options)
    used = layer.x
    if lengths is not None:
        longest = item_of(reduce_axes("max", lengths, [0]), INDEX)
        used = compute(used.shape, lambda t, *i: where(t < longest, layer.x.at(t, *i), 0))

    def times(d: int, weights: Tensor, scale: Tensor, zero: Tensor) -> Function:
        for parameter in (scale, zero):  # one for each direction, or for each of its columns
            require_shape(parameter, weights.shape[::2][: max(parameter.rank, 1)], "a scale or zero point")
        weights, scale, zero = (take(each, 0, d) for each in (weights, scale, zero))
        return lambda a: dynamic_quantize_matmul(a, weights, scale, zero, None)

    def direction(d: int) -> tuple[Tensor, Cell]:
        product, recur = times(d, w, w_scale, w_zero)(used), times(d, r, r_scale, r_zero)
        return _lstm_direction(layer, d, product, recur, peepholes, input_forget)

    return layer.run(direction, h0, c0)
