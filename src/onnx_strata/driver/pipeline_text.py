"""Reads pipelines from their text, and edits them by the names of their passes."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, get_args, get_type_hints

from xdsl.passes import ModulePass
from xdsl.utils.arg_spec import ArgSpec, parse_spec
from xdsl.utils.exceptions import ArgSpecParseError
from xdsl.utils.hints import isa, type_repr

from onnx_strata.dialects.diagnostics import CompileError, suggest
from onnx_strata.driver.plugin_loader import Registry, describe_error
from onnx_strata.passes.pipeline import LOWERINGS

PipelineLike: TypeAlias = str | ModulePass | Sequence[str | ModulePass]
Insertions: TypeAlias = Mapping[str, PipelineLike] | Sequence[tuple[str, PipelineLike]]

ANCHORS = ("builtin.module", "func.func", "strata.graph", "loop.kernel", "loop.program", "any")
"""What MLIR's nested syntax may name. Every pass takes the whole module, so an anchor only groups passes."""

_ITEM = re.compile(
    r"""[\s,]+
    | (?P<anchor>[\w.-]+) \s* \(
    | (?P<close>\))
    | (?P<name>[\w.-]+) \s* (?: \{ (?P<options> (?: "(?:\\.|[^"\\])*" | [^{}"] )* ) \} )?""",
    re.VERBOSE,
)


def parse_pipeline(pipeline: PipelineLike, registry: Registry) -> list[ModulePass]:
    """Commas or white space separate the passes."""
    if isinstance(pipeline, ModulePass):
        return [pipeline]
    if isinstance(pipeline, str):
        return [_instance(registry.find(name), options) for name, options in _items(pipeline)]
    if not isinstance(pipeline, Sequence):
        raise CompileError(f"{pipeline!r} is no pass", help="give a pipeline's text, or an instance of a pass")
    return [each for part in pipeline for each in parse_pipeline(part, registry)]


def _items(text: str) -> Iterator[tuple[str, str]]:
    """Each pass's name, and the text of its options."""
    position = depth = 0
    while position < len(text):
        item = _ITEM.match(text, position)
        if item is None or (item["close"] and not depth):
            raise CompileError(
                f"the pipeline is not valid at {text[position : position + 30]!r}",
                help="write it as in 'a,b{x=1 y=2}', in quotes for the shell",
            )
        if item["anchor"] and item["anchor"] not in ANCHORS:
            raise CompileError(
                f"the pipeline nests passes in '{item['anchor']}', which is no op that holds IR",
                help=f"choose from: {', '.join(ANCHORS)}; a pass takes its options in braces",
            )
        depth += bool(item["anchor"]) - bool(item["close"])
        position = item.end()
        if item["name"]:
            yield item["name"], (item["options"] or "").strip()
    if depth:
        raise CompileError("the pipeline lacks a closing ')'")


def options_of(pass_type: type[ModulePass]) -> dict[str, dataclasses.Field[Any]]:
    """By their names on the command line."""
    fields = dataclasses.fields(pass_type)
    return {field.name.replace("_", "-"): field for field in fields if field.init and field.name != "name"}


def _instance(pass_type: type[ModulePass], options: str) -> ModulePass:
    name = pass_type.name
    try:
        given = parse_spec(f"pass{{{options}}}").parameters
    except ArgSpecParseError as cause:
        raise CompileError(
            f"the options of pass '{name}' are not valid: {{{options}}}",
            help=f"write them as in {name}{{x=1 y=2.5e-3 z=1,2}}: spaces between options, and none around '='",
        ) from cause
    try:
        checked = {key: _checked(pass_type, key.replace("_", "-"), values) for key, values in given.items()}
        return pass_type.from_spec(ArgSpec(name, checked))
    except CompileError:
        raise
    except Exception as cause:  # a plugin's pass may check its options in any way
        raise CompileError(f"pass '{name}' refuses its options: {describe_error(cause)}") from cause


def _checked(pass_type: type[ModulePass], key: str, values: tuple[Any, ...]) -> tuple[Any, ...]:
    """The option's values. A flag needs no `=true`, and a float no decimal point."""
    if key not in (known := options_of(pass_type)):
        advice = suggest(key, known) or "it takes none; options are the fields of a @dataclass(frozen=True)"
        raise CompileError(f"pass '{pass_type.name}' has no option '{key}'", help=advice)
    wanted = get_type_hints(pass_type)[known[key].name]
    kinds = (wanted, *get_args(wanted))
    if wanted is bool and not values:
        return (True,)
    if float in kinds and str not in kinds and int not in kinds:
        values = tuple(float(v) if re.fullmatch(r"[-+]?\d+(e-?\d+)?|-?inf", str(v)) else v for v in values)
    fits = isa(values, wanted) or (len(values) <= 1 and isa(values[0] if values else None, wanted))
    if not fits or (bool not in kinds and any(isinstance(value, bool) for value in values)):
        takes = "true or false" if wanted is bool else type_repr(wanted)
        given = ",".join(map(str, values)) or "nothing"
        raise CompileError(f"option '{key}' of pass '{pass_type.name}' takes {takes}, and is given {given}")
    return values


def edit_pipeline(
    passes: Sequence[ModulePass],
    registry: Registry,
    before: Insertions = (),
    after: Insertions = (),
    disabled: str | Iterable[str] = (),
) -> list[ModulePass]:
    """Inserts passes beside others, and leaves some out. Names are as `positions` reads them."""
    earlier, later = _inserted(before, passes, registry), _inserted(after, passes, registry)
    names = re.findall(r"[^\s,]+", disabled if isinstance(disabled, str) else ",".join(disabled))
    dropped = {position for name in names for position in positions(name, passes)}
    unreplaced = [passes[n].name for n in sorted(dropped) if not (earlier[n] or later[n])]
    if needed := [name for name in unreplaced if name in LOWERINGS]:
        raise CompileError(
            f"pass '{needed[0]}' cannot be disabled, since there is no C without it",
            help=f"to replace it, insert your own pass as well, with --insert-pass-after {needed[0]}=PASS",
        )
    edited = []
    for n, own in enumerate(passes):
        edited += [*earlier[n], *later[n]] if n in dropped else [*earlier[n], own, *later[n]]
    return edited


def _inserted(insertions: Insertions, passes: Sequence[ModulePass], registry: Registry) -> list[list[ModulePass]]:
    """For each of the passes, those that go beside it."""
    beside: list[list[ModulePass]] = [[] for _ in passes]
    for anchor, pipeline in insertions.items() if isinstance(insertions, Mapping) else insertions:
        beside[positions(anchor, passes)[0]] += parse_pipeline(pipeline, registry)
    return beside


def positions(name: str, passes: Sequence[ModulePass]) -> list[int]:
    """Where the pass runs. `fold-constants:2` names only the second run of a pass."""
    plain, _, number = name.strip().partition(":")
    found = [position for position, each in enumerate(passes) if each.name == plain]
    if not found:
        raise CompileError(f"the pipeline has no pass '{plain}'", help=suggest(plain, {each.name for each in passes}))
    if number and number not in map(str, range(1, len(found) + 1)):
        raise CompileError(f"the pipeline has no '{name}': the runs of '{plain}' are numbered 1 to {len(found)}")
    return [found[int(number) - 1]] if number else found
