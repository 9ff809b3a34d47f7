"""Measures what the smallest arena costs in instructions, on an emulated Cortex-M4 and M55.

    python -m benchmarks.ram_limit FOLDER [NAME ...]

Each model is measured as by benchmarks.mcu: without a limit, and with the lowest --ram-limit that both targets meet.
Instructions and flash are multiples of those without a limit.
"""

import re

import onnx_strata
from benchmarks.mcu import BOARDS, board_command_line, measure
from benchmarks.measuring import print_table


def lowest_limit(model, target):
    try:
        onnx_strata.compile(model, target=target, io_in_arena=True, ram_limit=0)
    except onnx_strata.CompileError as error:
        if found := re.search(r"can be reached is (\d+) bytes", error.message):
            return int(found[1])
        raise
    return 0


def row(model):
    free, whole = measure(model)
    limited, arena = measure(model, ram_limit=max(lowest_limit(model, target) for target in BOARDS))
    return {
        "model": model.stem,
        "arena, no limit": f"{whole:,}",
        "smallest arena": f"{arena:,}",
        "stack and statics": f"{limited.ram - arena:,}",
        "M4 instructions": f"{limited.m4_instructions / free.m4_instructions:.2f}x",
        "M55 instructions": f"{limited.m55_instructions / free.m55_instructions:.2f}x",
        "flash": f"{limited.flash / free.flash:.2f}x",
    }


def main():
    args = board_command_line(__doc__).parse_args()
    print_table(row(args.folder / f"{name}.onnx") for name in args.names)


if __name__ == "__main__":
    main()
