"""Runs a loop-level program's addresses one by one, without its values. It shares no code with the planner.

Indices and conditions may depend on counters, symbols and weights, but not on data.
"""

import itertools
import math
from collections import defaultdict

from onnx_strata.dialects import loop
from onnx_strata.dialects.expr import ACCESSES, WRITES, walk

FORMS = {
    "floordiv": "({0} // {1})",
    "mod": "({0} % {1})",
    "min": "min({0}, {1})",
    "max": "max({0}, {1})",
    "nonneg": "({0} >= 0)",
    "zero": "({0} == 0)",
    "and": "({0} and {1})",
    "or": "({0} or {1})",
    "not": "(not {0})",
    "select": "({1} if {0} else {2})",
    "cast": "int({0})",
}


def python(expr):
    if expr.op in ("const", "var", "symbol"):
        return f"symbols[{expr.attr[0]!r}]" if expr.op == "symbol" else f"({expr.attr})"
    args = [python(arg) for arg in expr.args]
    if expr.op == "poly":
        terms = ("*".join([str(factor), *(args[n] for n in places)]) for factor, places in expr.attr)
        return f"({' + '.join(terms)})"
    if expr.op == "load":
        return f"(weights[{expr.attr!r}].item({args[0]}) if {args[1]} else 0)"
    return FORMS[expr.op].format(*args)


def source(statements, names, held):
    """Python that yields each access to one of `names`, each thread's number, and the ops that it puts in `held`."""

    def block(head, body):
        return [head, *(" " + line for line in source(body, names, held))]

    yield "pass"
    for op in statements:
        if isinstance(op, loop.ForOp):
            head, *body = block(f"for {op.var.attr} in range({python(op.var.args[0])}):", op.statements())
            yield from [head, *[f" yield {op.var.attr}"] * (op.kind == "threads"), *body]
        elif isinstance(op, loop.WhileOp):
            yield from block(f"while {python(op.condition)}:", op.statements())
        elif isinstance(op, loop.IfOp):
            for region, head in zip(range(len(op.regions)), [f"if {python(op.condition)}:", "else:"]):
                yield from block(head, op.statements(region))
        elif isinstance(op, loop.BindOp):
            yield f"{', '.join(map(python, op.values))} = {', '.join(map(python, op.values.values()))}"
        elif isinstance(op, loop.CallOp | loop.BufferOp | loop.BarrierOp):
            yield f"yield held[{len(held)}]"
            held.append(op)
        else:
            for access in (e for e in walk(op.expressions()) if e.op in ACCESSES and e.attr in names):
                writes = access.op in WRITES
                first, mask = python(access.args[writes]), "True" if writes else python(access.args[-1])
                count = python(access.args[writes + 1]) if access.op[0] == "v" else 1
                width = access.dtype.element.bits // 8
                yield f"if {mask}: yield {access.attr!r}, {writes}, {first} * {width}, {count} * {width}"


def events(function, names, symbols, weights=None):
    """What a kernel or the program does, in order. An access is (name, whether it writes, first byte, bytes)."""
    scope = {"symbols": symbols, "weights": weights, "held": []}
    exec("\n ".join(["def run():", "yield from ()", *source(function.statements(), names, scope["held"])]), scope)
    return scope["run"]()


class Arena:
    """Which buffer wrote each byte last, and all the bytes that each has written since it was declared."""

    def __init__(self, buffers):
        self.buffers, self.owner, self.written = buffers, {}, {name: set() for name in buffers}
        self.thread, self.touched, self.changed = 0, defaultdict(set), defaultdict(set)
        """The running thread, and the bytes that each has used and written since the last barrier."""

    def barrier(self):
        for a, b in itertools.permutations(self.touched, 2):
            assert self.changed[a].isdisjoint(self.touched[b]), f"thread {a} races with thread {b}"
        self.touched.clear()
        self.changed.clear()

    def size(self, buffer):
        own = self.buffers[buffer].type
        return math.ceil(own.capacity * own.dtype.bits / 8)

    def access(self, buffer, writes, first, size):
        """Returns the bytes of the arena."""
        assert size <= 0 or 0 <= first <= self.size(buffer) - size, f"an access leaves {buffer}"
        places = range(start := self.buffers[buffer].offset + first, start + size)
        self.touched[self.thread].update(places)
        if writes:
            self.changed[self.thread].update(places)
            self.owner.update(dict.fromkeys(places, buffer))
            self.written[buffer].update(places)
        for place in self.written[buffer].intersection(places):
            assert self.owner[place] == buffer, f"{self.owner[place]} overwrote {buffer}"
        return places


def check_plan(module, **symbols):
    """Every byte that is read still holds what its own buffer put there, no `restrict` is broken, and no threads race.

    Returns the number of calls in which two buffers used the same byte.
    """
    program, kernels = loop.program_of(module), loop.kernels_by_name(module)
    statements = list(loop.descend(program.statements()))
    weights = {op.buffer: op.constant.array for op in statements if isinstance(op, loop.WeightOp)}
    arena, sharing = Arena({op.buffer: op for op in statements if isinstance(op, loop.BufferOp)}), 0
    for buffer in (name for name in arena.buffers if name.startswith("input")):
        arena.access(buffer, True, 0, arena.size(buffer))
    arena.barrier()
    for event in events(program, arena.buffers, symbols, weights):
        if isinstance(event, loop.CallOp):
            sharing += check_call(kernels[event.callee], event, arena, symbols, weights)
        elif isinstance(event, loop.BarrierOp):
            arena.barrier()
        elif not isinstance(event, loop.BufferOp):
            arena.access(*event)
        elif not event.buffer.startswith("input"):
            arena.written[event.buffer].clear()
    arena.barrier()
    for buffer in (name for name in arena.buffers if name.startswith("output")):
        arena.access(buffer, False, 0, arena.size(buffer))
    return sharing


def check_call(kernel, call, arena, symbols, weights):
    """Returns whether two arguments used the same byte."""
    pairs = [(each.name, buffer) for each, buffer in zip(kernel.parameters, call.buffers)]
    given = {name: buffer for name, buffer in pairs if buffer in arena.buffers}
    constants = {name: weights[buffer] for name, buffer in pairs if buffer in weights}
    touched, changed = {name: set() for name in given}, set()
    for event in events(kernel, given, symbols, constants):
        if isinstance(event, int):
            arena.thread = event
            continue
        name, writes, first, size = event
        places = arena.access(given[name], writes, first, size)
        touched[name].update(places)
        changed.update(places if writes else ())
    arena.thread = 0
    aliased = {a for a, b in itertools.permutations(given, 2) if touched[a] & touched[b] & changed}
    assert not aliased & {each.name for each in kernel.parameters if each.restrict}, f"{call.callee} breaks a restrict"
    return bool(aliased)
