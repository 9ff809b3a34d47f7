"""The arguments of a planned program's calls that share memory."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp

from onnx_strata.dialects import loop
from onnx_strata.dialects.storage import arena_places


class Places(dict[str, range]):
    """The bytes of the arena that each buffer has, by its name."""

    def __init__(self, module: ModuleOp) -> None:
        super().__init__((op.buffer, place) for op, place in arena_places(module).items())

    def shared(self, a: str, b: str) -> range:
        first, second = self.get(a, range(0)), self.get(b, range(0))
        return range(max(first.start, second.start), min(first.stop, second.stop))

    def meet(self, a: str, b: str) -> bool:
        return a == b or bool(self.shared(a, b))


class Alias(NamedTuple):
    """Two parameters of a call, one of them written, and their buffers, which have some of the same memory."""

    call: loop.CallOp
    parameters: tuple[loop.Parameter, loop.Parameter]
    buffers: tuple[str, str]


def aliases_in(module: ModuleOp) -> Iterator[Alias]:
    kernels, places = loop.kernels_by_name(module), Places(module)
    for call in loop.ops_in(loop.program_of(module).statements(), loop.CallOp):
        arguments = kernels[call.callee].arguments(call)
        for result, written in (each for each in arguments if each[0].written):
            for other, buffer in arguments:
                if other is not result and places.meet(written, buffer):
                    yield Alias(call, (result, other), (written, buffer))
