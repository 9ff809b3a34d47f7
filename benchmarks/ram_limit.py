"""Measures what the smallest arena costs in instructions, on an emulated Cortex-M4 and M55.

    python benchmarks/ram_limit.py FOLDER [NAME ...]

Each model is FOLDER/NAME.onnx, and is measured as by mcu.py: without a limit, and with the lowest --ram-limit that both
targets meet. Instructions are given as a multiple of those without a limit.
"""

import argparse
import re
from pathlib import Path

from mcu import BASELINE, measure

import onnx_strata


def lowest_limit(model, target):
    try:
        onnx_strata.compile(model, target=target, io_in_arena=True, ram_limit=0)
    except onnx_strata.CompileError as error:
        if found := re.search(r"can be reached is (\d+) bytes", error.message):
            return int(found[1])
        raise
    return 0


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(BASELINE), help="default: the models of mcu.py")
    args = parser.parse_args()
    print(
        "| Model | Arena, no limit | Smallest arena | Stack and statics | M4 instructions | M55 instructions | Flash |"
    )
    print("|---|---:|---:|---:|---:|---:|---:|")
    for name in args.names:
        model = args.folder / f"{name}.onnx"
        free, whole = measure(model)
        limited, arena = measure(model, ram_limit=max(lowest_limit(model, t) for t in ("cortex-m4", "cortex-m55")))
        m4, m55, _, flash = (under / without for under, without in zip(limited, free))
        print(f"| `{name}` | {whole:,} | {arena:,} | {limited.ram - arena:,} | {m4:.2f}x | {m55:.2f}x | {flash:.2f}x |")


if __name__ == "__main__":
    main()
