"""The `store-unsigned` pass."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace

from xdsl.dialects.builtin import ModuleOp

from onnx_strata.dialects import loop, scalar
from onnx_strata.dialects.core import PyAttr
from onnx_strata.dialects.dtypes import I8, I32, U8
from onnx_strata.dialects.expr import ACCESSES, Expr, find, rewrite, walk
from onnx_strata.dialects.loop import KernelOp
from onnx_strata.dialects.settings import Settings
from onnx_strata.dialects.types import TensorType
from onnx_strata.passes.base import Pass
from onnx_strata.passes.tensor.quantized.linear import split_offset

_MIDDLE = 128


@dataclass(frozen=True)
class StoreUnsigned(Pass):
    """Keeps each int8 buffer that a product reads as uint8, 128 higher, unless the target multiplies signed bytes.

    The difference joins the zero points. A dot product can then read the buffer in place, and after a Relu the zero
    point is 0 and costs nothing.
    """

    name = "store-unsigned"
    levels = ("loop",)

    def run(self, module: ModuleOp) -> None:
        if any(dot.activations is I8 for dot in Settings.of(module).machine.dots):
            return
        kernels = {kernel.symbol: kernel for kernel in loop.kernels_of(module)}
        statements = list(loop.descend(loop.program_of(module).statements()))
        calls = [op for op in statements if isinstance(op, loop.CallOp)]
        callers = Counter(call.callee for call in calls)
        buffers = {op.buffer: op for op in statements if isinstance(op, loop.BufferOp) and op.type.dtype is I8}
        wanted, fixed = set(), {e.attr for op in statements for e in walk(op.expressions()) if e.op in ACCESSES}
        for call in calls:
            kernel = kernels[call.callee]
            if given := {p.name: name for p, name in zip(kernel.parameters, call.buffers) if name in buffers}:
                exprs = loop.expressions_in(kernel.statements())
                wanted |= {given.get(name) for name in _multiplied(exprs)}
                if callers[call.callee] > 1 or find(exprs, "vload") or find(exprs, "vwrite"):
                    fixed |= set(given.values())
        chosen = [name for name in buffers if name in wanted and name not in fixed]
        for call in calls:
            kernel = kernels[call.callee]
            if own := {p.name for p, name in zip(kernel.parameters, call.buffers) if name in chosen}:
                _convert(kernel, own)
        for name in chosen:
            buffers[name].properties["fields"] = PyAttr((name, _unsigned(buffers[name].type), buffers[name].offset))


def _multiplied(exprs: list[Expr]) -> set[str]:
    return {load.attr for load in find([e for e in walk(exprs) if e.op == "mul" and e.dtype is I32], "load")}


def _unsigned(signed: TensorType) -> TensorType:
    return TensorType.of(U8, signed.shape)


def _convert(kernel: KernelOp, names: Collection[str]) -> None:
    def rule(expr: Expr) -> Expr | None:
        if expr.op == "load" and expr.attr in names and expr.dtype is I8:  # u8(x + 128) simplifies to the new load
            stored = scalar.cast(scalar.load(expr.attr, scalar.subscripts(expr), U8, expr.args[-1]), I32)
            return scalar.cast(scalar.select(expr.args[-1], stored - _MIDDLE, 0), I8)
        if expr.op == "write" and expr.attr in names:
            raised = _plus(_widened(expr.args[0]), _MIDDLE)
            return scalar.write(expr.attr, scalar.subscripts(expr), scalar.cast(raised, U8))
        if expr.op == "cast" and expr.dtype is I32 and expr.args[0].dtype is I8:
            return _widened(expr.args[0])
        return _plus(expr, 0) if expr.op in ("add", "sub") and expr.dtype is I32 else None

    loop.replace_body(kernel.body.block, [op.mapped(lambda exprs: rewrite(exprs, rule)) for op in kernel.statements()])
    kernel.set_parameters(replace(p, type=_unsigned(p.type)) if p.name in names else p for p in kernel.parameters)


def _widened(byte: Expr) -> Expr:
    """As an int32, which it may have been made from."""
    source = byte.args[0] if byte.op == "cast" else byte
    exact = source.dtype is I32 and I8.limits[0] <= source.lo and source.hi <= I8.limits[1]
    return source if exact else scalar.cast(byte, I32)


def _plus(value: Expr, amount: int) -> Expr:
    """With the literals that are added to it as one."""
    core, offset = split_offset(value, lambda expr: expr.op == "const")
    return core + (offset + amount)
