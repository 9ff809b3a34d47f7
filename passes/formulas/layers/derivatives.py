"""Reverse-mode differentiation of what formulas build, so that no operator needs a gradient rule of its own."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from xdsl.ir import Operation, SSAValue

from onnx_strata.dialects import index, scalar
from onnx_strata.dialects.core import label_of
from onnx_strata.dialects.diagnostics import CompileError
from onnx_strata.dialects.expr import Dim, Expr, Operand, find, substitute
from onnx_strata.dialects.tensor import ComputeOp
from onnx_strata.passes.formulas.language import (
    Tensor,
    cast,
    compute,
    cos,
    equal,
    exp,
    full,
    log,
    power,
    primitive,
    sin,
    sqrt,
    sum_over,
    update,
    where,
)
from onnx_strata.passes.formulas.routine import Routine

_PARTIALS: dict[str, Callable[..., Sequence[Operand]]] = {
    "add": lambda y, a, b: (1, 1),
    "sub": lambda y, a, b: (1, -1),
    "mul": lambda y, a, b: (b, a),
    "div": lambda y, a, b: (1 / b, -y / b),
    "pow": lambda y, a, b: (where(equal(b, 0), 0, b * power(a, b - 1)), where(equal(a, 0), 0, y * log(a))),
    "neg": lambda y, x: (-1,),
    "abs": lambda y, x: (cast(x > 0, x.dtype) - cast(x < 0, x.dtype),),
    "exp": lambda y, x: (y,),
    "expm1": lambda y, x: (y + 1,),
    "log": lambda y, x: (1 / x,),
    "log1p": lambda y, x: (1 / (1 + x),),
    "sqrt": lambda y, x: (0.5 / y,),
    "erf": lambda y, x: (2 / math.sqrt(math.pi) * exp(-x * x),),
    "sin": lambda y, x: (cos(x),),
    "cos": lambda y, x: (-sin(x),),
    "tan": lambda y, x: (1 + y * y,),
    "sinh": lambda y, x: (primitive("cosh")(x),),
    "cosh": lambda y, x: (primitive("sinh")(x),),
    "tanh": lambda y, x: (1 - y * y,),
    "asin": lambda y, x: (1 / sqrt(1 - x * x),),
    "acos": lambda y, x: (-1 / sqrt(1 - x * x),),
    "atan": lambda y, x: (1 / (1 + x * x),),
}
"""The derivative of y = primitive(operands) by each operand."""


@dataclass
class _Term:
    """`seed` is the gradient of the value of `expr`, at each point of `axes` where `guard` holds."""

    axes: Sequence[Expr]
    expr: Expr
    seed: Expr
    guard: Expr = index.TRUE

    def stored(self, value: Expr) -> Expr:
        """`value`, read from a tensor of its own if it holds a reduction, since those do not nest."""
        if not find([value], "reduce"):
            return value
        return compute(_extents(self.axes), lambda *i: _moved(value, self.axes, i)).at(*self.axes)

    def operands(self) -> list[_Term]:
        """One step of the chain rule."""
        y, args = self.expr, self.expr.args

        def term(operand: Expr, seed: Expr = self.seed, guard: Expr = index.TRUE) -> _Term:
            return _Term(self.axes, operand, seed, self.guard & guard)

        if y.op in ("floor", "ceil", "round"):
            return []
        if y.op == "cast":
            return [term(args[0], cast(self.seed, args[0].dtype))] if args[0].dtype.is_float else []
        if y.op == "select":
            return [term(args[1], guard=args[0]), term(args[2], guard=~args[0])]
        if y.op in ("min", "max"):
            return [term(args[0], guard=equal(y, args[0])), term(args[1], guard=~equal(y, args[0]))]
        if y.op == "div" and args[0].op == "const" and (decay := _logistic_decay(args[1])) is not None:
            # A sigmoid. The general rule gives 0 * inf where exp overflows.
            return [term(decay, self.seed * y * (1 / args[1] - 1))]
        if y.op == "reduce" and y.reducer in ("add", "min", "max"):
            return [self._inside_reduction()]
        if y.op not in _PARTIALS:
            raise CompileError(f"'{y.reducer if y.op == 'reduce' else y.op}' has no derivative here")
        return [term(x, self.seed * partial) for x, partial in zip(args, _PARTIALS[y.op](y, *args))]

    def _inside_reduction(self) -> _Term:
        """Every term of a sum takes the whole gradient. The elements that equal an extreme share it."""
        body, *reduced = self.expr.args
        seed, guard = self.stored(self.seed), self.stored(self.guard)
        if self.expr.reducer != "add":
            is_extreme = equal(body, self.stored(self.expr))
            seed = seed / self.stored(scalar.reduction("add", reduced, cast(is_extreme, seed.dtype)))
            guard &= is_extreme
        return _Term([*self.axes, *reduced], body, seed, guard)

    def gradient(self) -> Tensor:
        """For a load, what it adds to the gradient of the tensor that it reads."""
        x, place = Tensor(self.expr.tensor), scalar.subscripts(self.expr)
        value = where(self.stored(self.guard) & self.expr.args[-1], self.stored(self.seed), 0)
        direct = [i for i, n in zip(place, x.shape) if i.op == "var" and index.extent(i) == n]
        if len(set(direct)) == sum(n != 1 for n in x.shape) == len(direct):  # each axis of x has a counter of its own
            rest = [axis for axis in self.axes if axis not in direct]

            def element(*i: Expr) -> Expr:
                own = [j for j, n in zip(i, x.shape) if n != 1]
                return sum_over(_extents(rest), lambda *k: _moved(value, [*direct, *rest], [*own, *k]))

            return compute(x.shape, element)
        r = Routine()
        total = r.copy(full(x.shape, 0, x.dtype))
        for point in r.ranges(_extents(self.axes)):
            there = [_moved(i, self.axes, point) for i in place]
            total[there] = total[there] + _moved(value, self.axes, point)
        return r.finish(total)[0]


def _logistic_decay(denominator: Expr) -> Expr | None:
    """t, if this is 1 + exp(t)."""
    if denominator.op == "add" and denominator.args[0] == 1 and denominator.args[1].op == "exp":
        return denominator.args[1].args[0]
    return None


def _extents(axes: Sequence[Expr]) -> list[Dim]:
    return [index.extent(axis) for axis in axes]


def _moved(expr: Expr, axes: Sequence[Expr], point: Sequence[Expr]) -> Expr:
    return substitute([expr], dict(zip(axes, point, strict=True)))[0]


def _backward(op: Operation, seed: Tensor, varying: set[SSAValue]) -> Iterator[tuple[SSAValue, Tensor]]:
    """What an op adds to the gradients of its operands, given that of its result."""
    if not isinstance(op, ComputeOp):
        raise CompileError("it is a sequential algorithm or control flow")
    (write,) = op.writes
    place = scalar.subscripts(write)
    if write.destination in varying:
        zero = scalar.zero(seed.dtype)
        yield write.tensor, update(seed, _extents(op.axes), lambda *i: ([_moved(j, op.axes, i) for j in place], zero))
    terms = [_Term(op.axes, write.args[0], seed.at(*place))]
    for term in terms:
        if term.expr.dtype.kind not in ("float", "complex"):
            continue
        if term.expr.op == "load" and term.expr.tensor in varying:
            yield term.expr.tensor, term.gradient()
        elif term.expr.op != "load" and any(load.tensor in varying for load in find([term.expr], "load")):
            terms += term.operands()


def gradients(y: Tensor, xs: Sequence[Tensor], ops: Sequence[Operation]) -> list[Tensor]:
    """The gradient of the sum of `y` by each of `xs`. `ops` compute the one from the others."""
    varying = {x.value for x in xs}
    for op in ops:
        if any(operand in varying for inner in op.walk() for operand in inner.operands):
            varying.update(result for result in op.results if Tensor(result).dtype.kind in ("float", "complex"))
    totals = {y.value: full(y.shape, 1, y.dtype)}
    for op in reversed(ops):
        for result in (result for result in op.results if result in varying and result in totals):
            try:
                for value, part in _backward(op, totals[result], varying):
                    totals[value] = totals[value] + part if value in totals else part
            except CompileError as error:
                raise CompileError(
                    f"it cannot differentiate through {label_of(op)}: {error.message}",
                    help="export the gradient as ordinary nodes",
                ) from error
    return [totals[x.value] if x.value in totals else full(x.shape, 0, x.dtype) for x in xs]
