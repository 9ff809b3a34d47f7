"""Builds programs for a target that this machine does not run, and runs them in QEMU: on a board, or as Linux would."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onnx_strata.c.interface import Parameter
from onnx_strata.dialects.diagnostics import CompileError
from onnx_strata.dialects.settings import Settings
from onnx_strata.dialects.targets import Target, environment_words, runs_in_qemu
from onnx_strata.writing.files import write_files

BOARD_FILES = Path(str(resources.files("onnx_strata.runtime_c"))) / "boards"
"""The start-up code and the linker scripts."""

_TOOLS = {
    "ARM_CC": ("arm-none-eabi-gcc", "gcc-arm-none-eabi and libnewlib-arm-none-eabi"),
    "QEMU_ARM": ("qemu-system-arm", "qemu-system-arm"),
    "AARCH64_CC": ("aarch64-linux-gnu-gcc", "gcc-aarch64-linux-gnu and libc6-dev-arm64-cross"),
    "QEMU_AARCH64": ("qemu-aarch64", "qemu-user"),
}
"""By the environment variable that names another: the program, and Debian's packages for it."""

_ALIGNMENT = 64
_GAP = 0xC5
"""What lies between the arguments, so that a write outside them shows."""


class TooLargeError(CompileError):
    """A program needs more memory than the board has."""


def _tools(target: Target) -> list[list[str]]:
    """The commands of the cross compiler and of QEMU, which are both installed."""
    commands = []
    for variable in ("ARM_CC", "QEMU_ARM") if target.board else ("AARCH64_CC", "QEMU_AARCH64"):
        program, packages = _TOOLS[variable]
        commands.append(command := environment_words(variable) or [program])
        if not shutil.which(command[0]):
            raise CompileError(
                f"running code for {target.name} on this machine needs {command[0]}, which is not installed",
                help=f"install it (on Debian, {packages}), or name it in {variable}",
            )
    return commands


def _machine(target: Target) -> str:
    return f"QEMU's {target.board or 'AArch64'}" if runs_in_qemu(target) else "this machine"


def cross_compile(arguments: Sequence[str], folder: Path, target: Target) -> None:
    """Runs the cross compiler in `folder`, with the target's flags."""
    own = environment_words("ARM_CFLAGS" if target.board else "AARCH64_CFLAGS")  # CFLAGS is for this machine's compiler
    command = [*_tools(target)[0], "-O2", *target.cflags, *own, *arguments]
    environment = os.environ | {"LC_ALL": "C"}
    built = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, errors="replace")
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
        raise CompileError(
            f"the C compiler failed: {shlex.join(command)}",
            note="\n".join(built.stderr.splitlines()[:20]),
            help=f"install its C library (on Debian, {library})" * bool(lacks_library),
        )


def build_image(sources: Sequence[Path], target: Target, cflags: Sequence[str] = ()) -> bytes:
    """Links C files that stand in one folder and define `main`, for `run_image`. Returns the ELF file."""
    folder, files, linking = sources[0].parent, [f"./{source.name}" for source in sources], ["-static"]
    if target.board:
        linking = ["--specs=rdimon.specs", "-nostartfiles", f"-L{BOARD_FILES}", f"-T{target.board}.ld"]
        files += ["-Wl,--gc-sections", str(BOARD_FILES / "start.c")]
    with tempfile.TemporaryDirectory(prefix="onnx-strata-") as output:
        image = Path(output, "image.elf")
        cross_compile([f"-I{BOARD_FILES}", *cflags, *linking, *files, "-lm", "-o", str(image)], folder, target)
        return image.read_bytes()


def run_image(image: bytes, target: Target, folder: Path) -> subprocess.CompletedProcess[str]:
    """Runs a program to its end. It finds its files in `folder`, and all that it prints is the result's `stdout`."""
    write_files(folder, {"image.elf": image})[0].chmod(0o700)
    flags = ["-display", "none", "-monitor", "none", "-serial", "none", "-semihosting", "-icount", "shift=7"]
    return subprocess.run(
        [*_tools(target)[1], *(["-M", target.board, *flags, "-kernel"] if target.board else []), "image.elf"],
        cwd=folder,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )


class Measurement(NamedTuple):
    """What one call took on the board."""

    instructions: int
    stack_bytes: int


