"""Grows a graph a node at a time, and knows each value on three sets of inputs and how far rounding can move it.

ONNX Runtime runs each new node on its operands, and again on operands moved both ways by their error. The spread, plus
the node's own rounding, is the error of the result. A node is dropped if that makes a result vague, as when a Floor or
an ArgMax stands near a tie. So every element has a tight limit, and integers and moved data have none. An element that
is exact as the model is written is not moved for a reader that compares or rounds it.
"""

import random
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from fuzz.precision import LOCAL, exact_elements, is_jump
from onnx_strata.dialects.onnx_protos import values_read

FEEDS = 3
ROUNDING = {"float16": 1e-3, "float32": 5e-7, "float64": 1e-12}
"""Of a plain operation, as a share of its result."""
VAGUE = {"float16": 3e-2, "float32": 1e-3, "float64": 1e-3}
TEXTURES = ["normal"] * 6 + ["grid", "grid", "whole", "whole", "mask", "repeated", "far"]
LARGEST = 100_000
"""Elements."""
STATE = "was_"
"""An input whose name starts so is a state, and the rest of the name is the value that it takes after each call."""
ML, CONTRIB = "ai.onnx.ml", "com.microsoft"
WORDS = ["", "a", "A", "the", "The cat", "ab ba", " a  b ", "a,b,,c", "x1", "42", "Über", "né", 'q"\\*/', "日本"]


class Rejected(Exception):
    """The node is not valid here, ONNX Runtime lacks it, or its result could not be judged."""


def need(condition):
    if not condition:
        raise Rejected


@cache
def schema_of(kind, domain, version):
    if domain == CONTRIB:
        return next(each for each in get_all_operator_schema() if (each.domain, each.name) == (domain, kind))
    need(onnx.defs.has(kind, version, domain))
    return onnx.defs.get_schema(kind, version, domain)


@cache
def session_options():
    """With memory capped, so that a node with a huge result is rejected before it has filled the machine."""
    ort = onnxruntime
    memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    ort.create_and_register_allocator(memory, ort.OrtArenaCfg({"max_mem": 1 << 29}))
    options = ort.SessionOptions()
    options.add_session_config_entry("session.use_env_allocators", "1")
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return options


@dataclass(eq=False)
class Value:
    name: str
    arrays: list
    errors: list = (0.0,) * FEEDS
    """For each feed, how far each element may be off."""
    exact: list = (False,) * FEEDS

    @property
    def error(self):
        return float(max(np.max(each, initial=0) for each in self.errors))

    @property
    def dtype(self):
        return self.arrays[0].dtype

    @property
    def rank(self):
        return self.arrays[0].ndim

    @property
    def shape(self):
        """An extent that varies is the tuple of its sizes."""
        return [sizes if len(set(sizes)) > 1 else sizes[0] for sizes in zip(*(x.shape for x in self.arrays))]

    @property
    def is_text(self):
        return self.dtype.kind == "O"

    @property
    def filled(self):
        return all(x.size for x in self.arrays)

    @property
    def scale(self):
        if self.is_text:
            return 0
        return float(np.max([np.abs(x.astype(float)).max(initial=0) for x in self.arrays]))

    def fixed(self, axis):
        need(isinstance(extent := self.shape[axis], int))
        return extent

    def least(self, axis):
        return min(x.shape[axis] for x in self.arrays)

    def declared(self):
        """A dimension's name lists its sizes."""
        shape = [n if isinstance(n, int) else "n_" + "_".join(map(str, n)) for n in self.shape]
        return helper.make_tensor_value_info(self.name, helper.np_dtype_to_tensor_dtype(self.dtype), shape)

    def typed(self):
        return helper.make_tensor_value_info(self.name, helper.np_dtype_to_tensor_dtype(self.dtype), [None] * self.rank)


def _errors(value, moved, rounding, floor):
    """The spread of each element, plus its own rounding. With a `floor`, all elements get the largest of those."""
    unit = ROUNDING[value.dtype.name] * (min(rounding, 2) if value.dtype == "float16" else rounding)
    spreads = [
        sum((np.max([np.abs(x.astype(float) - y) for y in group], 0) for group in groups), np.zeros(x.shape))
        for x, groups in zip(value.arrays, moved)
    ]
    if floor is not None:
        return [max(each.max(initial=0) for each in spreads) + unit * max(value.scale, floor)] * FEEDS
    least = np.finfo(value.dtype).smallest_normal
    return [spread + unit * np.where(x == 0, 0, np.maximum(abs(x), least)) for x, spread in zip(value.arrays, spreads)]


