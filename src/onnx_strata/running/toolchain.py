"""Runs the C compiler: this machine's own, or the cross compiler of a target that runs in QEMU."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from onnx_strata.dialects.diagnostics import CompileError
from onnx_strata.dialects.settings import Settings
from onnx_strata.dialects.targets import (
    Target,
    c_compiler,
    environment_command,
    environment_words,
)

_TOOLS = {
    "ARM_CC": ("arm-none-eabi-gcc", "gcc-arm-none-eabi and libnewlib-arm-none-eabi"),
    "QEMU_ARM": ("qemu-system-arm", "qemu-system-arm"),
    "AARCH64_CC": ("aarch64-linux-gnu-gcc", "gcc-aarch64-linux-gnu and libc6-dev-arm64-cross"),
    "QEMU_AARCH64": ("qemu-aarch64", "qemu-user"),
}
"""By the environment variable that names another: the program, and Debian's packages for it."""


class TooLargeError(CompileError):
    """A program needs more memory than the board has."""


def host_compiler(settings: Settings, cflags: Sequence[str]) -> list[str]:
    return [*c_compiler(), "-O2", *settings.cflags, *environment_words("CFLAGS"), *cflags]


def build_library(sources: Sequence[Path], library: Path, settings: Settings, cflags: Sequence[str] = ()) -> None:
    """Builds a shared library from C files that stand in its folder."""
    host_compile(sources, library, settings, [*cflags, "-shared", "-fPIC"])


def host_compile(sources: Sequence[Path], output: Path, settings: Settings, cflags: Sequence[str]) -> None:
    """Builds and links C files that stand in the output's folder."""
    command = [*host_compiler(settings, cflags), *(source.name for source in sources), "-o", output.name, "-lm"]
    try:
        built = _run(command, output.parent)
    except OSError as error:
        raise CompileError(f"cannot run the C compiler: {error}", help="install one, or name it in CC") from error
    if built.returncode or not output.exists():
        raise _failure(built)


def cross_tools(target: Target) -> tuple[list[str], list[str]]:
    """The commands of the cross compiler and of QEMU, which are both installed."""

    def installed(variable: str) -> list[str]:
        program, packages = _TOOLS[variable]
        command = environment_command(variable, program)
        if not shutil.which(command[0]):
            raise CompileError(
                f"running code for {target.name} on this machine needs {command[0]}, which is not installed",
                help=f"install it (on Debian, {packages}), or name it in {variable}",
            )
        return command

    compiler, emulator = ("ARM_CC", "QEMU_ARM") if target.board else ("AARCH64_CC", "QEMU_AARCH64")
    return installed(compiler), installed(emulator)


def cross_compile(arguments: Sequence[str], folder: Path, target: Target) -> None:
    """Runs the cross compiler in `folder`, with the target's flags."""
    own = environment_words("ARM_CFLAGS" if target.board else "AARCH64_CFLAGS")  # CFLAGS is for this machine's compiler
    compiler, _ = cross_tools(target)
    built = _run([*compiler, "-O2", *target.cflags, *own, *arguments], folder)
    if overflow := re.search(r"region `(FLASH|RAM)' overflowed by (\d+) bytes", built.stderr):
        in_flash = overflow[1] == "FLASH"
        raise TooLargeError(
            f"the model does not fit QEMU's {target.board}: it needs {overflow[2]} bytes more "
            f"{'flash for its code and weights' if in_flash else 'RAM for its arena and arguments'}",
            help=f"try {'--weights=external, whose weights go to RAM' if in_flash else '--ram-limit'}, "
            "or check the model with a target that this machine runs",
        )
    if built.returncode:
        library = "libnewlib-arm-none-eabi" if target.board else "libc6-dev-arm64-cross"
        lacks_library = re.search(r"rdimon\.specs|crt1\.o|\.h: No such file|\.h' file not found", built.stderr)
        raise _failure(built, f"install its C library (on Debian, {library})" if lacks_library else "")


def _run(command: Sequence[str], folder: Path) -> subprocess.CompletedProcess[str]:
    environment = os.environ | {"LC_ALL": "C"}  # some of its messages are read
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, errors="replace")


def _failure(built: subprocess.CompletedProcess[str], help: str = "") -> CompileError:
    first_lines = "\n".join(built.stderr.splitlines()[:20])
    return CompileError(f"the C compiler failed: {shlex.join(built.args)}", note=first_lines, help=help)
