"""Finds the calls that can take turns on a block of rows, because no row of one needs another row of the others."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from onnx_strata.dialects import index, loop, scalar
from onnx_strata.dialects.effects import Effects, Kernels
from onnx_strata.dialects.expr import Dim, Expr, find, rename_buffers, to_dim
from onnx_strata.dialects.loop import CallOp, ForOp, KernelOp, Statement
from onnx_strata.passes.loop.rewriting import perfect_nest

_MOST_CALLS = 12
_MOST_BUFFERS = 64
_FARTHEST = 48
"""Statements from a chain's first call to its last."""


@dataclass(eq=False)
class Link:
    """A call of a kernel that is one nest of parallel loops over `axes`."""

    call: CallOp
    kernel: KernelOp
    effects: Effects
    axes: list[Expr]
    body: list[Statement]
    buffers: dict[str, str]
    """The buffer that the call passes for each parameter."""
    accesses: dict[str, list[Expr]]
    """The loads and writes of each of those buffers."""
    hot: list[Expr]
    """The loads within its reductions."""
    _widths: dict[tuple[str, int], Dim | None] = field(default_factory=dict)

    @staticmethod
    def of(call: CallOp, kernel: KernelOp, weights: Collection[str]) -> Link | None:
        """None for a reduction over weights, which is faster when all rows meet each panel of them in turn."""
        axes, body = perfect_nest(kernel.statements(), "parallel")
        loops = [op for op in loop.descend(body) if isinstance(op, ForOp | loop.WhileOp)]
        if not axes or any(not isinstance(op, ForOp) or op.kind != "reduce" for op in loops):
            return None
        buffers = {p.name: buffer for p, buffer in kernel.arguments(call)}
        hot = [load for load in find(loop.expressions_in(loops), "load") if load.buffer in buffers]
        if any(buffers[load.buffer] in weights for load in hot):
            return None
        if any(p.scratch or p.type.dtype.is_packed or not p.type.dtype.bits for p in kernel.parameters):
            return None
        accesses: dict[str, list[Expr]] = {buffer: [] for buffer in call.buffers}
        for access in loop.accesses_in(body):
            if access.buffer in buffers:
                accesses[buffers[access.buffer]].append(access)
        return Link(call, kernel, Effects([call], {call.callee: kernel}), axes, body, buffers, accesses, hot)

    def extents(self, depth: int) -> list[Dim]:
        return index.extents(self.axes[:depth])

    def row(self, depth: int) -> Expr:
        """The number of the row, when the first `depth` axes count the rows."""
        return index.step_number(self.axes[:depth])

    def width(self, buffer: str, depth: int) -> Dim | None:
        """w, if row r touches only the w elements from r * w on."""
        if (buffer, depth) not in self._widths:
            found = [self._width(scalar.address(access), depth) for access in self.accesses[buffer]]
            self._widths[buffer, depth] = found[0] if found and all(each == found[0] for each in found) else None
        return self._widths[buffer, depth]

    def _width(self, position: Expr, depth: int) -> Dim | None:
        if not isinstance(width := index.stride(position, self.axes[depth - 1]), int | Expr) or position.reads:
            return None
        rest = position - self.row(depth) * width
        apart = rest.vars.isdisjoint(self.axes[:depth]) and all(v.op == "symbol" for v in index.lift(width).vars)
        return to_dim(width) if apart and index.proves(rest) and index.proves(width - 1 - rest) else None

    def suits(self, depth: int) -> bool:
        """Whether it loses nothing by having few rows at a time, as it would if vectors ran along them."""
        if len(self.axes) != depth:
            return len(self.axes) > depth and not any(set(self.axes) & axis.args[0].vars for axis in self.axes)
        streams = [load for load in self.hot if any(v.op == "var" for v in load.vars - set(self.axes))]
        return all(index.usual_stride(scalar.address(load), self.axes[-1]) != 1 for load in streams)

    def renamed(self, names: Mapping[str, str]) -> list[Statement]:
        """Its body, with `names` for the buffers."""
        own = {parameter: names[buffer] for parameter, buffer in self.buffers.items()}
        return [op.mapped(lambda exprs: rename_buffers(exprs, lambda name: own.get(name, name))) for op in self.body]


@dataclass
class Chain:
    """The first `depth` axes of each link count the same rows. `widths` has the buffers that they pass each other."""

    links: list[Link]
    depth: int
    widths: dict[str, Dim]

    @property
    def extents(self) -> list[Dim]:
        return self.links[0].extents(self.depth)

    @property
    def buffers(self) -> list[str]:
        return list(dict.fromkeys(buffer for link in self.links for buffer in link.accesses))

    @property
    def written(self) -> set[str]:
        return {buffer for link in self.links for buffer in link.effects.writes}

    def users(self, buffer: str) -> list[Link]:
        return [link for link in self.links if buffer in link.accesses]

    def extended(self, link: Link) -> Chain | None:
        """With a later call that reads one of its results, if rows stay independent."""
        if self.written.isdisjoint(link.accesses) or not link.suits(self.depth):
            return None
        if link.extents(self.depth) != self.extents or len({*self.buffers, *link.accesses}) > _MOST_BUFFERS:
            return None
        widths, written = dict(self.widths), self.written | link.effects.writes
        for buffer in link.accesses:
            if buffer in written and (users := self.users(buffer)):
                width = link.width(buffer, self.depth)
                if width is None or any(user.width(buffer, self.depth) != width for user in users):
                    return None
                widths[buffer] = width
        return Chain([*self.links, link], self.depth, widths)

    def can_follow(self, op: Statement, effects: Effects) -> bool:
        """Whether the chain may run after a statement that stands after it, and that has these effects."""
        return not op.regions and not any(link.effects.conflicts(effects) for link in self.links)


def chains_in(statements: Sequence[Statement], links: Mapping[Statement, Link], kernels: Kernels) -> Iterator[Chain]:
    """Every chain of two calls or more. All its calls can move to the place of its last."""
    effects = {op: Effects([op], kernels) for op in statements}
    for start, first in enumerate(map(links.get, statements)):
        if first is None:
            continue
        for depth in filter(first.suits, range(1, len(first.axes) + 1)):
            chain = Chain([first], depth, {})
            for op in statements[start + 1 : start + _FARTHEST]:
                if op in links and len(chain.links) < _MOST_CALLS and (longer := chain.extended(links[op])):
                    yield (chain := longer)
                elif not chain.can_follow(op, effects[op]):
                    break
