"""A folder of models, in ONNX's test layout."""

from pathlib import Path

import onnx_strata
from benchmarks.measuring import command_line, keywords
from onnx_strata.dialects.loop import program_of
from onnx_strata.verifying.samples import read_test_data

_LAYOUT = "holds NAME/model.onnx, NAME/test_data_set_0/ and optionally NAME/flags, with flags that fix its shapes"


class Model:
    def __init__(self, folder):
        self.folder, self.name, self.file = folder, folder.name, folder / "model.onnx"
        self.flags = (folder / "flags").read_text() if (folder / "flags").exists() else ""

    def compile(self, **options):
        return onnx_strata.compile(self.file, **keywords(self.flags), **options)

    def feeds(self, program):
        """The first set of inputs, in the order of the program's arguments."""
        entry = program_of(program.module)
        return next(read_test_data(self.folder, entry.inputs, entry.outputs)).feeds


def folder_command_line(description):
    parser = command_line(description)
    parser.add_argument("folder", type=Path, help=_LAYOUT)
    parser.add_argument("names", nargs="*", help="the models to measure (default: all)")
    return parser


def chosen_models(parser, args):
    names = args.names or sorted(file.parent.name for file in args.folder.glob("*/model.onnx"))
    models = [Model(args.folder / name) for name in names or ["NAME"]]
    if missing := [model.file for model in models if not model.file.is_file()]:
        parser.error(f"there is no {missing[0]}")
    return models
