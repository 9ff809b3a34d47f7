"""The type `Op` is the list of what an expression can be, and the source spells nothing else."""

import ast
from pathlib import Path
from typing import get_args

from onnx_strata.dialects import index, scalar
from onnx_strata.dialects.dtypes import F32
from onnx_strata.dialects.opcodes import Op, PrimitiveOp
from onnx_strata.dialects.primitives import PRIMITIVES

ROOT = Path(__file__).parents[1]


def test_the_type_lists_the_primitives():
    assert set(get_args(PrimitiveOp)) == set(PRIMITIVES)


def test_no_list_of_ops_has_a_misspelt_one():
    """mypy checks `expr.op == "load"`, but not each word of `expr.op in ("load", "write")`."""
    words = set()
    for file in (file for folder in ("src", "dialects", "passes") for file in (ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.Compare) and isinstance(node.left, ast.Attribute) and node.left.attr == "op":
                listed = getattr(node.comparators[0], "elts", ())
                words |= {each.value for each in listed if isinstance(each, ast.Constant)}
    assert "load" in words and words <= set(get_args(Op))


def test_the_typed_names_give_what_attr_holds():
    i, n = index.var("i", 4), index.symbol("n", 1, 8)
    load = scalar.load("x", [i], F32)
    assert (i.name, n.name, load.buffer, scalar.reduction("max", [i], load).reducer) == ("i", "n", "x", "max")
    assert (i.attr, n.attr, load.attr, scalar.const(0.5, F32).value) == ("i", ("n", 1, 8), "x", 0.5)
