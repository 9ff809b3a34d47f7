"""Decision trees as arrays, read from either of ONNX's encodings. A forest may have millions of nodes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from onnx_strata.dialects.diagnostics import CompileError
from onnx_strata.passes.formulas.operands import chosen, require_choice

LEQ, LT, GTE, GT, EQ, NEQ, MEMBER, LEAF = range(8)
"""As TreeEnsemble numbers them, which has no mode for a leaf."""

_MODES = {f"BRANCH_{name}": n for n, name in enumerate(("LEQ", "LT", "GTE", "GT", "EQ", "NEQ"))} | {"LEAF": LEAF}
_BRANCH = [("mode", int), ("feature", int), ("split", float), ("missing_is_true", bool), ("yes", int), ("no", int)]
_VOTE = [("leaf", int), ("target", int), ("weight", float)]
_NO_SUCH_NODE = "a tree refers to a node that does not exist"


class Forest(NamedTuple):
    """A root or a child is a branch's position, or ~n for leaf n. Each vote gives a leaf's weight for one target."""

    roots: Any
    branches: Any
    leaves: int
    votes: Any


def values_of(attributes: Mapping[str, Any], name: str) -> Any:
    """A list attribute as an array. It may be a tensor, under its own name or as NAME_as_tensor."""
    values = attributes.get(f"{name}_as_tensor", attributes.get(name, []))
    return np.asarray(values, object if name == "nodes_modes" else None).ravel()


def _columns(attributes: Mapping[str, Any], prefix: str, *names: str) -> list[Any]:
    """Parallel list attributes."""
    columns = [values_of(attributes, prefix + name) for name in names]
    count = len(columns[0])
    for name, column in zip(names, columns):
        if len(column) != count and (len(column) or name != "missing_value_tracks_true"):
            message = f"its attribute {prefix}{name} has {len(column)} values, and {prefix}{names[0]} has {count}"
            raise CompileError(message)
    return [column if len(column) else np.zeros(count, int) for column in columns]


def _checked(forest: Forest) -> Forest:
    """Makes sure that every walk ends, by taking away the branches that have no parent until none is left."""
    children = np.stack([forest.branches.yes, forest.branches.no], 1)
    parents = np.bincount(children[children >= 0], minlength=len(children))
    orphans = np.flatnonzero(parents == 0)
    while len(orphans):
        below = children[orphans]
        below, counts = np.unique(below[below >= 0], return_counts=True)
        parents[below] -= counts
        orphans = below[parents[below] == 0]
    if parents.any():
        raise CompileError("a tree's branches form a cycle")
    if not len(forest.roots):
        raise CompileError("it has no trees")
    return forest


def read_by_ids(attributes: Mapping[str, Any], prefix: str) -> Forest:
    """The older encoding, where a node is named by its tree's id and its own. A tree's first node is its root."""
    trees, ids, names, yes, no = _columns(
        attributes, "nodes_", "treeids", "nodeids", "modes", "truenodeids", "falsenodeids"
    )
    _, *tests = _columns(attributes, "nodes_", "treeids", "featureids", "values", "missing_value_tracks_true")
    numbers = {name: chosen("nodes_modes", name, _MODES) for name in dict.fromkeys(names)}
    modes = np.array([numbers[name] for name in names], int)
    inner = modes != LEAF
    places = np.where(inner, np.cumsum(inner) - 1, -np.cumsum(~inner))
    known, order = np.unique((trees << 32) + ids, return_index=True)
    if len(known) < len(ids):
        raise CompileError("two nodes of a tree have the same id")

    def place(tree: Any, node: Any) -> Any:
        wanted = (tree << 32) + node
        found = np.searchsorted(known, wanted)
        if (found == len(known)).any() or (known[found] != wanted).any():
            raise CompileError(_NO_SUCH_NODE)
        return places[order[found]]

    children = [place(trees[inner], child[inner]) for child in (yes, no)]
    branches = np.rec.fromarrays([column[inner] for column in (modes, *tests)] + children, _BRANCH)
    tree, node, targets, weights = _columns(attributes, prefix, "treeids", "nodeids", "ids", "weights")
    votes = np.rec.fromarrays([~place(tree, node), targets, weights], _VOTE)
    roots = places[np.sort(np.unique(trees, return_index=True)[1])]
    # Old converters also give weights to branches, where no walk ends.
    return _checked(Forest(roots, branches, int((~inner).sum()), votes[votes["leaf"] >= 0]))


def _without_membership(branches: Any, members: Any) -> Any:
    """A test for membership becomes a chain of tests for equality. In `members`, a NaN ends each set."""
    sets = (part[~np.isnan(part)].tolist() for part in np.split(members, np.flatnonzero(np.isnan(members))))
    chained: list[tuple[Any, ...]] = []
    for n in np.flatnonzero(branches.mode == MEMBER):
        if (values := next(sets, None)) is None:
            raise CompileError("its attribute membership_values has fewer sets than there are membership tests")
        _, feature, _, missing, yes, no = branches[n].item()
        for value in values[1:]:
            chained.append((EQ, feature, value, missing, yes, no))
            no = len(branches) + len(chained) - 1
        branches[n] = EQ, feature, values[0] if values else np.nan, missing, yes, no
    return np.concatenate([branches, np.array(chained, _BRANCH)]).view(np.recarray)


def read_by_positions(attributes: Mapping[str, Any]) -> Forest:
    """TreeEnsemble's encoding, where branches and leaves are numbered apart."""
    modes, *tests = _columns(attributes, "nodes_", "modes", "featureids", "splits", "missing_value_tracks_true")
    for mode in dict.fromkeys(modes):
        require_choice("nodes_modes", mode, range(LEAF))
    targets, weights = _columns(attributes, "leaf_", "targetids", "weights")

    def place(node: Any, is_leaf: Any) -> Any:
        if ((node < 0) | (node >= np.where(is_leaf, len(targets), len(modes)))).any():
            raise CompileError(_NO_SUCH_NODE)
        return np.where(is_leaf, -1 - node, node)

    sides = (_columns(attributes, "nodes_", "modes", f"{side}nodeids", f"{side}leafs") for side in ("true", "false"))
    branches = np.rec.fromarrays([modes, *tests, *(place(node, is_leaf) for _, node, is_leaf in sides)], _BRANCH)
    branches = _without_membership(branches, values_of(attributes, "membership_values").astype(float))
    votes = np.rec.fromarrays([np.arange(len(targets)), targets, weights], _VOTE)
    return _checked(Forest(place(values_of(attributes, "tree_roots"), False), branches, len(targets), votes))
