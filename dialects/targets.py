"""Target descriptions: the facts that scheduling is done from."""

from __future__ import annotations

import os
import shlex
import subprocess
from dataclasses import dataclass
from functools import cache

from onnx_strata.dialects.diagnostics import CompileError, suggest


@dataclass(frozen=True)
class Target:
    name: str
    lanes: int = 1
    """32-bit elements in a vector; 1 where the C has no vectors."""
    registers: int = 16
    """Vector registers, or scalar ones where there are no vectors."""
    cache: int = 0
    """Bytes that one core keeps near, which is its L2; 0 where memory is as scarce as time."""
    cflags: tuple[str, ...] = ()
    """What the C compiler needs to build for it."""
    headers: tuple[str, ...] = ()
    """Its vector operations, in `runtime_c`."""
    macros: tuple[str, ...] = ()
    """What the C compiler predefines on a host that can run it."""


_AVX2 = ("__AVX2__", "__FMA__")
_AVX512 = ("__AVX512F__", "__AVX512BW__", "__AVX512DQ__", "__AVX512VL__")

TARGETS = {
    target.name: target
    for target in (
        Target("x86-64-v4", 16, 32, 1 << 20, ("-march=x86-64-v4",), ("avx512.h", "x86.h"), _AVX2 + _AVX512),
        Target("x86-64-v3", 8, 16, 1 << 19, ("-march=x86-64-v3",), ("avx2.h", "x86.h"), _AVX2),
        Target("generic"),
    )
}
"""Best first: `native` is the first that the host can run."""


def c_compiler() -> list[str]:
    return shlex.split(os.environ.get("CC") or "cc")


@cache
def _host_macros() -> frozenset[str]:
    command = [*c_compiler(), "-march=native", "-dM", "-E", "-x", "c", os.devnull]
    try:
        return frozenset(subprocess.run(command, capture_output=True, text=True).stdout.split())
    except OSError as error:
        raise CompileError(f"cannot run the C compiler: {error}", help="install one, or name it in CC") from error


def runs_here(target: Target) -> bool:
    return not target.macros or _host_macros().issuperset(target.macros)


def find_target(name: str) -> Target:
    if name == "native":
        return next(target for target in TARGETS.values() if runs_here(target))
    if name not in TARGETS:
        raise CompileError(f"unknown target '{name}'", help=suggest(name, [*TARGETS, "native"]))
    return TARGETS[name]
