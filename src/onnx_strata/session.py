"""Builds a program's C, loads it here or on a board in QEMU, and calls it on NumPy arrays."""

from __future__ import annotations

import math
import threading
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import cache
from typing import Any, NamedTuple

import cffi
import numpy as np
from xdsl.dialects.builtin import ModuleOp

from onnx_strata import profiling
from onnx_strata.board import Board, Measurement
from onnx_strata.c.interface import Argument, Interface, Parameter
from onnx_strata.c.printer import print_c
from onnx_strata.c.profile import timed_calls
from onnx_strata.c.storage import from_memory, to_memory
from onnx_strata.c.text import spell_nodes
from onnx_strata.dialects import dtypes, loop
from onnx_strata.dialects.diagnostics import CompileError, RunError, Status, suggest
from onnx_strata.dialects.expr import Expr
from onnx_strata.dialects.parts import from_parts, to_parts
from onnx_strata.dialects.settings import Settings
from onnx_strata.dialects.types import OptionalType
from onnx_strata.passes.loop.liveness import byte_size
from onnx_strata.toolchain import Library


class PortInfo(NamedTuple):
    """An input or an output. An extent that varies is given by its name."""

    name: str
    shape: list[int | str]
    dtype: np.dtype[Any]


class Session:
    """A loaded program, called like an ONNX Runtime session. Threads may share one: each has its own arena.

    A model's state belongs to the session, so calls to a model that has one take turns.
    """

    def __init__(self, module: ModuleOp, cflags: Sequence[str] = ()) -> None:
        self._settings, self._interface = Settings.of(module), Interface.of(module)
        target, files = self._settings.machine, print_c(module)
        self._weights = []
        if self._interface.has_weights:
            self._weights = [_aligned(len(file := files.pop("net_weights.bin")), self._interface.arena_alignment)]
            self._weights[0][:] = np.frombuffer(file, np.uint8)
        parameters = self._interface.parameters(weights_size=sum(each.size for each in self._weights))
        self._checks = [op for op in loop.program_of(module).walk() if isinstance(op, loop.CheckOp)]
        self._threads = threading.local()
        self._has_dims = self._interface.has_dims
        self._ffi: Any = cffi.FFI()
        members = " ".join(self._interface.dims_members()) if self._has_dims else "int unused;"
        self._ffi.cdef(f"typedef struct {{ {members} }} net_dims;")
        load = Board if target.board else Library
        self._machine = load(files, parameters, target, cflags)
        if self._settings.profile:
            self._timed_calls = timed_calls(loop.program_of(module))
            totals = Parameter("totals", "uint64_t", 16 * len(self._timed_calls), 8, True)
            files["timed.c"] = profiling.timed_caller(self._interface)
            self._timed = cache(lambda: load(files, [totals, *parameters], target, cflags, profiling.FUNCTION))
        self._states = [np.zeros(parameter.size, np.uint8) for parameter in parameters if parameter.name == "state"]
        self._lock: Any = threading.Lock() if self._states else nullcontext()
        self.reset()

    def reset(self, seed: int = 0) -> None:
        """Starts the model's state anew, if it has one. `seed` is that of its random operators."""
        with self._lock:
            for state in self._states:
                self._machine.reset(state, seed)

    def measure(self, input_feed: Mapping[str, Any]) -> Measurement:
        """Runs the model on its board in QEMU, and returns the instructions and the stack that the call took."""
        if not isinstance(self._machine, Board):
            raise CompileError(f"only a Cortex-M target can be measured, and this is {self._settings.target}")
        measurement = self._run(input_feed, self._machine)[1]
        assert measurement
        return measurement

    def profile(self, input_feed: Mapping[str, Any]) -> list[profiling.Timing]:
        """Runs the model, and returns the time at each place where it calls a kernel."""
        if not self._settings.profile:
            raise CompileError("the model was compiled without a profile", help="compile it with profile=True")
        totals = np.zeros((len(self._timed_calls), 2), np.uint64)
        self._run(input_feed, self._timed(), totals.reshape(-1))
        return [
            profiling.Timing(f"net_{call.callee}", spell_nodes(call.nodes), *row)
            for call, row in zip(self._timed_calls, totals.tolist())
        ]

    def get_inputs(self) -> list[PortInfo]:
        return [_describe(argument) for argument in self._interface.inputs]

    def get_outputs(self) -> list[PortInfo]:
        return [_describe(argument) for argument in self._interface.outputs]

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Any]:
        """The named outputs, or all of them for None. Raises `RunError` where the C returns an error."""
        places = {argument.port.name: n for n, argument in enumerate(self._interface.outputs)}
        _require_known("output", output_names or (), places)
        results = self._run(input_feed, self._machine)[0]
        return [results[places[name]] for name in output_names] if output_names else results

    def _run(
        self, input_feed: Mapping[str, Any], machine: Board | Library, *leading: Any
    ) -> tuple[list[Any], Measurement | None]:
        inputs, outputs, ffi = self._interface.inputs, self._interface.outputs, self._ffi
        _require_known("input", input_feed, {argument.port.name: 0 for argument in inputs})
        parts = [_input_parts(argument, input_feed) for argument in inputs]
        arrays = [each[0] for each in parts]
        _check_shapes(inputs, arrays)
        dims: Any = ffi.new("net_dims *")
        for argument, (array, *others) in zip(inputs, parts) if self._has_dims else ():
            for name, value in zip(argument.fields(), [other.tolist() for other in others] or [array.shape]):
                setattr(dims, name, value)
        buffers = [np.empty(byte_size(argument.data, self._settings), np.uint8) for argument in outputs]
        held = [to_memory(x, argument.data.dtype, self._settings.max_string) for argument, x in zip(inputs, arrays)]
        arena, offsets = self._arena(), self._interface.offsets
        arguments = [*leading, arena, *[ffi.buffer(dims)] * self._has_dims, *self._weights, *self._states]
        for argument, data in zip(inputs, held) if offsets else ():
            arena[offsets[argument.name] :][: data.size] = data
        with self._lock:
            status, measurement = machine.run(arguments if offsets else [*arguments, *held, *buffers])
        if status:
            raise self._error(Status(status))
        for argument, data in zip(outputs, buffers) if offsets else ():
            data[:] = arena[offsets[argument.name] :][: data.size]
        return [self._output(argument, buffer, dims) for argument, buffer in zip(outputs, buffers)], measurement

    def _output(self, argument: Argument, buffer: Any, dims: Any) -> Any:
        shape: Any = argument.data.shape
        others = []
        for name, own in argument.described.items():
            field = np.frombuffer(self._ffi.buffer(self._ffi.addressof(dims[0], name)), np.int64)
            others.append(field[: own.capacity].reshape(own.shape))
        if others and argument.data.dtype is dtypes.STRING:  # past the last tensor, the rows are no text
            shape = [sum(math.prod(map(abs, row)) for row in others[0][: int(others[1])].tolist())]
        elif self._has_dims and not others:
            shape = list(getattr(dims, argument.name))[: len(shape)]
        data = from_memory(buffer, argument.data.dtype, shape, self._settings.max_string)
        return from_parts(argument.port.type, iter([data, *others]))

    def _arena(self) -> Any:
        """This thread's."""
        if not hasattr(self._threads, "arena"):
            self._threads.arena = _aligned(self._interface.arena_size, self._interface.arena_alignment)
        return self._threads.arena

    def _error(self, status: Status) -> RunError:
        """The C gives only a code, so the message lists the checks that return it."""
        failures = [(check.nodes, check.failure[1]) for check in self._checks if check.failure[0] is status]
        causes = list(
            dict.fromkeys(f"{nodes[0].label()}: {message}" if nodes else message for nodes, message in failures)
        )
        return RunError(status, f"{status.meaning}: {'; or '.join(causes[:4])}{'; or another' * (len(causes) > 4)}")


