"""A plugin's C function, and the arguments that a call of it may have."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from onnx_strata.dialects import extern, index, scalar
from onnx_strata.dialects.diagnostics import CompileError
from onnx_strata.dialects.dtypes import F32, F64, DType
from onnx_strata.dialects.expr import Dim, Expr
from onnx_strata.dialects.prototypes import TRUSTED, CParameter, Definition, Prototype, define
from onnx_strata.dialects.types import Shape
from onnx_strata.passes.formulas.language import Tensor


@dataclass(frozen=True, eq=False)
class Buffer:
    """Memory that the compiler sets aside for a call. Its elements are row-major, and unknown at compile time."""

    dtype: DType
    shape: Shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return index.size(self.shape)


Argument: TypeAlias = Tensor | Buffer | Expr | int | float | None


class CFunction:
    """A C function that the generated code may call. Calling this object describes such a call.

    `source` defines the function, as text or as a file's `Path`, and `flags` go to the C compiler. They serve only
    where the compiler builds the C itself: the generated file holds just the declaration.
    """

    def __init__(self, declaration: str, source: str | os.PathLike[str] = "", flags: Sequence[str] = ()) -> None:
        self.prototype = Prototype.parse(declaration)
        if isinstance(flags, str) or not all(isinstance(flag, str | os.PathLike) for flag in flags):
            raise CompileError(f"the flags of {self.prototype.name} must be a list of words, and are {flags!r}")
        if isinstance(source, str) and source and "{" not in source and "#" not in source:
            raise CompileError(f"the source of {self.prototype.name} is no C: {source!r}", help="give a file as a Path")
        self._source = source if isinstance(source, str) else Path(source).absolute()
        self._flags = tuple(map(os.fspath, flags))
        with suppress(CompileError):  # a missing file matters only once the function is called
            self._definition()

    def __call__(self, *arguments: Argument) -> Call:
        return Call(self, arguments)

    def define_in(self, module: ModuleOp) -> None:
        define(module, self.prototype.name, self._definition())

    def _definition(self) -> Definition:
        """A file is read each time, since a plugin is loaded once for many compilations."""
        try:
            text = self._source if isinstance(self._source, str) else self._source.read_text("utf-8", "replace")
        except OSError as cause:
            raise CompileError(f"cannot read the source of {self.prototype.name}: {cause}") from cause
        TRUSTED.add(definition := Definition(text, self._flags))
        return definition


class Call(NamedTuple):
    function: CFunction
    arguments: Sequence[Argument]

    def statement(self, span_of: Callable[[Tensor | Buffer], Expr]) -> extern.ExternOp:
        """Raises an error for arguments that do not fit the declaration."""
        prototype = self.function.prototype
        if len(self.arguments) != len(prototype.parameters):
            count = len(prototype.parameters)
            raise CompileError(f"{prototype.name} takes {count} arguments, and is given {len(self.arguments)}")
        exprs = []
        for parameter, argument in zip(prototype.parameters, self.arguments):
            expr = span_of(argument) if isinstance(argument, Tensor | Buffer) else _number(parameter, argument)
            if expr is None:
                raise CompileError(
                    f"the parameter '{parameter}' of {prototype.name} cannot take {argument!r}",
                    help="a pointer takes a tensor, a buffer or None, and any other parameter a number or an extent",
                )
            exprs.append(expr)
        op = extern.ExternOp.of(prototype, exprs)
        if fault := op.fault():
            raise CompileError(fault, help="what the function only reads needs a const pointer, and nothing else does")
        return op


def _number(parameter: CParameter, argument: object) -> Expr | None:
    """None for what cannot be passed by value."""
    if parameter.is_pointer:
        return extern.NULL if argument is None else None
    if isinstance(argument, Expr):
        return None if argument.reads else argument
    if isinstance(argument, int | np.integer):
        return index.lift(int(argument))
    if isinstance(argument, float | np.floating):
        return scalar.const(argument, F32 if parameter.dtype is F32 else F64)
    return None
