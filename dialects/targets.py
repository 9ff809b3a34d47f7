"""Target descriptions: the facts that scheduling is done from."""

from __future__ import annotations

import os
import shlex
import subprocess
from dataclasses import dataclass, replace
from functools import cache

from onnx_strata.dialects.diagnostics import CompileError, suggest
from onnx_strata.dialects.dtypes import I8, I16, U8, DType

CACHE_LINE = 64
"""Bytes, on every target that has a cache."""


@dataclass(frozen=True)
class Dot:
    """An instruction that adds `depth` products of activations and weights to each of `lanes` int32 sums."""

    activations: DType
    weights: DType
    depth: int
    lanes: int
    sums: int
    """The registers of sums that fit beside its operands."""
    tile: tuple[int, int]
    """The most rows, and registers of sums along a row, of the best tile."""
    unroll: int = 1
    """Steps per turn of the innermost loop."""
    order: tuple[int, ...] = ()
    """Where it wants its weights, if not in the activations' order: weight `order[n]` is stored n-th."""
    reach: int = 0
    """If it needs aligned activations: how many bytes past a register it can load them from."""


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
    """Its vector operations, in `runtime_c`. Of two definitions of a name, the earlier header's is taken."""
    macros: tuple[str, ...] = ()
    """What the C compiler predefines on a host that can run it."""
    dots: tuple[Dot, ...] = ()
    """Its integer dot products, the fastest first. A depth of 1 stands for plain C."""
    by_element: bool = False
    """Whether a multiply-add takes an operand from one lane of a register, which each row then has to load."""
    pairs: bool = False
    """Whether its vectors have `add_pairs`, which is cheaper than a 32-bit multiplication."""
    portable: bool = False
    """Whether the processor is unknown, so that loops are shaped for the C compiler to vectorise."""
    board: str = ""
    """QEMU's machine, for a target that no host runs."""
    architecture: str = ""
    """As Linux names it. A host that cannot run the target runs a Linux program for this in QEMU."""

    @property
    def emulated(self) -> bool:
        """Whether any QEMU runs its Linux programs. Which extensions of x86 one has depends on its version."""
        return self.architecture == "aarch64"


_AVX2 = ("__AVX2__", "__FMA__")
_AVX512 = ("__AVX512F__", "__AVX512BW__", "__AVX512DQ__", "__AVX512VL__")
_NEON = ("__AARCH64EL__", "__ARM_NEON")
_NEON_HALFWORDS = Dot(I16, I16, depth=2, lanes=4, sums=20, tile=(10, 2))
_ARM = ("-mthumb", "-mfloat-abi=hard")

_X86_V4 = Target(
    "x86-64-v4",
    lanes=16,
    registers=32,
    cache=1 << 20,
    cflags=("-march=x86-64-v4",),
    headers=("avx512.h", "x86.h"),
    macros=_AVX2 + _AVX512,
    dots=(Dot(I16, I16, depth=2, lanes=16, sums=24, tile=(12, 4)),),
    pairs=True,
    architecture="x86_64",
)
_X86_V3 = Target(
    "x86-64-v3",
    lanes=8,
    registers=16,
    cache=1 << 19,
    cflags=("-march=x86-64-v3",),
    headers=("avx2.h", "x86.h"),
    macros=_AVX2,
    dots=(Dot(I16, I16, depth=2, lanes=8, sums=12, tile=(8, 2)),),
    pairs=True,
    architecture="x86_64",
)


def _with_vnni(base: Target, flag: str, macro: str, header: str) -> Target:
    """The same processor with a dot product of bytes, and with that of 16-bit pairs as one instruction."""
    (pairs,) = base.dots
    return replace(
        base,
        name=f"{base.name}-vnni",
        cflags=(*base.cflags, flag),
        headers=(header, "vnni.h", *base.headers),
        macros=(*base.macros, macro),
        dots=(replace(pairs, activations=U8, weights=I8, depth=4), pairs),
    )


