"""The schedule file: JSON with an entry for each nest. It waits in the module until `choose-schedules` takes it."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from onnx_strata.dialects.core import module_entry, set_module_entry
from onnx_strata.dialects.diagnostics import CompileError, suggest
from onnx_strata.dialects.settings import Settings
from onnx_strata.passes.loop.tiling.nests import Nest, Program

SCHEDULE = "strata.schedule"
FORMAT, VERSION = "onnx-strata schedule", 1
LARGEST_FILE = 64 << 20
_AGAIN = "make one for this model and these flags with onnx-opt --emit=schedule"

Entries = dict[str, dict[str, Any]]
"""By the names of the nests."""


def identity_of(nest: Nest) -> dict[str, Any]:
    """What tells a nest from that of the same name in another model."""
    return {"nodes": [node.label() for call in nest.calls[:1] for node in call.nodes], "axes": str(nest)}


def entries_of(module: ModuleOp) -> Entries:
    """Those of all nests, which must not have been built yet."""
    program = Program(module)
    entries: Entries = {}
    for kernel in (kernel for kernel in program.kernels if kernel.schedules):
        if len(nests := program.nests(kernel)) != len(kernel.schedules):
            raise CompileError(
                f"kernel '{kernel.symbol}' is built already", help="start from the model, or from IR before that"
            )
        entries |= {nest.name: identity_of(nest) | fields for nest, fields in zip(nests, kernel.schedules)}
    return entries


def _spell(value: Any, indent: str = "") -> str:
    """JSON with a line for each field."""
    if not isinstance(value, dict) or not value:
        return json.dumps(value)
    lines = [f"{indent}  {json.dumps(key)}: {_spell(item, indent + '  ')}" for key, item in value.items()]
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


@dataclass(frozen=True)
class ScheduleFile:
    path: str
    target: str
    entries: Entries

    @staticmethod
    def read(path: str | os.PathLike[str]) -> ScheduleFile:
        with _in_file(os.fspath(path)):
            try:
                with Path(path).open("rb") as file:
                    data = file.read(LARGEST_FILE + 1)
            except OSError as cause:
                raise CompileError(f"cannot read the schedule: {cause.strerror}", help=_AGAIN) from cause
            if len(data) > LARGEST_FILE:
                raise CompileError(f"it is past the limit of {LARGEST_FILE} bytes for a schedule")
        return ScheduleFile.parse(os.fspath(path), data)

    @staticmethod
    def parse(path: str, data: str | bytes) -> ScheduleFile:
        with _in_file(path):
            try:
                document = json.loads(data, object_pairs_hook=_once_each)
            except (ValueError, RecursionError) as cause:
                raise CompileError(f"the schedule is no JSON: {cause}", help=_AGAIN) from cause
            if not isinstance(document, dict) or document.get("format") != FORMAT:
                raise CompileError(f'it is no schedule, which starts with "format": "{FORMAT}"', help=_AGAIN)
            if (version := document.get("version")) != VERSION or version is True:
                raise CompileError(f"the schedule has format version {version}; this release reads {VERSION}")
            known = ("format", "version", "target", "kernels")
            if unknown := [key for key in document if key not in known]:
                raise CompileError(f"a schedule has no key '{unknown[0]}'", help=suggest(unknown[0], known))
            target, entries = document.get("target"), document.get("kernels", {})
            if not isinstance(target, str) or not isinstance(entries, dict):
                raise CompileError('a schedule needs the name of its "target", and its "kernels" by name', help=_AGAIN)
            if wrong := [name for name, entry in entries.items() if not isinstance(entry, dict)]:
                raise CompileError(f"kernel '{wrong[0]}' needs its fields in braces, as in {{\"tile\": [4, 32]}}")
        return ScheduleFile(path, target, entries)

    def text(self) -> str:
        return _spell({"format": FORMAT, "version": VERSION, "target": self.target, "kernels": self.entries}) + "\n"

    def store(self, module: ModuleOp) -> None:
        set_module_entry(module, SCHEDULE, {"file": self.path, "text": self.text()})

    def fields(self, nest: Nest) -> dict[str, Any]:
        """Those that it sets for a nest."""
        entry, identity = self.entries.get(nest.name, {}), identity_of(nest)
        for key, own in identity.items():
            if entry.get(key, own) != own:
                raise CompileError(
                    "the entry is for another model, or for other flags",
                    note=f"its {key}: {json.dumps(entry[key])}\nthe kernel's: {json.dumps(own)}",
                    help=_AGAIN,
                )
        return {key: value for key, value in entry.items() if key not in identity}

    @contextmanager
    def about(self, nest: Nest) -> Iterator[None]:
        """Has an error name the file and the kernel."""
        try:
            yield
        except CompileError as error:
            error.file, error.node = self.path, f"kernel '{nest.name}'"
            raise


def take_schedule(module: ModuleOp, nests: Sequence[Nest]) -> ScheduleFile:
    """Removes the module's, and checks that it is for this target and these nests. It is empty if there is none."""
    stored, target = module_entry(module, SCHEDULE), Settings.of(module).target
    if module.attributes.pop(SCHEDULE, None) is None:
        return ScheduleFile("", target, {})
    given, names = ScheduleFile.parse(str(stored.get("file", "")), str(stored.get("text"))), {n.name for n in nests}
    with _in_file(given.path):
        if given.target != target:
            raise CompileError(f"the schedule is for the target {given.target}, and not {target}", help=_AGAIN)
        if unknown := [name for name in given.entries if name not in names]:
            note = "the schedule may be for another model, or for other flags"
            raise CompileError(f"there is no kernel '{unknown[0]}'", note=note, help=_AGAIN)
    return given


def _once_each(pairs: Sequence[tuple[str, Any]]) -> Mapping[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) != value:
            raise CompileError(f"the schedule gives '{key}' twice", help="keep one of them")
    return found


@contextmanager
def _in_file(path: str) -> Iterator[None]:
    try:
        yield
    except CompileError as error:
        error.file = path
        raise