class Graph:
    def __init__(self, seed, opset):
        self.random, self.numbers, self.opset = random.Random(seed), np.random.default_rng(seed), opset
        self.nodes, self.inputs, self.constants, self.pool = [], [], [], []
        self.values, self._pending, self._count = {}, [], 0
        self.nesting, self.texture = 0, self.pick(*TEXTURES)
        self.opsets = {"": opset, ML: self.random.randint(1, 5), CONTRIB: 1}

    def name(self):
        self._count += 1
        return f"v{self._count}"

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, *choices):
        return self.random.choice(choices)

    def draw(self, shape, dtype):
        dtype = np.dtype(dtype)
        if dtype.kind == "f":
            return np.asarray(self._floats(shape), dtype)
        if dtype.kind == "O":
            return np.asarray(self.numbers.choice(np.array(WORDS, object), shape), object)
        if dtype.kind == "b":
            return np.asarray(self.numbers.random(shape) < 0.5)
        limits = np.iinfo(dtype)
        reach = self.pick(5, 100, 1 << 15) if dtype.itemsize > 1 else 255
        return np.asarray(self.numbers.integers(max(limits.min, -reach), min(limits.max, reach) + 1, shape), dtype)

    def _floats(self, shape):
        """Mostly of the graph's own texture."""
        x = self.numbers.standard_normal(shape)
        match self.texture if self.chance(0.85) else self.pick(*TEXTURES):
            case "grid":
                return np.round(x * 4) / 4
            case "whole":
                return np.round(x * 2)
            case "mask":
                return x > 0
            case "repeated":
                return self.numbers.choice(self.numbers.standard_normal(3), shape)
            case "far":
                return x + self.pick(0, 10, 100, -1000)
        return x

    def add(self, arrays, error=0.0, name=None):
        value = Value(name or self.name(), arrays, [error] * FEEDS)
        self.values[value.name] = value
        return value

    def constant(self, data, dtype=None):
        self.constants.append(value := self.add([np.asarray(data, dtype)] * FEEDS))
        return value

    def input(self, shape, dtype, draw=None):
        shapes = [[n if isinstance(n, int) else n[feed] for n in shape] for feed in range(FEEDS)]
        need(max(map(np.prod, shapes)) <= LARGEST)
        self.inputs.append(value := self.add([np.asarray((draw or self.draw)(each, dtype), dtype) for each in shapes]))
        return value

    def operand(self, shape, dtype, draw=None):
        """Mostly a constant, where the shape allows one."""
        if all(isinstance(n, int) for n in shape) and self.chance(0.8):
            need(np.prod(shape) <= LARGEST)
            return self.constant((draw or self.draw)(shape, dtype), dtype)
        return self.input(shape, dtype, draw)

    def node(self, kind, *operands, results=1, domain="", **named):
        """Adds a node that the next `op` runs. A keyword is an attribute or an input, as the opset has it."""
        schema = schema_of(kind, domain, self.opsets[domain])
        operands, formal = list(operands), [each.name for each in schema.inputs]
        named = {key: value for key, value in named.items() if value is not None}
        for key in [key for key in named if key not in schema.attributes]:
            need(key in formal)
            operands += [""] * (formal.index(key) + 1 - len(operands))
            value = named.pop(key)
            operands[formal.index(key)] = value if isinstance(value, Value | str) else self.constant(value)
        need(not any(isinstance(value, Value | np.ndarray) or value == [] for value in named.values()))
        names = [self.name() for _ in range(results)]
        inputs = [getattr(x, "name", x) for x in operands]
        self._pending.append(helper.make_node(kind, inputs, names, domain=domain or None, **named))
        return names[0] if results == 1 else names

    def op(self, kind, *operands, rounding=0, floor=0.0, off_by=0, **named):
        """Adds a node and runs it.

        Its own error is `rounding` plain operations: on each element for a `LOCAL` node, and else on the result's
        scale, or on `floor` if that is larger. An integer result may be `off_by` off, and then feeds no further node.
        """
        names = self.node(kind, *operands, **named)
        results = self.run(self._pending[-1].output, rounding, floor, off_by)
        return results[0] if isinstance(names, str) else results

    def run(self, names, rounding, floor=0.0, off_by=0, nodes=()):
        """Runs the nodes that wait, and these."""
        nodes, self._pending = [*self._pending, *nodes], []
        read = [self.values[n] for n in dict.fromkeys(n for x in nodes for n in values_read(x)) if n in self.values]
        is_local = len(nodes) == 1 and nodes[0].op_type in LOCAL
        try:
            runs = self._runs(nodes, read, names, is_local)
        except Exception as error:  # ONNX Runtime's errors have no common base
            raise Rejected from error
        results = []
        for place, name in enumerate(names):
            value = Value(name, [plain[place] for plain, _ in runs])
            need(all(x.ndim == value.rank <= 6 and x.size <= LARGEST for x in value.arrays))
            need(
                all(len(word) < 20 for x in value.arrays for word in x.flat) if value.is_text else value.scale < np.inf
            )
            moved = [[[each[place] for each in group] for group in groups] for _, groups in runs]
            pairs = [(x, y) for x, groups in zip(value.arrays, moved) for group in groups for y in group]
            need(all(x.shape == y.shape for x, y in pairs))
            if value.dtype.kind == "f":
                value.errors = _errors(value, moved, rounding, None if is_local else floor)
                need(value.error <= VAGUE[value.dtype.name] * value.scale and not 0 < value.scale < 1e-3)
                need(value.scale < (1e3 if value.dtype == "float16" else 1e13 if is_local else 1e6))
                if len(nodes) == 1 and all(x in self.values for x in nodes[0].input):
                    operands = [self.values[x] for x in nodes[0].input]
                    value.exact = [exact_elements(nodes[0], operands, *each) for each in enumerate(value.arrays)]
            else:
                need(off_by or all(np.array_equal(x, y) for x, y in pairs))
                value.errors = [off_by] * FEEDS
            results.append(value)
        self.nodes += nodes
        self.values |= {value.name: value for value in results}
        return results

    def _runs(self, nodes, read, names, is_local):
        """For each feed, the results as they are, and groups of results on moved operands, whose spreads add up."""
        model = self._model(nodes, [x.typed() for x in read], [onnx.ValueInfoProto(name=name) for name in names])
        session, runs = onnxruntime.InferenceSession(model.SerializeToString(), session_options()), []
        vague = [x for x in read if x.error]
        for feed in range(FEEDS):
            given = {x.name: x.arrays[feed] for x in read}
            plain = session.run(None, given)
            errors = {x.name: x.errors[feed] for x in vague}
            if is_local and is_jump(nodes[0], plain[0]):
                errors = {x.name: np.where(x.exact[feed], 0, x.errors[feed]) for x in vague}

            def moved(noises):
                return [
                    session.run(None, given | {n: np.asarray(given[n] + sign * by, given[n].dtype) for n, by in noise})
                    for noise in noises
                    for sign in (1, -1)
                ]

            if is_local:  # each operand by itself, and then two against each other
                groups = [moved([[each]]) for each in errors.items()]
                opposed = [(name, by * (-1) ** n) for n, (name, by) in enumerate(errors.items())]
                groups += [moved([opposed])] if len(errors) > 1 and plain[0].dtype.kind != "f" else []
            else:
                noises = [[(n, self._noise(given[n].shape) * by) for n, by in errors.items()] for _ in range(2)]
                groups = [moved(noises)] if errors else []
            runs.append((plain, groups))
        return runs

    def _noise(self, shape):
        x = self.numbers.random(shape) - 0.5
        return x + np.copysign(1, x)

    def _model(self, nodes, inputs, outputs, constants=()):
        graph = helper.make_graph(nodes, "fuzz", inputs, outputs, constants)
        opsets = [helper.make_opsetid(*each) for each in self.opsets.items()]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def model(self, outputs):
        constants = [numpy_helper.from_array(x.arrays[0], x.name) for x in self.constants]
        return self._model(self.nodes, [x.declared() for x in self.inputs], [y.typed() for y in outputs], constants)

    def attempt(self, recipe, x):
        """The recipe's results, or none and the graph as it was."""
        lists = (self.nodes, self.inputs, self.constants, self.pool)
        lengths = list(map(len, lists))
        try:
            results = recipe(self, x)
        except Rejected:
            self._pending = []
            for each, length in zip(lists, lengths):
                del each[length:]
            return []
        return results if isinstance(results, list) else [results]

    @contextmanager
    def subgraph(self):
        """Gives the list that the nodes made meanwhile end in."""
        outer, self.nodes, self.pool = (self.nodes, self.pool), [], list(self.pool)
        self.nesting += 1
        try:
            yield self.nodes
        finally:
            self.nesting -= 1
            self.nodes.extend(self._pending)
            (self.nodes, self.pool), self._pending = outer, []