class Board:
    """A model's functions in QEMU. Each call starts the program anew, and carries its arguments there and back.

    `files` are those of a model named `net`. An argument is aligned as far as its parameter asks, and no further.
    """

    _driver = "call.c"

    def __init__(
        self,
        files: Mapping[str, bytes | bytearray],
        parameters: Sequence[Parameter],
        settings: Settings,
        cflags: Sequence[str] = (),
        function: str = "net_run",
    ) -> None:
        target = settings.machine
        self._target, self._parameters, count = target, parameters, len(parameters)
        self._state = [parameter for parameter in parameters if parameter.name == "state"]
        words = [(name, "<u8") for name in ("resets", "seed", "status", "instructions", "stack")]
        self._request = np.dtype([*words, ("offsets", "<u8", (count,)), ("sizes", "<u8", (count,))])
        size = self._request.itemsize + sum(each.size + 3 * _ALIGNMENT for each in parameters) + _ALIGNMENT
        if size >= 1 << 30:  # the C compiler would refuse the array before the linker could say so
            raise TooLargeError(f"the model does not fit {_machine(target)}: it needs {size} bytes of RAM")
        macros = {
            "ON_BOARD": int(bool(target.board)),
            "MEMORY_SIZE": size,
            "ARGUMENT_COUNT": count,
            "ALIGNMENTS": ", ".join(str(each.alignment) for each in parameters),
            "WRITTEN": ", ".join(str(int(each.written)) for each in parameters),
            "RUN": f"{function}({', '.join(f'pointers[{n}]' for n in range(count))})",
            "RESET": "net_reset(pointers[0], memory.request.seed)" if self._state else "(void)0",
        }
        header = f'#include "net.h"\nint {function}({", ".join(each.declaration for each in parameters)});\n'
        header += "".join(f"#define {name} {value}\n" for name, value in macros.items())
        caller = {"call.h": header.encode(), "call.c": (BOARD_FILES / self._driver).read_bytes()}
        with tempfile.TemporaryDirectory(prefix="onnx-strata-") as folder:
            written = write_files(Path(folder), {**files, **caller})
            self._build([file for file in written if file.suffix == ".c"], settings, cflags)

    def _build(self, sources: Sequence[Path], settings: Settings, cflags: Sequence[str]) -> None:
        self._image = build_image(sources, self._target, [*settings.cflags, *cflags])

    def lend(self, buffer: Any) -> Any:
        return buffer

    def run(self, arguments: Sequence[Any]) -> tuple[int, Measurement | None]:
        """What the function returns for these buffers, and on a board what it took."""
        reply = self._call(self._parameters, arguments)
        measurement = Measurement(int(reply["instructions"]), int(reply["stack"]))
        return int(reply["status"]), measurement if self._target.board else None

    def reset(self, state: Any, seed: int) -> None:
        self._call(self._state, [state], resets=1, seed=seed)

    def _call(self, parameters: Sequence[Parameter], arguments: Sequence[Any], **fields: int) -> Any:
        arrays = [np.frombuffer(argument, np.uint8) for argument in arguments]
        request, spans, end = np.zeros((), self._request), [], self._request.itemsize
        for n, (parameter, array) in enumerate(zip(parameters, arrays)):
            start = end + -end % _ALIGNMENT + _ALIGNMENT + parameter.alignment % _ALIGNMENT
            request["offsets"][n], request["sizes"][n], end = start, array.size, start + array.size
            spans.append(slice(start, end))
        for name, value in fields.items():
            request[name] = value
        sent = np.full(end + _ALIGNMENT, _GAP, np.uint8)
        sent[: request.nbytes] = np.frombuffer(request.tobytes(), np.uint8)
        for array, span in zip(arrays, spans):
            sent[span] = array
        received = self._exchange(sent)
        for parameter, array, span in zip(parameters, arrays, spans):
            if parameter.written:
                array[:] = sent[span] = received[span]
        if not np.array_equal(sent[request.nbytes :], received[request.nbytes :]):
            raise CompileError(f"the generated C wrote outside its arena and outputs on {_machine(self._target)}")
        return np.frombuffer(received, self._request, 1)[0]

    def _exchange(self, memory: Any) -> Any:
        with tempfile.TemporaryDirectory(prefix="onnx-strata-") as folder:
            (file,) = write_files(Path(folder), {"memory": memory.tobytes()})
            done = run_image(self._image, self._target, Path(folder))
            if done.returncode:
                raise CompileError(
                    f"the run on {_machine(self._target)} failed, with exit status {done.returncode}",
                    note="\n".join(done.stdout.splitlines()[:8]),
                )
            return np.fromfile(file, np.uint8)
