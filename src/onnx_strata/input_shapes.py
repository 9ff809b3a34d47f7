"""Fixes or bounds the open dimensions of a module's inputs."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from xdsl.dialects.builtin import ModuleOp

from onnx_strata.declared_types import UNNAMED, declared_type, type_proto
from onnx_strata.dialects import index
from onnx_strata.dialects.core import MODEL, GraphOp, PyAttr, ShapeOp, graph_of, module_entry
from onnx_strata.dialects.diagnostics import CompileError, suggest
from onnx_strata.dialects.expr import Dim, Expr, substitute
from onnx_strata.dialects.settings import Settings
from onnx_strata.dialects.types import UNKNOWN, TensorType, dims_of, element_of, with_shape

Extent: TypeAlias = int | tuple[int, int]
"""A fixed extent, or the lowest and the highest."""


def _as_dim(name: str, extent: Extent) -> Dim:
    try:
        lo, hi = map(operator.index, extent if isinstance(extent, Sequence) else (extent, extent))
    except (TypeError, ValueError):
        lo, hi = 0, -1
    if not 0 <= lo <= hi:
        raise CompileError(
            f"{extent!r} is no extent for '{name.lstrip(UNNAMED)}'", help="give a number, or a lowest and a highest"
        )
    return lo if lo == hi else index.symbol(name, lo, hi)


def set_input_shapes(
    module: ModuleOp,
    dims: Mapping[str, Extent] | None = None,
    input_shapes: Mapping[str, Sequence[Extent]] | None = None,
) -> None:
    """Retypes the inputs of an `onnx`-level module. The other types are stale until they are inferred again."""
    inputs = dict(zip(graph_of(module).input_names, graph_of(module).block.args))
    named = {
        s.attr[0]: s
        for s in index.symbols(dims_of(v.type for v in inputs.values()))
        if not s.attr[0].startswith(UNNAMED)
    }
    for kind, given, known in (("input", input_shapes or {}, inputs), ("dimension", dims or {}, named)):
        if unknown := [name for name in given if name not in known]:
            raise CompileError(f"the model has no {kind} named '{unknown[0]}'", help=suggest(unknown[0], known))
    chosen: dict[Expr, Dim] = {named[name]: _as_dim(name, extent) for name, extent in (dims or {}).items()}
    shaped = {}
    for name, extents in (input_shapes or {}).items():
        whole = inputs[name].type
        if whole == UNKNOWN:
            declared = type_proto(module_entry(module, MODEL).get("unranked_inputs", {}).get(name))
            whole = declared_type(declared, name, Settings.of(module).max_sequence, len(extents))
        own = element_of(whole)
        if len(extents) != len(own.shape):
            raise CompileError(f"input '{name}' is {own}, and is given a shape of {len(extents)} dimensions")
        shape = []
        for axis, (dim, extent) in enumerate(zip(own.shape, extents)):
            alone = _as_dim(f"{UNNAMED}{name}.{axis}", extent)
            if isinstance(dim, int) and alone != dim:
                raise CompileError(f"input '{name}' is {own}, so its dimension {axis} cannot be {extent}")
            shared = _as_dim(dim.attr[0], extent) if isinstance(dim, Expr) else dim
            shape.append(shared if isinstance(dim, int) or chosen.setdefault(dim, shared) == shared else alone)
        shaped[name] = with_shape(whole, shape)
    _substitute(module, chosen)
    for name, own in shaped.items():
        inputs[name]._type = own


def _substitute(module: ModuleOp, chosen: Mapping[Expr, Dim]) -> None:
    values = {symbol: index.lift(dim) for symbol, dim in chosen.items()}
    for value in [*graph_of(module).block.args, *(result for op in module.walk() for result in op.results)]:
        if index.symbols(shape := dims_of([value.type])):
            value._type = with_shape(value.type, substitute([index.lift(dim) for dim in shape], values))
    for op in module.walk():
        if isinstance(op, ShapeOp):
            op.properties["items"] = PyAttr(tuple(substitute(op.expressions(), values)))


def close_input_shapes(module: ModuleOp) -> list[str]:
    """Sets each leading dimension that is still open to 1. Returns a note for each."""
    graph = graph_of(module)
    notes: dict[Expr, str] = {}
    for name, own in zip(graph.input_names, graph.block.arg_types):
        if isinstance(own, TensorType) and own.shape and math.isinf(index.largest(first := own.shape[0])):
            notes.setdefault(
                index.lift(first),
                f"{_describe(first, name, own)} is taken as 1; set it with {_flag(first, name, own, 'N')}",
            )
    _substitute(module, dict.fromkeys(notes, 1))
    return list(notes.values())


def refuse_open_inputs(graph: GraphOp) -> None:
    for name, own in zip(graph.input_names, map(element_of, graph.block.arg_types)):
        for dim in dims_of([own]):
            if math.isinf(index.largest(dim)):
                flags = f"fix it with {_flag(dim, name, own, 'N')}, or bound it with {_flag(dim, name, own, '1..N')}"
                other = (
                    "--dim does the same by name"
                    if "--input-shape" in flags
                    else "--input-shape does the same for one input"
                )
                raise CompileError(f"{_describe(dim, name, own)} is open", help=f"{flags}; {other}")


def _name(dim: Dim) -> str:
    return dim.attr[0] if isinstance(dim, Expr) and not dim.attr[0].startswith(UNNAMED) else ""


def _describe(dim: Dim, name: str, own: TensorType) -> str:
    shape = ",".join(str(each) if isinstance(each, int) else _name(each) or "?" for each in own.shape)
    return (
        f"dimension {repr(_name(dim)) if _name(dim) else own.shape.index(dim)} of input '{name}', {own.dtype}[{shape}],"
    )


def _flag(dim: Dim, name: str, own: TensorType, value: str) -> str:
    if _name(dim):
        return f"--dim {_name(dim)}={value}"
    return f"--input-shape={name}={','.join(str(each) if isinstance(each, int) else value for each in own.shape)}"
