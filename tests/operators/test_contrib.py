"""ONNX Runtime's fused floating-point operators."""

import numpy as np
import onnx
import onnxruntime
import pytest

import onnx_strata
from node_lists import MS, assert_status, check_cases
from onnx_strata.dialects.diagnostics import CompileError, Status
from support import assert_matches, assert_same, load, parse, random_inputs, run_onnx_runtime


def model_of(inputs, outputs, body, **weights):
    return parse(f"({inputs}) => ({outputs}) {{ {body} }}", 17, {MS: 1}, **weights)


def nodes_model(inputs, nodes, **weights):
    """A model with one float output for each node."""
    outputs = ", ".join(f"float y{n}" for n in range(len(nodes)))
    return model_of(inputs, outputs, " ".join(f"y{n} = {node}" for n, node in enumerate(nodes)), **weights)


def test_gelus():
    nodes = ["Gelu(x)", "BiasGelu(x, b)", "FastGelu(x)", "FastGelu(x, b)", "QuickGelu(x)", "QuickGelu<alpha=0.5>(x)"]
    model = nodes_model("float[n,3,19] x, float[19] b, float[0,2] e", [f"{MS}.{node}" for node in [*nodes, "Gelu(e)"]])
    assert_matches(model, random_inputs(model, n=2), dims={"n": (1, 3)})


def test_fused_matmul():
    nodes = ["(a, a)", "<transA=1, alpha=0.5>(a, b)", "<transB=1>(b, a)", "<transA=1>(v, a)", "<transB=1>(a, v)"]
    nodes += ["<transBatchA=1>(c, a)", "<transBatchA=1, transA=1, transBatchB=1, transB=1>(c, c)"]
    inputs = "float[2,3,4,4] a, float[4,4] b, float[4,2,3,4] c, float[4] v"
    assert_matches(nodes_model(inputs, [f"{MS}.FusedMatMul{node}" for node in nodes]))


def test_fused_conv():
    options = [f'activation="{name}"' for name in ("Relu", "Tanh", "Sigmoid")] + [
        'activation="LeakyRelu", activation_params=[0.2], strides=[2, 1]',
        'activation="Clip", activation_params=[-0.5, 2.0], auto_pad="SAME_UPPER"',
        'activation="HardSigmoid", activation_params=[0.3, 0.4], pads=[1, 0, 0, 2], dilations=[1, 2]',
    ]
    nodes = [f"{MS}.FusedConv<group=2, {each}>(x, w, b)" for each in options]
    nodes += [f'{MS}.FusedConv<group=2, activation="Relu">(x, w, b, z)', f"{MS}.FusedConv<group=2>(x, w)"]
    assert_matches(nodes_model("float[1,4,6,7] x, float[1,6,4,5] z", nodes, w=(6, 2, 3, 3), b=(6,)))


def test_causal_conv_with_state():
    model = model_of(
        "float[2,6,s] x, float[2,6,2] past, float[2,s,6] rows, float[2,4,6] long",
        "float y, float present, float z, float start, float u, float kept",
        f"""y, present = {MS}.CausalConvWithState<activation="silu", ndim=1, state_window=0>(x, w, b, past)
        z, start = {MS}.CausalConvWithState(x, w)
        u, kept = {MS}.CausalConvWithState<dilation=2, channels_last=1>(rows, w, "", long)""",
        w=(6, 1, 3),
        b=(6,),
    )
    check_cases(model, [random_inputs(model, s=s) for s in (1, 5)], dims={"s": (1, 5)})


def test_fused_gemm():
    options = [f'"{name}"' for name in ("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign")]
    options += [f'"{name}", activation_alpha=0.3' for name in ("LeakyRelu", "Elu", "ThresholdedRelu")]
    pairs = ("HardSigmoid", "ScaledTanh", "ParametricSoftplus")
    options += [f'"{name}", activation_alpha=0.3, activation_beta=0.6' for name in pairs]
    options += ['"Selu", activation_alpha=1.2, activation_gamma=0.7']
    nodes = [f"{MS}.FusedGemm<transA=0, transB=1, alpha=0.5, beta=2.0, activation={each}>(a, b, c)" for each in options]
    assert_matches(nodes_model("float[3,5] a, float[4,5] b, float[4] c", nodes), targets=["generic"])


