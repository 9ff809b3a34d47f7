"""ai.onnx.ml against ONNX Runtime: forests, linear models, support vector machines, encoders and maps."""

import itertools

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import onnx_strata
from node_lists import assert_status, compare, i64, integers, normal
from onnx_strata.dialects.diagnostics import CompileError, Status
from support import load, run_onnx_runtime

MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]
TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"]
SPLITS = [-1.0, -0.0, 0.0, 0.5, 2.0]
FEATURES = 4


def node(op, inputs="x", **attributes):
    return op, inputs.split(), attributes


def declared(name, value, rows):
    if isinstance(value, dict):
        key, element = (helper.np_dtype_to_tensor_dtype(np.array(x).dtype) for x in next(iter(value.items())))
        element = TensorProto.FLOAT if element == TensorProto.DOUBLE else element
        return helper.make_value_info(name, helper.make_map_type_proto(key, helper.make_tensor_type_proto(element, [])))
    shape = [rows, *value.shape[1:]] if rows else value.shape
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), shape)


def model_of(nodes, feeds, version, rows=None):
    protos = [
        helper.make_node(
            op, inputs, [f"{op}{n}_{k}" for k in range(1 + ("Classifier" in op))], None, None, "ai.onnx.ml"
        )
        for n, (op, inputs, _) in enumerate(nodes)
    ]
    for proto, (_, _, attributes) in zip(protos, nodes):
        for name, value in attributes.items():
            value = numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
            proto.attribute.append(helper.make_attribute(name, value))
    inputs = [declared(name, value, rows) for name, value in feeds.items()]
    outputs = [onnx.ValueInfoProto(name=name) for proto in protos for name in proto.output]
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", version)]
    return helper.make_model(helper.make_graph(protos, "ml", inputs, outputs), opset_imports=opsets, ir_version=10)


def check(nodes, feeds, version=1, target="generic", **options):
    model = model_of(nodes, feeds, version)
    session = load(model, target, **options)
    expected = run_onnx_runtime(model, feeds)
    compare(session, feeds, expected)
    return session


def floats(rng, count, low=-1.0):
    return rng.uniform(low, 1, count).astype(np.float32).tolist()


def samples(rows, dtype=np.float32):
    """Features that fall on the splits, between them, and outside the numbers."""
    values = [*SPLITS, -3, 0.25, 1, 7] + [np.nan, np.inf, -np.inf] * (np.dtype(dtype).kind == "f")
    return np.random.default_rng(rows).choice(values, (rows, FEATURES)).astype(dtype)


def forest(seed, prefix, targets, trees=3, modes=MODES, low=-1.0, sparse=False):
    """Random trees in the encoding by ids. With `sparse`, a leaf votes for only one of the targets."""
    rng, nodes, votes = np.random.default_rng(seed), [], []

    def grow(tree, own, depth):
        if depth == 0 or (own and rng.random() < 0.2):
            nodes.append((tree, own, "LEAF", 0, 0.0, 0, 0, 0))
            voted = [int(rng.choice(targets))] if sparse else targets
            votes.extend((tree, own, target, *floats(rng, 1, low)) for target in voted)
            return
        test = str(rng.choice(modes)), int(rng.integers(FEATURES)), float(rng.choice(SPLITS)), int(rng.integers(2))
        nodes.append((tree, own, *test, 2 * own + 1, 2 * own + 2))
        grow(tree, 2 * own + 1, depth - 1)
        grow(tree, 2 * own + 2, depth - 1)

    for tree in range(trees):
        grow(tree, 0, 4 if tree != 1 else 0)
    names = [
        "treeids",
        "nodeids",
        "modes",
        "featureids",
        "values",
        "missing_value_tracks_true",
        "truenodeids",
        "falsenodeids",
    ]
    names = [f"nodes_{name}" for name in names] + [prefix + name for name in ("treeids", "nodeids", "ids", "weights")]
    return dict(zip(names, map(list, [*zip(*nodes), *zip(*votes)])))


