"""Expressions: the immutable, interned graphs that shapes, indices and scalar bodies are made of.

Equal expressions are one object. `index` and `scalar` hold the constructors, which simplify as they build. Every
expression is total and has no effect: it may be evaluated anywhere its variables are bound.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, ClassVar, TypeAlias
from weakref import WeakValueDictionary

from xdsl.ir import SSAValue

from onnx_strata.dialects.diagnostics import CompileError
from onnx_strata.dialects.dtypes import INDEX, DType
from onnx_strata.dialects.opcodes import Op as Op

WRITES: tuple[Op, ...] = ("write", "vwrite")
ACCESSES: tuple[Op, ...] = ("load", "vload", *WRITES)

Memory: TypeAlias = SSAValue | str | int | None
"""What an access names: a tensor, a buffer, an operand by its number, or for a write nothing."""


class Expr:
    """One node: `op` applied to `args`, with `attr` for what is no expression (a value, a name, a buffer).

    `attr` has no type, so read it under the name that says what the op holds there.

    Arithmetic, ordering and bit operators build expressions. `==` asks whether two are the same expression; `equal`
    builds the comparison.

        op                     args                           attr
        const                  ()                             `value`, `number` or `integer`
        var                    (extent,)                      `name`
        symbol                 ()                             `name`, with its bounds
        poly                   its atoms                      `monomials`; see `index.terms`
        nonneg, zero           (index,)
        load                   (*indices, mask)               `tensor`, `buffer` or `memory`
        write                  (value, *indices)              `destination`, `buffer` or `memory`
        vload                  (address, count, mask)         `buffer`
        vwrite                 (value, address, count)        `buffer`
        reduce                 (body, *axes)                  `reducer`
        across                 (vector,)                      `reducer`
        dot                    (sums, activations, weights)   `name`, which is its matrix's signature
        select                 (condition, then, otherwise)
        cast, or a primitive   its operands
    """

    __slots__ = ("__weakref__", "args", "attr", "digest", "dtype", "height", "hi", "lo", "memo", "op", "reads", "vars")

    op: Op
    args: tuple[Expr, ...]
    attr: Any
    dtype: DType
    lo: float
    hi: float
    """The value lies in [lo, hi]. An integer's finite bounds are ints. A float with finite bounds is never NaN."""
    vars: frozenset[Expr]
    """Every variable and symbol in it."""
    reads: bool
    """Whether it contains a load."""
    height: int
    digest: int
    """A structural hash that is the same in every process, so that sorting by it keeps the output deterministic."""
    memo: dict[str, Any]

    value: int | float | complex | str
    number: float
    """The `value` of a real type."""
    integer: int
    """The `value` of an index or an integer type."""
    monomials: tuple[tuple[int, tuple[int, ...]], ...]
    """Each as its coefficient, and the places of its atoms in `args`."""
    memory: Memory
    tensor: SSAValue
    """The `memory` of a load at the tensor level."""
    destination: SSAValue | None
    """The `memory` of a write at the tensor level: the tensor that its result starts as."""
    operand: int | None
    """The `memory` of an access as a tensor op holds it."""
    buffer: str
    """The `memory` of an access at the loop level."""
    reducer: Op
    """The primitive that combines."""

    __hash__ = object.__hash__
    __array_ufunc__ = None

    @property
    def name(self) -> str:
        """Of a variable or a symbol."""
        return self.attr[0] if self.op == "symbol" else self.attr

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, int) and self.op == "const" and self.value == other)

    def __repr__(self) -> str:
        return Algebra.spell(self)

    def __bool__(self) -> bool:
        return bool(self.constant())

    def __index__(self) -> int:
        return int(self.constant())

    def constant(self) -> Any:
        """The value, for a formula that cannot go on without it."""
        if self.op != "const":
            raise CompileError(
                f"{self} must be known at compile time", help="fix the dimensions in it with --dim or --input-shape"
            )
        return self.value

    def __add__(self, other: Operand) -> Expr:
        return _binary("add", self, other)

    def __radd__(self, other: Operand) -> Expr:
        return _binary("add", other, self)

    def __sub__(self, other: Operand) -> Expr:
        return _binary("sub", self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return _binary("sub", other, self)

    def __mul__(self, other: Operand) -> Expr:
        return _binary("mul", self, other)

    def __rmul__(self, other: Operand) -> Expr:  # type: ignore[misc]
        return _binary("mul", other, self)

    def __truediv__(self, other: Operand) -> Expr:
        return _binary("div", self, other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return _binary("div", other, self)

    def __floordiv__(self, other: Dim) -> Expr:
        return _binary("floordiv", self, other)

    def __rfloordiv__(self, other: Dim) -> Expr:
        return _binary("floordiv", other, self)

    def __mod__(self, other: Dim) -> Expr:
        return _binary("mod", self, other)

    def __rmod__(self, other: Dim) -> Expr:
        return _binary("mod", other, self)

    def __and__(self, other: Operand) -> Expr:
        return _binary("and", self, other)

    def __rand__(self, other: Operand) -> Expr:
        return _binary("and", other, self)

    def __or__(self, other: Operand) -> Expr:
        return _binary("or", self, other)

    def __ror__(self, other: Operand) -> Expr:
        return _binary("or", other, self)

    def __xor__(self, other: Operand) -> Expr:
        return _binary("xor", self, other)

    def __lshift__(self, other: Operand) -> Expr:
        return _binary("shl", self, other)

    def __rshift__(self, other: Operand) -> Expr:
        return _binary("shr", self, other)

    def __lt__(self, other: Operand) -> Expr:
        return _binary("lt", self, other)

    def __le__(self, other: Operand) -> Expr:
        return _binary("le", self, other)

    def __gt__(self, other: Operand) -> Expr:
        return _binary("lt", other, self)

    def __ge__(self, other: Operand) -> Expr:
        return _binary("le", other, self)

    def __neg__(self) -> Expr:
        return Algebra.apply("neg", self)

    def __abs__(self) -> Expr:
        return Algebra.apply("abs", self)

    def __invert__(self) -> Expr:
        return Algebra.apply("not", self)


# These are further names for the slot of `attr`. A property would cost a call at each use.
for _typed in (
    "value",
    "number",
    "integer",
    "monomials",
    "memory",
    "tensor",
    "destination",
    "operand",
    "buffer",
    "reducer",
):
    setattr(Expr, _typed, vars(Expr)["attr"])

Dim: TypeAlias = int | Expr
"""An extent or an index."""
Operand: TypeAlias = Expr | int | float | bool | str
"""A Python number takes the type of the expression beside it."""


class Algebra:
    """What `Expr` needs of the modules that are built on it. `scalar` and `expr_printer` supply it as they load.

    Importing any op or type loads both.
    """

    apply: ClassVar[Callable[..., Expr]]
    rebuild: ClassVar[Callable[[Expr, tuple[Expr, ...]], Expr]]
    spell: ClassVar[Callable[[Expr], str]]


def _binary(op: Op, left: Operand, right: Operand) -> Expr:
    if hasattr(right, "broadcast_at"):  # a formula's tensor, whose reflected operator broadcasts
        return NotImplemented
    return Algebra.apply(op, left, right)


_INTERNED: WeakValueDictionary[Hashable, Expr] = WeakValueDictionary()
_NO_VARS: frozenset[Expr] = frozenset()


@lru_cache(maxsize=1 << 14)
def _checksum(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))


def node(
    op: Op, args: tuple[Expr, ...], attr: Any, dtype: DType, bounds: Callable[[], tuple[Any, Any]] | None = None
) -> Expr:
    """The node itself, unsimplified. Only the constructors in `index` and `scalar` call this."""
    # repr keeps -0.0 from 0.0, and NaN equal to NaN. A key that held the operands would keep their memos alive, and
    # through a memo that holds this node, itself.
    key = (op, repr(attr) if op == "const" else attr, dtype, *map(id, args))
    if (known := _INTERNED.get(key)) is not None:
        return known
    new = Expr()
    new.op, new.args, new.attr, new.dtype, new.memo = op, args, attr, dtype, {}
    new.lo, new.hi = bounds() if bounds else dtype.limits
    found, reads, height = _NO_VARS, op in ("load", "vload"), 0
    for arg in args:
        if not arg.vars <= found:
            found = found | arg.vars if found else arg.vars
        reads, height = reads or arg.reads, max(height, arg.height + 1)
    new.vars = found | {new} if op in ("var", "symbol") else found
    new.reads, new.height = reads, height
    label = repr(attr) if isinstance(attr, int | float | str | tuple) else ""
    new.digest = hash((_checksum(op), _checksum(label), *(arg.digest for arg in args)))
    return _INTERNED.setdefault(key, new)


def walk(roots: Iterable[Expr], enter: Callable[[Expr], bool] | None = None) -> Iterator[Expr]:
    """Each node once, operands first. Nodes that `enter` rejects are left out with all below them."""
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        expr, finished = stack.pop()
        if finished:
            yield expr
        elif expr not in seen and (enter is None or enter(expr)):
            seen.add(expr)
            stack.append((expr, True))
            stack.extend([(arg, False) for arg in reversed(expr.args)])


def find(roots: Iterable[Expr], op: Op) -> list[Expr]:
    """The nodes with this `op`, operands first."""
    enter = (lambda expr: expr.reads) if op == "load" else None
    return [expr for expr in walk(roots, enter) if expr.op == op]


def accesses(roots: Iterable[Expr]) -> list[Expr]:
    """The loads and writes, of elements and of vectors, operands first."""
    return [expr for expr in walk(roots, lambda expr: expr.reads or expr.op in WRITES) if expr.op in ACCESSES]


def rewrite(
    roots: Sequence[Expr],
    rule: Callable[[Expr], Expr | None] | None = None,
    given: Mapping[Expr, Expr] | None = None,
    enter: Callable[[Expr], bool] | None = None,
) -> list[Expr]:
    """Rebuilds from the leaves up. `given` replaces whole nodes, and `enter` keeps the walk out of those it rejects.

    `rule` sees each node after its operands changed, and gives a replacement or None. Rebuilding simplifies, so a rule
    may meet a part of what it made itself.
    """
    fixed = given or {}
    done: dict[Expr, Expr] = {}
    rebuild = Algebra.rebuild
    for expr in walk(roots, lambda e: e not in fixed and (enter is None or enter(e))):
        args = tuple([fixed[arg] if arg in fixed else done.get(arg, arg) for arg in expr.args])
        same = all(new is old for new, old in zip(args, expr.args))
        new = expr if same else rebuild(expr, args)
        # A node that simplified to one of its operands has been through the rule already.
        ruled = rule(new) if rule and not any(new is arg for arg in args) else None
        done[expr] = new if ruled is None else ruled
    return [fixed[root] if root in fixed else done.get(root, root) for root in roots]


def substitute(roots: Sequence[Expr], values: Mapping[Expr, Expr]) -> list[Expr]:
    """Replaces variables or symbols, all at once."""
    changed = {old: new for old, new in values.items() if old is not new}
    if not changed:
        return list(roots)
    keys = frozenset(changed)
    return rewrite(roots, given=changed, enter=lambda expr: not keys.isdisjoint(expr.vars))


def rename_buffers(roots: Sequence[Expr], rename: Callable[[Any], Any]) -> list[Expr]:
    """Points every load and write at `rename(buffer)`, in the order that `walk` meets them."""
    done: dict[Expr, Expr] = {}
    rebuild = Algebra.rebuild
    for expr in walk(roots, lambda e: e.reads or e.op in WRITES):
        args = tuple([done.get(arg, arg) for arg in expr.args])
        if expr.op in ACCESSES and expr.memory is not None:
            done[expr] = node(expr.op, args, rename(expr.memory), expr.dtype)
        else:
            done[expr] = rebuild(expr, args)
    return [done.get(root, root) for root in roots]


def to_dim(value: Dim) -> Dim:
    """A constant extent as a Python integer, which is how shapes hold it."""
    if not isinstance(value, Expr):
        return int(value)
    if value.dtype is not INDEX:
        raise TypeError(f"an extent must be an index, not {value.dtype}")
    return value.integer if value.op == "const" else value
