"""Reads modules and pipelines for `onnx-opt`, and writes modules back."""

from __future__ import annotations

import io
import re
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.utils import arg_spec
from xdsl.utils.exceptions import ArgSpecParseError

from onnx_strata.c.printer import print_c
from onnx_strata.dialects.constants import load_constants, save_constants
from onnx_strata.dialects.diagnostics import CompileError, suggest
from onnx_strata.dialects.settings import Settings
from onnx_strata.dialects.text import parse_module, print_module, stored_constants
from onnx_strata.files import write_files
from onnx_strata.importer import import_model
from onnx_strata.input_shapes import set_input_shapes
from onnx_strata.model_file import read_model
from onnx_strata.passes.onnx.infer_types import infer_types
from onnx_strata.passes.pipeline import PASSES


def parse_pipeline(text: str) -> list[ModulePass]:
    inner = re.fullmatch(r"\s*builtin\.module\((.*)\)\s*", text, re.S)
    try:
        specs = list(arg_spec.parse_pipeline((inner[1] if inner else text).strip()))
        if unknown := [spec.name for spec in specs if spec.name not in PASSES]:
            raise CompileError(f"unknown pass '{unknown[0]}'", help=suggest(unknown[0], PASSES))
        return [PASSES[spec.name].from_spec(spec) for spec in specs]
    except (ArgSpecParseError, ValueError) as error:
        raise CompileError(f"the pipeline is not valid: {error}") from error


def read_module(source: str, options: dict[str, Any]) -> ModuleOp:
    """`options` are keywords of `compile`; they override the settings that IR carries."""
    dims, input_shapes, bounds = (options.pop(key, {}) for key in ("dims", "input_shapes", "max_extent"))
    options |= {"max_extent": bounds.pop(None)} if None in bounds else {}
    options |= {"max_extents": bounds} if bounds else {}
    is_ir = source == "-" or Path(source).suffix == ".mlir"
    if is_ir:
        try:
            text = sys.stdin.read() if source == "-" else Path(source).read_text("utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise CompileError(f"cannot read it: {error}") from error
        module = parse_module(text, source, lambda: load_constants(Path(f"{source}.constants")))
    else:
        module = import_model(read_model(source), Settings())
    if options:
        replace(Settings.of(module), **options).store(module)
    if dims or input_shapes or not is_ir:
        set_input_shapes(module, dims, input_shapes)
        infer_types(module)
    return module


def write_module(module: ModuleOp, emit: str, output: Path | None) -> None:
    if emit == "c":
        files = print_c(module, output.stem if output else "net")
    else:
        files = {output.name if output else "": print_module(module).encode()}
        if output and (constants := list(stored_constants(module))):
            save_constants(stream := io.BytesIO(), constants)
            files[f"{output.name}.constants"] = stream.getvalue()
    if output:
        write_files(output.parent, files)
    else:
        sys.stdout.write(next(iter(files.values())).decode())