def regressor(seed=0, inputs="x", targets=1, trees=3, sparse=False, **attributes):
    tables = forest(seed, "target_", range(targets), trees, sparse=sparse)
    return node("TreeEnsembleRegressor", inputs, n_targets=targets, **tables | attributes)


def test_tree_regressors():
    nodes = [
        regressor(n, aggregate_function=function, **options)
        for n, function in enumerate(("SUM", "AVERAGE", "MIN", "MAX"))
        for options in ({"targets": 2, "base_values": [0.5, -2.0]}, {"targets": 3, "sparse": True})
    ]
    nodes += [regressor(9, "x", 3, sparse=True, post_transform=transform) for transform in TRANSFORMS[1:]]
    nodes += [regressor(10, "x", trees=19), regressor(11, "d")]
    check(nodes, {"x": samples(60), "d": samples(40, np.float64)}, target="native")


def test_base_values_and_transforms_always_apply():
    """ONNX Runtime skips both here, so they are applied to its plain scores."""
    feeds, average = {"x": samples(30)}, {"targets": 3, "sparse": True, "aggregate_function": "AVERAGE"}
    one, three = run_onnx_runtime(model_of([regressor(), regressor(**average)], feeds, 1), feeds)
    nodes = [regressor(post_transform="LOGISTIC"), regressor(**average, base_values=[1.0, 2.0, 3.0])]
    compare(load(model_of(nodes, feeds, 1)), feeds, [1 / (1 + np.exp(-one)), three + np.float32([1, 2, 3])])


def test_double_thresholds_are_not_rounded():
    _, _, tables = regressor()
    tables["nodes_values_as_tensor"] = np.array(tables.pop("nodes_values")) + 1e-12
    tables["target_weights_as_tensor"] = np.array(tables.pop("target_weights"))
    check([node("TreeEnsembleRegressor", **tables)], {"x": samples(60, np.float64)}, 3)


def classifier(seed, inputs, classes, voted, low=-1.0, sparse=False, **attributes):
    labels = {"classlabels_strings": list("cab"[:classes])} if seed % 2 else {"classlabels_int64s": [*range(classes)]}
    tables = forest(seed, "class_", voted, low=low, sparse=sparse)
    return node("TreeEnsembleClassifier", inputs, **labels, **tables, **attributes)


def test_tree_classifiers():
    nodes = [classifier(n, "x", 3, range(3), post_transform=transform) for n, transform in enumerate(TRANSFORMS)]
    nodes += [
        classifier(4, "x", 3, range(3), sparse=True),
        classifier(5, "i", 3, range(3), base_values=[0.5, 0.0, -0.5]),
        classifier(6, "x", 2, [0], low=0.0),
        classifier(7, "x", 2, [0]),
        classifier(8, "x", 2, [0], post_transform="LOGISTIC", base_values=[0.25]),
        classifier(9, "x", 2, [0], post_transform="LOGISTIC"),
    ]
    check(nodes, {"x": samples(50), "i": samples(30, np.int64)}, 3)


def test_tree_ensemble_with_sets():
    tables = {
        "tree_roots": [0, 3],
        "nodes_modes": np.uint8([6, 0, 6, 3]),
        "nodes_featureids": [0, 1, 2, 3],
        "nodes_truenodeids": [1, 0, 2, 4],
        "nodes_trueleafs": [0, 1, 1, 1],
        "nodes_falsenodeids": [2, 1, 3, 5],
        "nodes_falseleafs": [0, 1, 1, 1],
        "nodes_missing_value_tracks_true": [0, 1, 0, 1],
        "leaf_targetids": [0, 1, 0, 1, 1, 0],
    }
    nodes = [
        node(
            "TreeEnsemble",
            name,
            n_targets=2,
            aggregate_function=n,
            post_transform=n,
            nodes_splits=np.array([0, 0.5, 0, 0.25], dtype),
            membership_values=np.array([-1, 2, 7, np.nan, 0.5, 1, np.nan], dtype),
            leaf_weights=normal(6, dtype=dtype),
            **tables,
        )
        for n, (name, dtype) in enumerate([("x", np.float32), ("d", np.float64)] * 2)
    ]
    feeds = {"x": samples(60), "d": samples(60, np.float64)}
    # The specification has 1 for SOFTMAX and 2 for LOGISTIC, and ONNX Runtime the other way round.
    swapped = [(op, x, each | {"post_transform": n}) for (op, x, each), n in zip(nodes, (0, 2, 1, 3))]
    compare(load(model_of(nodes, feeds, 5)), feeds, run_onnx_runtime(model_of(swapped, feeds, 5), feeds))


