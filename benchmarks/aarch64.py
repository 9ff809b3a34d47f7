"""Counts the instructions of one inference on each AArch64 target, under QEMU.

    python -m benchmarks.aarch64 FOLDER [NAME ...]

The inputs are zeros. QEMU logs each block of code once as it translates it, and then whenever it runs.
"""

import subprocess
import tempfile
from pathlib import Path

from benchmarks.measuring import print_table
from benchmarks.model_folder import chosen_models, folder_command_line
from onnx_strata.dialects.targets import find_target

TARGETS = ("aarch64", "aarch64-dotprod", "aarch64-i8mm")
_MAIN = """#include "net.h"
static _Alignas(NET_ARENA_ALIGN) unsigned char arena[NET_ARENA_SIZE];
int main(int count, char **arguments) { return count > 1 ? net_run(arena) : 0; }
"""


def executed(program, *arguments):
    command = ["qemu-aarch64", "-cpu", "max", "-d", "in_asm,exec,nochain", "-D", "/dev/stdout", program, *arguments]
    sizes, translated, total = {}, 0, 0
    with subprocess.Popen(command, stdout=subprocess.PIPE) as qemu:
        for line in qemu.stdout:
            if line.startswith(b"0x"):
                translated += 1
            elif line.startswith(b"Trace"):
                if translated:
                    sizes[line], translated = translated, 0
                total += sizes[line]
    if qemu.returncode:
        raise SystemExit(f"{program} returned {qemu.returncode}")
    return total


def instructions(model, target):
    with tempfile.TemporaryDirectory() as folder:
        model.compile(target=target, io_in_arena=True).write(Path(folder, "net.c"))
        Path(folder, "main.c").write_text(_MAIN)
        build = ["aarch64-linux-gnu-gcc", "-O2", *find_target(target).cflags, "-static", "net.c", "main.c", "-lm"]
        subprocess.run(build, cwd=folder, check=True)
        return executed(Path(folder, "a.out"), "run") - executed(Path(folder, "a.out"))


def main():
    parser = folder_command_line(__doc__)
    print_table(
        {"model": model.name} | {f"`{target}`": f"{instructions(model, target):,}" for target in TARGETS}
        for model in chosen_models(parser, parser.parse_args())
    )


if __name__ == "__main__":
    main()
