"""Names each kernel after the ONNX node that does most of its work, as in `conv_7`. Only readers go by the names."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Container, Sequence

from onnx_strata.dialects.core import Node

_PRODUCTS = re.compile("Conv|MatMul|Gemm|Einsum|Attention|LSTM|GRU|RNN|^Linear|DFT|STFT")
_REDUCTIONS = re.compile("Pool|Reduce|Softmax|Normalization|^Arg|TopK|CumSum|LRN")
_LOOKUPS = re.compile("Gather|Scatter|Resize")
_LONGEST = 48


class KernelNames:
    def __init__(self) -> None:
        self._uses: Counter[str] = Counter()
        self._workers: dict[bool, set[Node]] = {False: set(), True: set()}
        """The nodes that have named a kernel, by whether that one multiplies."""

    def fresh(self, nodes: Sequence[Node], multiplies: bool) -> str:
        stem = "kernel"
        if nodes:
            done = self._workers[multiplies]
            done.add(worker := _worker(nodes, multiplies, done))
            words = re.findall(r"[a-z0-9]+", f"{worker.op_type}_{worker.index}".lower())
            stem = "_".join(words)[:_LONGEST].lstrip("0123456789_") or "op"
        self._uses[stem] += 1
        return stem if self._uses[stem] == 1 else f"{stem}__{self._uses[stem]}"


def _worker(nodes: Sequence[Node], multiplies: bool, done: Container[Node]) -> Node:
    """The node that does a kernel's work. Of one that is `done`, only a view or an epilogue is likely to be left."""
    kinds = (_PRODUCTS, _REDUCTIONS, _LOOKUPS) if multiplies else (_REDUCTIONS, _LOOKUPS, _PRODUCTS)
    for kind in kinds:
        if found := [node for node in nodes if kind.search(node.op_type)]:
            return next((node for node in found if node not in done), found[-1])
    return nodes[-1]