def linear(op, inputs, rows, **attributes):
    rng = np.random.default_rng(rows)
    return node(op, inputs, coefficients=floats(rng, rows * FEATURES), intercepts=floats(rng, rows), **attributes)


def test_linear_models():
    nodes = [linear("LinearRegressor", "x", 1), linear("LinearClassifier", "i", 1, classlabels_ints=[4, 9])]
    for transform in TRANSFORMS:
        nodes += [
            linear("LinearRegressor", "x", 3, targets=3, post_transform=transform),
            linear("LinearClassifier", "x", 3, classlabels_strings=["c", "a", "b"], post_transform=transform),
            linear("LinearClassifier", "d", 2, classlabels_ints=[7, 3], post_transform=transform, multi_class=1),
        ]
    chances = {"coefficients": [0.02] * 2 * FEATURES, "intercepts": [0.3, 0.6], "targets": 2}
    nodes.append(node("LinearRegressor", post_transform="PROBIT", **chances))
    check(nodes, {"x": normal(9, 4), "d": normal(5, 4, dtype=np.float64), "i": integers(-3, 4, 9, 4)})


def machine(counts, kernel, chances=False, **attributes):
    rng, pairs = np.random.default_rng(counts), len(counts) * (len(counts) - 1) // 2
    attributes |= {"prob_a": floats(rng, pairs), "prob_b": floats(rng, pairs)} if chances else {}
    attributes |= {"support_vectors": floats(rng, sum(counts) * FEATURES), "rho": floats(rng, max(pairs, 1))}
    attributes |= {"coefficients": floats(rng, sum(counts) * max(len(counts) - 1, 1))}
    attributes |= {"kernel_type": kernel, "kernel_params": [0.4, 0.5, 3.0]}
    if pairs:
        return node(
            "SVMClassifier", vectors_per_class=counts, classlabels_ints=[5, 1, 8, 2][: len(counts)], **attributes
        )
    return node("SVMRegressor", n_supports=counts[0], **attributes)


def test_support_vector_machines():
    nodes = [machine([6], kernel) for kernel in ("LINEAR", "POLY", "RBF", "SIGMOID")]
    nodes += [
        machine([6], "RBF", one_class=1),
        machine([3, 4], "RBF"),
        machine([3, 4], "LINEAR", post_transform="LOGISTIC"),
        machine([3, 2], "RBF", chances=True),
        machine([2, 3, 1], "POLY"),
        machine([2, 3, 1, 4], "SIGMOID", chances=True),
        node("SVMRegressor", coefficients=[1.0, 2.0, -1.0, 0.5], rho=[0.5], kernel_params=[0.0, 0.0, 0.0]),
    ]
    check(nodes, {"x": normal(20, 4)}, target="native")


