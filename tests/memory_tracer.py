"""Runs a loop-level program's addresses one by one, without its values. It shares no code with the planner."""

import itertools
import math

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
}


def python(expr):
    if expr.op in ("const", "var", "symbol"):
        return f"_{expr.attr[0]}" if expr.op == "symbol" else f"({expr.attr})"
    args = [python(arg) for arg in expr.args]
    if expr.op == "poly":
        return (
            "(" + " + ".join("*".join([str(factor), *(args[n] for n in places)]) for factor, places in expr.attr) + ")"
        )
    return FORMS[expr.op].format(*args)


def source(statements, names):
    yield "pass"
    for op in statements:
        if isinstance(op, loop.ForOp):
            yield f"for {op.var.attr} in range({python(op.var.args[0])}):"
            yield from (" " + line for line in source(op.statements(), names))
        elif isinstance(op, loop.IfOp):
            for region, head in zip(range(len(op.regions)), [f"if {python(op.condition)}:", "else:"]):
                yield from [head, *(" " + line for line in source(op.statements(region), names))]
        else:
            for access in (e for e in walk(op.expressions()) if e.op in ACCESSES and e.attr in names):
                writes = access.op in WRITES
                first, mask = python(access.args[writes]), "True" if writes else python(access.args[-1])
                count = python(access.args[writes + 1]) if access.op[0] == "v" else 1
                width = access.dtype.bits // 8
                yield f"if {mask}: yield {access.attr!r}, {writes}, {first} * {width}, {count} * {width}"


def accesses(kernel, names, **symbols):
    """(parameter, whether it is written, first byte, bytes), in the order that they happen."""
    scope = {f"_{name}": value for name, value in symbols.items()}
    exec("\n ".join(["def run():", "yield from ()", *source(kernel.statements(), names)]), scope)
    return scope["run"]()


def check_plan(module, **symbols):
    """Every byte that is read still holds what its own buffer put there, and no `restrict` is broken.

    Returns the number of calls in which two buffers used the same byte.
    """
    program, kernels = loop.program_of(module), {kernel.symbol: kernel for kernel in loop.kernels_of(module)}
    buffers = {op.buffer: op for op in program.statements() if isinstance(op, loop.BufferOp)}
    owner, written, sharing = {}, set(), 0

    def write(buffer, places):
        owner.update(dict.fromkeys(places, buffer))
        written.update(zip(itertools.repeat(buffer), places))

    def read(buffer, places):
        for place in places:
            assert owner.get(place) == buffer or (buffer, place) not in written, f"{owner[place]} overwrote {buffer}"

    def whole(buffer):
        op = buffers[buffer]
        return range(op.offset, op.offset + math.ceil(op.type.capacity * op.type.dtype.bits / 8))

    for buffer in (name for name in buffers if name.startswith("input")):
        write(buffer, whole(buffer))
    for call in (op for op in program.statements() if isinstance(op, loop.CallOp)):
        parameters = kernels[call.callee].parameters
        given = {each.name: buffer for each, buffer in zip(parameters, call.buffers) if buffer in buffers}
        touched, changed = {name: set() for name in given}, set()
        for name, writes, first, size in accesses(kernels[call.callee], given, **symbols):
            start = buffers[given[name]].offset + first
            places = range(start, start + size)
            (write if writes else read)(given[name], places)
            touched[name].update(places)
            changed.update(places if writes else ())
        aliased = {a for a, b in itertools.permutations(given, 2) if touched[a] & touched[b] & changed}
        assert not aliased & {each.name for each in parameters if each.restrict}, call.callee
        sharing += bool(aliased)
    for buffer in (name for name in buffers if name.startswith("output")):
        read(buffer, whole(buffer))
    return sharing