def _aligned(size: int, alignment: int) -> Any:
    memory = np.full(size + alignment, 0xFF, np.uint8)  # as NaN, a stale read shows
    return memory[-memory.ctypes.data % alignment :][:size]


def _describe(argument: Argument) -> PortInfo:
    extents = argument.port.type.dims
    shape = [dim if isinstance(dim, int) else dim.attr[0] if dim.op == "symbol" else str(dim) for dim in extents]
    return PortInfo(argument.port.name, shape, argument.data.dtype.numpy)


def _require_known(kind: str, names: Any, known: Mapping[str, int]) -> None:
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"the model has no {kind} named '{unknown[0]}'; {suggest(unknown[0], known)}")


def _input_parts(argument: Argument, feed: Mapping[str, Any]) -> list[Any]:
    name, own = argument.port
    if name not in feed and not isinstance(own, OptionalType):
        raise ValueError(f"input '{name}' is missing")
    return to_parts(name, own, feed.get(name))


def _check_shapes(inputs: Sequence[Argument], arrays: Sequence[Any]) -> None:
    """The C checks too, where it is given shapes; this names the dimension."""
    seen: dict[Expr, int] = {}
    for argument, array in zip(inputs, arrays):
        own, reason = argument.data, "" if array.ndim == len(argument.data.shape) else "its rank differs"
        for axis, (dim, actual) in enumerate(zip(own.shape, array.shape)):
            if isinstance(dim, int):
                reason = reason or f"dimension {axis} must be {dim}" * (actual != dim)
            elif not dim.lo <= actual <= dim.hi:
                reason = reason or f"dimension '{dim.attr[0]}' must be from {dim.lo} to {dim.hi}"
            elif seen.setdefault(dim, actual) != actual:
                reason = reason or f"dimension '{dim.attr[0]}' is {seen[dim]} elsewhere"
        if reason:
            raise RunError(
                Status.INPUT_SHAPE, f"input '{argument.port.name}' is {own} and is given {list(array.shape)}: {reason}"
            )