def test_numeric_features():
    x, holes = normal(5, 4) * np.float32([[1], [0], [1], [1], [1]]), samples(9)
    nodes = [node("Normalizer", name, norm=norm) for norm in ("MAX", "L1", "L2") for name in ("x", "i", "vector")]
    nodes += [node("Scaler", name, offset=[1.0, 2.0, 3.0, 4.0], scale=[0.5, 1.0, -2.0, 3.0]) for name in "xid"]
    nodes += [
        node("Scaler", "vector", offset=[1.0], scale=[2.0]),
        node("Binarizer", threshold=0.25),
        node("Imputer", "holes", imputed_value_floats=[1.0, 2.0, 3.0, 4.0], replaced_value_float=float("nan")),
        node("Imputer", "holes", imputed_value_floats=[9.0], replaced_value_float=0.5),
        node("Imputer", "i", imputed_value_int64s=[9], replaced_value_int64=2),
        node("FeatureVectorizer", "x x", inputdimensions=[2, 6]),
        *(node("ArrayFeatureExtractor", f"{name} picks") for name in ("x", "i", "vector")),
    ]
    feeds = {"x": x, "holes": holes, "d": x.astype(float), "i": integers(-2, 4, 5, 4), "vector": normal(4)}
    session = check(nodes, feeds | {"picks": i64(3, 0, 3)})
    assert_status(session, feeds | {"picks": i64(3, 4, 0)}, Status.INDEX)


WORDS = np.array([["b", "", "zz"], ["é", "a", "ab"]], object)


def test_categories():
    feeds = {"s": WORDS, "i": i64(2, -5, 0, 1 << 40, 7), "f": np.float32([2, 0, 7]), "known": i64(1, 2)}
    pairs = {"cats_strings": ["b", "é", "a", ""], "cats_int64s": [7, 1 << 40, -5, 3]}
    nodes = [node("CategoryMapper", name, **pairs) for name in "si"]
    nodes += [node("LabelEncoder", name, classes_strings=["b", "é", "a"], default_int64=-7) for name in "si"]
    nodes += [node("OneHotEncoder", name, cats_int64s=[7, 2, -5]) for name in "if"]
    nodes += [node("OneHotEncoder", "s", cats_strings=["zz", "a"])]
    nodes += [node("OneHotEncoder", "known", cats_int64s=[2, 1], zeros=0)]
    assert_status(check(nodes, feeds), feeds | {"known": i64(1, 3)}, Status.VALUE)


def test_string_keys_take_only_their_own_length():
    keys = ["", "a", "ab", "abc", "b", "é", "x" * 2000]
    feeds = {"x": np.array([*keys[:-1], "aa", "abcd", "x" * 999, "ö"], object)}
    nodes = [node("LabelEncoder", keys_strings=keys, values_int64s=[*range(len(keys))])]
    check(nodes, feeds, 2, max_string=1000)
    assert onnx_strata.compile(model_of(nodes, feeds, 2), max_string=1000).summary.weight_bytes < 2200


@pytest.mark.parametrize("version", [2, 4])
def test_label_encoder(version):
    tables = {"strings": ["b", "é", "a"], "int64s": [7, 1 << 40, -5], "floats": [0.5, float("nan"), -1.0]}
    feeds = {"strings": WORDS, "int64s": i64(2, -5, 1 << 40, 7), "floats": samples(6)}
    nodes = [
        node("LabelEncoder", keys, **{f"keys_{keys}": tables[keys], f"values_{values}": tables[values]})
        for keys, values in itertools.product(tables, tables)
    ]
    if version == 4:
        tensors = {"keys_tensor": i64(7, 2), "values_tensor": np.array([0.1, 0.2]), "default_tensor": np.array([3.5])}
        nodes.append(node("LabelEncoder", "int64s", **tensors))
    # Both versions specify that a NaN key matches, and ONNX Runtime does that only in the later one.
    compare(load(model_of(nodes, feeds, version)), feeds, run_onnx_runtime(model_of(nodes, feeds, 4), feeds))


def test_one_build_takes_any_number_of_rows():
    nodes = [regressor(), classifier(1, "x", 3, range(3)), machine([2, 3, 1], "RBF", chances=True)]
    nodes += [linear("LinearClassifier", "x", 3, classlabels_ints=[1, 2, 3]), node("OneHotEncoder", cats_int64s=[0, 1])]
    model = model_of(nodes, {"x": normal(1, 4)}, 1, "rows")
    session = load(model, "native", dims={"rows": (0, 20)})
    for rows in (1, 7, 20):
        feeds = {"x": normal(rows, 4)}
        compare(session, feeds, run_onnx_runtime(model, feeds))
    assert all(len(y) == 0 for y in session.run(None, {"x": normal(0, 4)}))