TARGETS = {
    target.name: target
    for target in (
        _with_vnni(_X86_V4, "-mavx512vnni", "__AVX512VNNI__", "avx512_vnni.h"),
        _X86_V4,
        _with_vnni(_X86_V3, "-mavxvnni", "__AVXVNNI__", "avx_vnni.h"),
        _X86_V3,
        Target(
            "aarch64-dotprod",
            lanes=4,
            registers=32,
            cache=1 << 19,
            cflags=("-march=armv8.2-a+dotprod",),
            headers=("neon_dot.h", "neon.h", "arm_vectors.h"),
            macros=(*_NEON, "__ARM_FEATURE_DOTPROD"),
            dots=(Dot(I8, I8, depth=4, lanes=4, sums=20, tile=(10, 4)), _NEON_HALFWORDS),
            by_element=True,
            architecture="aarch64",
        ),
        Target(
            "aarch64",
            lanes=4,
            registers=32,
            cache=1 << 19,
            headers=("neon.h", "arm_vectors.h"),
            macros=_NEON,
            dots=(Dot(I8, I8, depth=2, lanes=4, sums=20, tile=(10, 4)), _NEON_HALFWORDS),
            by_element=True,
            architecture="aarch64",
        ),
        Target(
            "generic",
            dots=tuple(Dot(each, I8, depth=1, lanes=1, sums=4, tile=(2, 2)) for each in (I8, U8, I16)),
            portable=True,
        ),
        Target(
            "cortex-m4",
            registers=32,
            cflags=("-mcpu=cortex-m4", *_ARM),
            headers=("arm_dsp.h", "cortex_m.h"),
            dots=(Dot(I16, I8, depth=4, lanes=1, sums=6, tile=(6, 1), unroll=4, order=(0, 2, 1, 3), reach=1020),),
            board="mps2-an386",
        ),
        Target(
            "cortex-m55",
            lanes=4,
            registers=8,
            cflags=("-mcpu=cortex-m55", *_ARM),
            headers=("helium.h", "arm_vectors.h", "cortex_m.h"),
            dots=tuple(Dot(each, I8, 128 // each.bits, lanes=1, sums=4, tile=(1, 4), unroll=4) for each in (I8, I16)),
            board="mps3-an547",
        ),
    )
}
"""Best first: `native` is the first that the host can run."""


def environment_words(variable: str) -> list[str]:
    """A variable such as CFLAGS, split as a shell would."""
    try:
        return shlex.split(os.environ.get(variable, ""))
    except ValueError as error:
        raise CompileError(f"cannot split {variable} into words: {str(error).lower()}") from error


def environment_command(variable: str, default: str) -> list[str]:
    """The command in a variable such as CC. A relative path is made absolute, since builds run in another folder."""
    program, *arguments = environment_words(variable) or [default]
    return [os.path.abspath(program) if os.sep in program else program, *arguments]


def c_compiler() -> list[str]:
    return environment_command("CC", "cc")


@cache
def _host_macros(*compiler: str) -> frozenset[str]:
    """What the compiler predefines for this processor. For Arm, some Clangs know only the second flag, or neither."""
    for flags in (["-march=native"], ["-mcpu=native"], []):
        try:
            listed = subprocess.run([*compiler, *flags, "-dM", "-E", "-x", "c", os.devnull], capture_output=True)
        except OSError as error:
            raise CompileError(f"cannot run the C compiler: {error}", help="install one, or name it in CC") from error
        if not listed.returncode:
            return frozenset(listed.stdout.decode(errors="replace").split())
    return frozenset()


def runs_here(target: Target) -> bool:
    return not target.board and (not target.macros or _host_macros(*c_compiler()).issuperset(target.macros))


def runs_in_qemu(target: Target) -> bool:
    return bool(target.board or target.architecture) and not runs_here(target)


def find_target(name: str) -> Target:
    if name == "native":
        return next(target for target in TARGETS.values() if runs_here(target))
    if name not in TARGETS:
        raise CompileError(f"unknown target '{name}'", help=suggest(name, [*TARGETS, "native"]))
    return TARGETS[name]
