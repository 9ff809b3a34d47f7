"""The `onnx-opt` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from onnx_strata.tools.arguments import Exit, add_model_flags, model_options, run_command


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="onnx-opt", description="Runs passes and prints the IR.", allow_abbrev=False)
    parser.add_argument("input", nargs="?", default="-", help="a model, an .mlir file, or - for standard input")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="where to write (default: standard output)")
    parser.add_argument("-p", "--pass-pipeline", default="", metavar="PASSES", help="the passes, as in 'a,b{x=1}'")
    parser.add_argument("--emit", choices=("mlir", "c"), default="mlir", help="what to write")
    parser.add_argument("--list-passes", action="store_true", help="list every pass")
    parser.add_argument("--print-pipeline", action="store_true", help="print the default pipeline for --target")
    parser.add_argument("--load-plugin", action="append", default=[], metavar="FILE.py", help="load a plugin")
    add_model_flags(parser)
    return parser


def _optimise(args: argparse.Namespace) -> int:
    from onnx_strata import workbench
    from onnx_strata.dialects.targets import find_target
    from onnx_strata.dialects.text import StrataContext, verify
    from onnx_strata.passes.pipeline import PASSES, default_pipeline
    from onnx_strata.pipeline_text import parse_pipeline
    from onnx_strata.plugins import load_plugins
    from onnx_strata.program import reported_in

    if args.list_passes:
        print(*(f"{name:<18} {(each.__doc__ or '').splitlines()[0]}" for name, each in PASSES.items()), sep="\n")
    elif args.print_pipeline:
        print(*default_pipeline(find_target(args.target or "generic")), sep="\n")
    else:
        with load_plugins(args.load_plugin) as registry, reported_in(args.input):
            passes = parse_pipeline(args.pass_pipeline, registry)
            module = workbench.read_module(args.input, model_options(args))
            for each in passes:
                each.apply(StrataContext(), module)
                verify(module)
            workbench.write_module(module, args.emit, args.output)
    return Exit.OK


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    return int(run_command(lambda: _optimise(args)))


if __name__ == "__main__":
    sys.exit(main())