def test_zip_map():
    nodes = [node("ZipMap", classlabels_strings=["b", "a", "c"]), node("ZipMap", "v", classlabels_int64s=[5, -1])]
    feeds = {"x": normal(4, 3), "v": normal(2)}
    model = model_of(nodes, feeds, 1)
    assert load(model).run(None, feeds) == run_onnx_runtime(model, feeds)


def test_dict_vectorizer():
    nodes = [node("DictVectorizer", "s", string_vocabulary=list(keys)) for keys in ("acbz", "zqa")]
    nodes += [node("DictVectorizer", "i", int64_vocabulary=[9, 2, 4])]
    check(nodes, {"s": {"a": 4.0, "c": 8.0, "z": -1.0}, "i": {4: 1.5, 9: 2.5}})


def test_cast_map():
    feeds = {"dense": {9: 1.5, 2: -2.5, 4: 3.0}, "sparse": {3: 1.5, 1: -2.5}, "texts": {2: "12", 0: "-3"}}
    nodes = [node("CastMap", "dense")]
    for name, kind in itertools.product(("sparse", "texts"), ("TO_FLOAT", "TO_INT64")):
        nodes.append(node("CastMap", name, map_form="SPARSE", max_map=5, cast_to=kind))
    expected = [np.float32([[-2.5, 3, 1.5]]), np.float32([[0, -2.5, 0, 1.5, 0]]), i64([0, -2, 0, 1, 0])]
    expected += [np.float32([[-3, 0, 12, 0, 0]]), i64([-3, 0, 12, 0, 0])]
    compare(load(model_of(nodes, feeds, 1), input_shapes={"dense": ((1, 8),)}), feeds, expected)


def altered(name, value):
    """A regressor whose root, or first vote, has this value."""
    op, inputs, tables = regressor()
    return op, inputs, tables | {name: [value, *tables[name][1:]]}


@pytest.mark.parametrize(
    ("faulty", "message"),
    [
        (altered("nodes_truenodeids", 0), "form a cycle"),
        (altered("nodes_truenodeids", 999), "a node that does not exist"),
        (altered("nodes_nodeids", 1), "the same id"),
        (altered("nodes_featureids", 4), "read features 0 to 4"),
        (altered("nodes_modes", "BRANCH"), "nodes_modes is 'BRANCH'"),
        (altered("target_ids", 1), r"outside \[0, 1\)"),
        (regressor(nodes_values=[1.0]), "nodes_values has 1 values"),
        (regressor(base_values=[1.0, 2.0]), "2 base values for 1 scores"),
        (regressor(post_transform="TANH"), "post_transform is 'TANH'"),
        (node("LinearRegressor", coefficients=[1.0, 2.0]), "coefficients has 2 values"),
        (linear("LinearClassifier", "x", 3), "class labels either as strings or as integers"),
        (machine([3], "CUBIC"), "kernel_type is 'CUBIC'"),
        (node("Scaler", offset=[1.0, 2.0], scale=[1.0]), "offset has 2 values"),
        (node("LabelEncoder", keys_int64s=[1], values_int64s=[1]), "its keys are i64"),
        (linear("LinearClassifier", "x", 2, classlabels_strings=["a", "b" * 64]), "string of 64 bytes"),
        (node("ZipMap", classlabels_int64s=[1, 2]), "2 labels for the columns"),
        (node("DictVectorizer", int64_vocabulary=[1]), "takes one map"),
    ],
)
def test_refusals(faulty, message):
    with pytest.raises(CompileError, match=message):
        load(model_of([faulty], {"x": normal(2, 4)}, 3))