def test_bias_softmax():
    """ONNX Runtime has no CPU kernel for it."""
    cases = [(3, 1, "inner"), (2, 0, "outer")]
    nodes = [f"{MS}.BiasSoftmax<axis={axis}, is_inner_broadcast={inner}>(x, {bias})" for axis, inner, bias in cases]
    model = nodes_model("float[2,3,4,5] x, float[2,1,1,5] inner, float[1,3,4,5] outer", nodes)
    feeds = random_inputs(model)
    inner, outer = (np.exp(feeds["x"] + feeds[name]) for name in ("inner", "outer"))
    expected = [inner / inner.sum(3, keepdims=True), outer / outer.sum((2, 3), keepdims=True)]
    assert_same(load(model).run(None, feeds), expected)


@pytest.mark.parametrize(("kind", "tolerance"), [("float", 2e-5), ("float16", 2**-10)])
def test_layer_normalizations(kind, tolerance):
    statistics = ", ".join(f"float s{n}" for n in range(5))
    model = model_of(
        f"{kind}[2,s,20] x, {kind}[2,s,20] skip, {kind}[s,20] rows, {kind}[20] g, {kind}[20] b, {kind}[20] c",
        f"{kind} y, {kind} total, {kind} z, {kind} u, {kind} sum, {kind} v, {statistics}",
        f"""y, s0, s1, total = {MS}.SkipLayerNormalization<epsilon=0.1>(x, skip, g, b, c)
        z = {MS}.SkipLayerNormalization(x, rows, g)
        u, s2, s3, sum = {MS}.SkipSimplifiedLayerNormalization(x, skip, g, c)
        v, s4 = SimplifiedLayerNormalization<axis=-1, epsilon=0.01>(x, g)""",
    )
    assert_matches(model, random_inputs(model, s=3), tolerance=tolerance, dims={"s": (1, 4)})


def test_embed_layer_normalization():
    model = model_of(
        "int32[2,s] ids, int32[2,s] kinds, int32[2,s] mask, int32[1,s] places",
        "float y, int32 n, float total, float z, int32 m",
        f"""y, n, total = {MS}.EmbedLayerNormalization(ids, kinds, words, positions, segments, g, b, mask, places)
        z, m = {MS}.EmbedLayerNormalization<epsilon=0.1>(ids, "", words, positions, "", g, b)""",
        **{"words": (7, 8), "positions": (5, 8), "segments": (5, 8), "g": (8,), "b": (8,)},
    )
    feeds = random_inputs(model, s=4) | {"mask": np.int32([[1, 1, 1, 0], [1, 0, 1, 0]])}
    program = load(model, dims={"s": (1, 6)})
    assert_same(program.run(None, feeds), run_onnx_runtime(model, feeds))
    for bad in (feeds | {"ids": feeds["ids"] + 6}, feeds | {"kinds": -feeds["kinds"]}, random_inputs(model, s=6)):
        assert_status(program, bad, Status.INDEX)


def test_memcpy():
    model = model_of("int64[3] x", "int64 y", "t = MemcpyFromHost(x) y = MemcpyToHost(t)")
    feeds = random_inputs(model)
    assert_same(load(model).run(None, feeds), [feeds["x"]])


def test_a_model_from_the_optimiser(tmp_path):
    body = """c = Conv(x, w) r = Relu(c) f = Flatten(r) g = Gemm(f, m, b) t = Tanh(g)
        s = Sigmoid(t) q = Mul(t, s) u = Transpose(q) y = MatMul(u, q)"""
    model = model_of("float[2,2,4,4] x", "float y", body, w=(3, 2, 3, 3), m=(12, 5), b=(5,))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    optimised, feeds = onnx.load(options.optimized_model_filepath), random_inputs(model)
    assert {"FusedConv", "FusedGemm"} <= {node.op_type for node in optimised.graph.node}
    assert_same(load(optimised).run(None, feeds), run_onnx_runtime(model, feeds))


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ('FusedGemm<activation="Swirl">(x, x)', "activation is 'Swirl'"),
        ('FusedGemm<activation="LeakyRelu">(x, x)', "takes 1 parameters, not 0"),
        ("FusedMatMul<gamma=1.0>(x, x)", "gamma"),
        ("CausalConvWithState<state_window=2>(x, x)", "state_window = 0"),
        ("BiasGelu(x, x)", "the bias"),
        ("BiasSoftmax(x, x)", "is_inner_broadcast"),
    ],
)
def test_refusals(node, message):
    with pytest.raises(CompileError, match=message):
        onnx_strata.compile(nodes_model("float[3,3] x", [f"{MS}.{node}"]))
