"""Draws the graph at the `onnx` and tensor levels."""

from __future__ import annotations

import itertools
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from onnx_strata.dialects.core import ConstantOp, GraphOp, ReturnOp, graph_of, name_of, nodes_of, returned
from onnx_strata.dialects.diagnostics import CompileError
from onnx_strata.dialects.onnx import OnnxOp
from onnx_strata.dialects.text import levels_of

_LONGEST_LINE = 48
_DEFAULTS = (
    'graph [compound=true, fontname="Helvetica", fontsize=10, labeljust=l, ranksep=0.3]',
    'node [shape=box, style="rounded,filled", fillcolor="#dbe9f6", fontname="Helvetica", fontsize=11, height=0.3]',
    'edge [fontname="Helvetica", fontsize=9, color="#555555", arrowsize=0.7]',
)
_PORT = 'shape=ellipse, style=filled, fillcolor="#fdf0cf"'
_CONSTANT = 'shape=plaintext, style="", fontsize=9, fontcolor="#666666"'
_FUSED = 'style="rounded,filled"; fillcolor="#e6f3e1"; color="#6a9f58"'
_REGION = 'style=dashed; color="#555555"'


def to_dot(module: ModuleOp) -> str:
    """The graph in Graphviz's language. An op made of several ONNX nodes is a cluster of them."""
    if levels_of(module) == {"loop"}:
        raise CompileError(
            "only the onnx and tensor levels can be drawn, and the IR is at the loop level",
            help="end the pipeline before lower-to-loops",
        )
    return _Drawing(graph_of(module)).text()


def to_svg(module: ModuleOp) -> bytes:
    try:
        drawn = subprocess.run(["dot", "-Tsvg"], input=to_dot(module).encode(), capture_output=True)
    except OSError as error:
        raise CompileError(
            f"cannot run Graphviz's dot: {error.strerror}", help="install Graphviz, or use --emit=dot"
        ) from error
    if drawn.returncode:
        raise CompileError("Graphviz's dot failed", note=drawn.stderr.decode(errors="replace"))
    return drawn.stdout


def _label(*lines: str) -> str:
    """Graphviz gives a meaning to backslashes and to HTML entities, even inside quotes."""
    short = [line if len(line) <= _LONGEST_LINE else f"...{line[3 - _LONGEST_LINE :]}" for line in lines if line]
    shown = ["".join(c if c.isprintable() else ascii(c)[1:-1] for c in line) for line in short]
    escaped = [line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in shown]
    return 'label="' + "\\n".join(escaped) + '"'


class _Figure(NamedTuple):
    """The boxes where edges arrive and leave, and the cluster around them, if any."""

    first: str
    last: str
    cluster: str = ""


class _Drawing:
    def __init__(self, graph: GraphOp) -> None:
        self._numbers = itertools.count()
        self._lines = list(_DEFAULTS)
        self._edges: list[str] = []  # they come last: an edge inside a cluster would pull both its ends in
        self._sources: dict[SSAValue, _Figure] = {}
        self._draw_block(graph.block)
        for name, value in zip(graph.output_names, returned(graph.block)):
            self._draw_use(value, self._box([name], _PORT))

    def text(self) -> str:
        return "digraph model {\n" + "".join(f"  {line}\n" for line in (*self._lines, *self._edges)) + "}\n"

    def _box(self, lines: Sequence[str], style: str = "") -> _Figure:
        name = f"n{next(self._numbers)}"
        self._lines.append(f"{name} [{', '.join(filter(None, (_label(*lines), style)))}]")
        return _Figure(name, name)

    @contextmanager
    def _cluster(self, title: str, style: str) -> Iterator[str]:
        name = f"cluster{next(self._numbers)}"
        self._lines.append(f"subgraph {name} {{ {_label(title)}; {style}")
        yield name
        self._lines.append("}")

    def _draw_use(self, value: SSAValue, reader: _Figure, *style: str) -> None:
        source = self._sources[value]
        ends = [f"{end}={each.cluster}" for end, each in (("ltail", source), ("lhead", reader)) if each.cluster]
        self._edges.append(f"{source.last} -> {reader.first} [{', '.join([_label(f' {value.type}'), *ends, *style])}]")

    def _draw_block(self, block: Block) -> None:
        for argument in block.args:
            name = name_of(argument) or argument.name_hint or f"argument {argument.index}"
            self._sources[argument] = self._box([name], _PORT)
        for op in list(block.ops)[:-1]:
            figure = self._draw_op(op)
            self._sources.update(dict.fromkeys(op.results, figure))
            for operand in dict.fromkeys(op.operands):
                self._draw_use(operand, figure)
            self._draw_regions(op, figure)

    def _draw_op(self, op: Operation) -> _Figure:
        if isinstance(op, ConstantOp):
            return self._box([name_of(op.result) or "constant"], _CONSTANT)
        nodes = [(node.op_type, node.name or f"node {node.index}") for node in nodes_of([op])]
        if len(nodes) <= 1:
            op_type, name = nodes[0] if nodes else ("", "")
            return self._box([op.name, "" if op.name.endswith(f".{op_type}") else op_type, name])
        with self._cluster(op.name, _FUSED) as cluster:
            boxes = [self._box(lines).first for lines in nodes]
        self._edges += [f"{a} -> {b} [style=invis, weight=10]" for a, b in itertools.pairwise(boxes)]
        return _Figure(boxes[0], boxes[-1], cluster)

    def _draw_regions(self, op: Operation, figure: _Figure) -> None:
        titles = list(op.blocks) if isinstance(op, OnnxOp) else [f"region {n}" for n in range(len(op.regions))]
        for title, region in zip(titles, op.regions):
            if not isinstance(region.block.last_op, ReturnOp):  # a routine's statements are no graph
                continue
            with self._cluster(title, _REGION):
                self._draw_block(region.block)
            for value in returned(region.block):
                self._draw_use(value, figure, "style=dashed")
