"""Open dimensions as exporters write them, and the relations between extents."""

import numpy as np
import pytest

import onnx_strata
from onnx_strata.dialects.diagnostics import CompileError, RunError, Status
from onnx_strata.reading.dimension_names import range_of
from support import assert_same, load, parse, run_onnx_runtime

TARGETS = ["generic", "native"]


def declared(model, **shapes):
    """The model with these inputs' and outputs' dimensions, written as ONNX's text syntax cannot."""
    for value in (*model.graph.input, *model.graph.output):
        for dim, written in zip(value.type.tensor_type.shape.dim, shapes.get(value.name, ())):
            dim.Clear()
            if written is not None:
                setattr(dim, "dim_param" if isinstance(written, str) else "dim_value", written)
    return model


def feeds(**shapes):
    rng = np.random.default_rng(0)
    return {name: rng.standard_normal(shape).astype(np.float32) for name, shape in shapes.items()}


def assert_runs(session, model, **shapes):
    assert_same(session.run(None, feeds(**shapes)), run_onnx_runtime(model, feeds(**shapes)))


def input_shapes(session):
    return [port.shape for port in session.get_inputs()]


@pytest.mark.parametrize("written", [None, -1, 0, "", "?", "-1", "None", "unk", "N", "a b/c"])
def test_every_spelling_of_open_takes_a_range_on_each_axis(written):
    graph = "(float[a, b] x) => (float[b, a] y) { y = Transpose(x) }"
    model = declared(parse(graph), x=[written, written], y=[written, written])
    session = load(model, input_shapes={"x": ((1, 5), (1, 5))})
    assert_runs(session, parse(graph), x=(2, 5))
    assert_runs(session, parse(graph), x=(4, 1))


def test_a_name_twice_in_one_input_is_not_taken_for_a_batch():
    with pytest.raises(CompileError, match=r"'N' of input 'x'.* is open"):
        onnx_strata.compile(parse("(float[N, 3, N, N] x) => (float y) { y = Relu(x) }"))


CROSS_ATTENTION = """(float[n, 8] q, float[n, 8] k, float[n, 8] v) => (float[n, 8] y) {
    t = Transpose(k)  s = MatMul(q, t)  p = Softmax(s)  y = MatMul(p, v)
}"""


def test_axes_of_one_name_may_differ_unless_the_model_relates_them():
    model = parse(CROSS_ATTENTION)
    program = onnx_strata.compile(model, dims={"n": (1, 9)})
    assert program.notes == ["the model does not relate all axes named 'n', so axis 0 of 'k', axis 0 of 'v' may differ"]
    session = program.load()
    assert input_shapes(session) == [["n", 8], ["n#2", 8], ["n#2", 8]]
    assert_runs(session, model, q=(3, 8), k=(9, 8), v=(9, 8))
    with pytest.raises(RunError, match="dimension 'n#2' is 9 elsewhere"):
        session.run(None, feeds(q=(3, 8), k=(9, 8), v=(3, 8)))


@pytest.mark.parametrize(
    "body",
    [
        "y = Add(a, b)",
        "y = Concat<axis = 1>(a, b)",
        "s = Shape(a)  y = Reshape(b, s)",
        "p = Add(a, c)  q = Mul(b, c)  y = Concat<axis = 0>(p, q)",
    ],
)
def test_axes_of_one_name_that_the_model_relates_are_one_extent(body):
    model = parse(f"(float[n, 4] a, float[n, 4] b, float[m, 4] c) => (float y) {{ {body} }}")
    assert input_shapes(load(model, dims={"n": (1, 6), "m": (1, 6)}))[:2] == [["n", 4], ["n", 4]]


def test_equal_demands_on_height_and_width_do_not_make_an_image_square():
    model = parse("(float[1, 2, side, side] x) => (float y) { y = SpaceToDepth<blocksize = 2>(x) }")
    assert_runs(load(model, dims={"side": (2, 8)}), model, x=(1, 2, 4, 8))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("h + 1", (4, 10)),
        ("h + w", (4, 13)),
        ("2*h", (6, 18)),
        ("floor(h/2)", (1, 4)),
        ("ceiling(h/2 - 1/2) + 1", (2, 5)),
        ("(((h - 1)//2)) + 1", (2, 5)),
        ("Min(h, 5)", (3, 5)),
        ("h - w", (0, 8)),
        ("7", (7, 7)),
        ("h", None),
        ("h + other", None),
        ("h / (w - 1)", None),
        ("h ** 99999999", None),
        ("exit(1)", None),
        ("h w", None),
    ],
)
def test_the_range_of_an_expression(name, expected):
    assert range_of(name, {"h": (3, 9), "w": (1, 4)}) == expected


def test_an_expression_is_bounded_by_a_name_that_no_axis_has_alone():
    model = declared(parse("(float[1, n] x) => (float[1, n] y) { y = Relu(x) }"), x=[1, "2*s0"], y=[1, "s0 + 7"])
    session = load(model, dims={"s0": (1, 4)})
    assert_runs(session, model, x=(1, 8))
    assert_runs(session, model, x=(1, 3))
    with pytest.raises(RunError, match=r"dimension '2\*s0' must be from 2 to 8"):
        session.run(None, feeds(x=(1, 9)))


def decoder(width):
    graph = """(float[batch, new] x, float[batch, total] mask, float[batch, 1, past] cache) => (float y, float kept) {
        column = Constant<value_ints = [2]>()  row = Constant<value_ints = [1]>()
        q = Unsqueeze(x, column)  k = Unsqueeze(x, row)  m = Unsqueeze(mask, row)
        kept = Concat<axis = 2>(cache, k)  s = MatMul(q, kept)  t = Add(s, m)  y = Softmax(t)
    }"""
    return declared(parse(graph), mask=["batch", width])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("width", ["past + 1", "past + new"])
def test_a_mask_is_as_wide_as_past_plus_new_whatever_its_name_says(target, width):
    model = decoder(width)
    session = load(model, target, dims={"new": (1, 20), "past": (0, 30)})
    for past, new, mask in (0, 20, 20), (30, 20, 50), (7, 1, 8), (0, 1, 1), (19, 2, 1):
        assert_runs(session, model, x=(1, new), mask=(1, mask), cache=(1, 1, past))
    with pytest.raises(RunError, match="do not broadcast") as raised:
        session.run(None, feeds(x=(1, 2), mask=(1, 4), cache=(1, 1, 3)))
    assert raised.value.status is Status.SHAPE


def test_a_flag_overrides_an_expression():
    program = onnx_strata.compile(decoder("past + 1"), dims={"batch": 1, "new": 3, "past": 5, "past + 1": 8})
    assert input_shapes(program.load())[1] == [1, 8]
    assert not program.notes


def unet(join):
    graph = f"""(float[1, 8, h, w] x) => (float y) {{
        a = Conv<pads = [1, 1, 1, 1]>(x, first)
        b = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(a)
        c = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(b, first)
        d = ConvTranspose<strides = [2, 2]>(c, up)
        e = {join}(d, b)
        f = Resize<mode = "nearest">(e, , twice)
        y = {join.replace("Add", "Mul")}(f, a)
    }}"""
    return parse(graph, first=(8, 8, 3, 3), up=(8, 8, 2, 2), twice=np.float32([1, 1, 2, 2]))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("join", ["Add", "Concat<axis = 1>"])
def test_a_skip_connection_is_checked_at_run_time(target, join):
    model = unet(join)
    session = load(model, target, dims={"h": (4, 24), "w": (4, 40)})
    for height, width in (4, 4), (24, 40), (8, 36):
        assert_runs(session, model, x=(1, 8, height, width))
    for height, width in (9, 8), (8, 10):
        with pytest.raises(RunError) as raised:
            session.run(None, feeds(x=(1, 8, height, width)))
        assert raised.value.status is Status.SHAPE


@pytest.mark.parametrize("target", TARGETS)
def test_unnamed_extents_broadcast_at_run_time(target):
    model = parse("(float[?, ?] a, float[?, ?] b) => (float y, float z) { y = Sub(a, b)  z = Softmax(y) }")
    session = load(model, target, input_shapes=dict.fromkeys("ab", ((1, 3), (1, 40))))
    for a, b in ((3, 37), (3, 37)), ((3, 1), (1, 37)), ((1, 40), (2, 1)), ((1, 1), (1, 1)):
        assert_runs(session, model, a=a, b=b)


REPEATED = """(float[1] frames) => (float[samples] y) {
    zero = Constant<value_float = 0.0>()  one = Constant<value_float = 1.0>()  times = Constant<value_ints = [256]>()
    n = Squeeze(frames)  steps = Range(zero, n, one)  y = Tile(steps, times)
}"""


def test_a_length_derives_its_bound_from_a_bounded_extent(tmp_path):
    program = onnx_strata.compile(parse(REPEATED), max_extent=10)
    program.write(tmp_path / "net.c")
    assert "#define NET_OUTPUT_0_MAX_COUNT 2560" in (tmp_path / "net.h").read_text()
    session = program.load()
    assert session.run(None, {"frames": np.float32([10])})[0].shape == (2560,)
    with pytest.raises(RunError, match=r"\(Range\).*'steps'.*past its bound of 10") as raised:
        session.run(None, {"frames": np.float32([11])})
    assert raised.value.status is Status.BOUND


def test_an_extent_without_a_bound_names_the_node_and_the_flag():
    with pytest.raises(CompileError, match=r"(?s)\(Range.*--max-extent steps=N"):
        onnx_strata.compile(parse(REPEATED))


def test_a_run_time_broadcast_is_read_in_vectors(tmp_path):
    model = parse("(float[?, ?] a, float[?, ?] b) => (float y) { y = Sub(a, b) }")
    shapes = dict.fromkeys("ab", ((1, 3), (1, 40)))
    onnx_strata.compile(model, target="x86-64-v3", input_shapes=shapes).write(tmp_path / "net.c")
    assert "lanes1" not in (tmp_path / "net.c").read_text()


@pytest.mark.parametrize(
    "down",
    [
        "d = Resize(u, , third)",
        """s = Shape<start = 2>(u)  f = Cast<to = 1>(s)  q = Div(f, three)  w = Floor(q)  i = Cast<to = 7>(w)
           h = Shape<end = 2>(u)  t = Concat<axis = 0>(h, i)  d = Resize(u, , , t)""",
    ],
)
def test_an_extent_computed_in_floats_is_proved_equal(down):
    graph = f"(float[1, 2, n] x) => (float y) {{ u = Resize(x, , thrice)  {down}  y = Add(d, x) }}"
    model = parse(graph, thrice=np.float32([1, 1, 3]), third=np.float32([1, 1, 1 / 3]), three=np.float32(3))
    session = load(model, dims={"n": (1, 300)})
    assert session.get_outputs()[0].shape == [1, 2, "n"]
    for n in 1, 7, 300:
        assert_runs(session, model, x=(1, 2, n))


@pytest.mark.parametrize("scale", [0.7, 1.1, 0.29, 1 / 7])
def test_an_extent_computed_in_floats_keeps_their_rounding(scale):
    model = parse("(float[1, n] x) => (float y) { y = Resize(x, , scales) }", scales=np.float32([1, scale]))
    session = load(model, dims={"n": (7, 210)})
    for n in range(7, 211):
        assert session.run(None, feeds(x=(1, n)))[0].shape == (1, int(np.float32(n) * np.float32(scale)))


@pytest.mark.parametrize("bound", [10, {"frames": 10}])
@pytest.mark.parametrize("kind", ["int64", "float"])
def test_a_length_computed_from_the_data_of_a_bounded_extent_derives_its_bound(kind, bound):
    graph = f"""({kind}[1] count) => ({kind}[f] frames, {kind}[s] samples) {{
        n = Squeeze(count)  frames = Range(zero, n, one)  m = Mul(n, hop)  samples = Range(zero, m, one)
    }}"""
    number = np.int64 if kind == "int64" else np.float32
    model = parse(graph, zero=number(0), one=number(1), hop=number(256))
    session = load(model, max_extent=bound)
    for count in 0, 3, 10:
        given = {"count": number([count])}
        assert_same(session.run(None, given), run_onnx_runtime(model, given))
    with pytest.raises(RunError, match="'frames' is past its bound of 10"):
        session.run(None, {"count": number([11])})


def test_a_float_multiple_of_a_quotient_is_an_integer_expression():
    graph = """(float[1, 1, n] x) => (float y) {
        p = MaxPool<kernel_shape = [4], strides = [4]>(x)  s = Shape(p)  f = Cast<to = 1>(s)  m = Mul(f, scales)
        w = Floor(m)  i = Cast<to = 7>(w)  y = Resize(p, , , i)
    }"""
    model = parse(graph, scales=np.float32([1, 1, 2]))
    session = load(model, dims={"n": (4, 99)})
    assert session.get_outputs()[0].shape[2] == "(@n floordiv 4) * 2"
    assert_runs(session, model, x=(1, 1, 39))


def test_a_name_that_only_says_unknown_relates_nothing():
    model = parse("(float[unk, unk] a, float[unk, unk] b) => (float y) { y = Add(a, b) }")
    assert_runs(load(model, dims={"unk": (1, 5)}), model, a=(3, 1), b=(1, 5))
    with pytest.raises(CompileError, match="dimension 1 of input 'b'"):
        onnx_strata.compile(model, input_shapes={"a": (3, 4)})


def test_the_error_asks_for_the_name_that_an_expression_follows_from():
    with pytest.raises(CompileError, match="dimension 'past' of input 'cache'"):
        onnx_strata.compile(decoder("past + 1"), dims={"new": 1})


@pytest.mark.parametrize(
    ("body", "lengths"),
    [
        ("s = Shape(b)  t = Slice(a, zero, s)  y = Add(t, b)", (7, 3, 1)),
        ("t = Slice(a, one, end)  y = Add(t, b)", (7, 6, 1)),
        ("t = Concat<axis = 0>(a, b)  y = Add(t, c)", (3, 1, 4)),
        ("t = Tile(a, two)  y = Add(t, b)", (3, 6, 1)),
        ("s = Shape(a)  t = Concat<axis = 0>(s, rest)  y = Reshape(b, t)", (2, 6, 1)),
    ],
)
def test_a_relation_other_than_equality_leaves_namesakes_apart(body, lengths):
    numbers = {"zero": [0], "one": [1], "two": [2], "end": [99], "rest": [-1]}
    model = parse(f"(float[n] a, float[n] b, float[n] c) => (float y) {{ {body} }}", **numbers)
    assert_runs(load(model, dims={"n": (1, 9)}), model, **dict(zip("abc", lengths)))


@pytest.mark.parametrize("mask", ["Identity(mask)", "Slice(first, zero, length{n}, one)"])
def test_the_caches_of_a_decoder_share_their_length(mask):
    def layer(n):
        return f"""K{n} = Concat<axis = 0>(k{n}, x{n})  V{n} = Concat<axis = 0>(v{n}, x{n})  t{n} = Transpose(K{n})
            s{n} = MatMul(x{n}, t{n})  {"first = Relu(s0)" * (n == 0)}  length{n} = Shape<end = 1>(K{n})
            m{n} = {mask.format(n=n)}  p{n} = Add(s{n}, m{n})  x{n + 1} = MatMul(p{n}, V{n})  """

    caches = ", ".join(f"float[past, 4] {kind}{n}" for n in range(3) for kind in "kv")
    body = "".join(map(layer, range(3)))
    model = parse(f"(float[new, 4] x0, float[total] mask, {caches}) => (float x3) {{ {body} }}", zero=[0], one=[1])
    session = load(model, dims={"new": (1, 4), "past": (0, 8), "total": (1, 12)})
    assert input_shapes(session)[2:] == [["past", 4]] * 6


def flattened_and_back(first, times, attributes=""):
    """Turns an image into tokens and back, as a vision transformer's blocks do."""
    blocks = "".join(
        f"""sides{n} = Shape<start=2>(v{n})
        area{n} = ReduceProd(sides{n})
        flat{n} = Concat<axis=0>(front, area{n})
        tokens{n} = Reshape{attributes}(v{n}, flat{n})
        mixed{n} = Softmax(tokens{n})
        image{n} = Concat<axis=0>(front, sides{n})
        v{n + 1} = Reshape{attributes}(mixed{n}, image{n})
        """
        for n in range(times)
    )
    graph = f"(float[1,4,h,w] x, float[1,4,p,w] past) => (float y) {{ {first}\n {blocks} y = Relu(v{times}) }}"
    return parse(graph, front=np.array([1, -1]), one=np.array([1]), two=np.array([2]), end=np.array([99]))


@pytest.mark.parametrize(
    ("first", "least"),
    [
        ("v0 = MaxPool<kernel_shape=[3,3]>(x)", 3),
        ("v0 = MaxPool<kernel_shape=[4,4], strides=[2,2], ceil_mode=1>(x)", 3),
        ("a = MaxPool<kernel_shape=[3,3], strides=[2,2]>(x) v0 = MaxPool<kernel_shape=[3,3], strides=[2,2]>(a)", 7),
        ("a = MaxPool<kernel_shape=[3,3]>(x) v0 = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(a)", 3),
        ("a = Concat<axis=2>(past, x) v0 = MaxPool<kernel_shape=[4,4], strides=[2,2]>(a)", 4),
    ],
)
def test_a_range_may_start_below_what_a_window_needs(first, least):
    model = flattened_and_back(first, 3)
    loose, tight = ({"h": (lo, 32), "w": (lo, 32), "p": (0, 8)} for lo in (1, least))
    session = load(model, dims=loose)
    for h, w in [(least, least), (17, 14), (32, 32)]:
        assert_runs(session, model, x=(1, 4, h, w), past=(1, 4, 2, w))
    with pytest.raises(RunError) as raised:
        session.run(None, feeds(x=(1, 4, 9, least - 1), past=(1, 4, 2, least - 1)))
    assert raised.value.status is Status.SHAPE
    arenas = [onnx_strata.compile(model, dims=dims).summary.arena_bytes for dims in (loose, tight)]
    assert arenas[0] <= 1.1 * arenas[1]


def test_a_check_in_one_branch_says_nothing_of_what_follows_it():
    model = parse(
        """(float[1,2,n] x, bool pool) => (float y, float z) {
            y = If(pool) <then_branch = t () => (r) { r = MaxPool<kernel_shape=[3]>(x) },
                          else_branch = e () => (r) { r = Neg(x) }>
            length = Shape<start=2>(x)
            fewer = Sub(length, two)
            shape = Concat<axis=0>(fewer, two, one)
            z = Reshape(x, shape)
        }""",
        one=np.array([1]),
        two=np.array([2]),
    )
    given = feeds(x=(1, 2, 1)) | {"pool": np.array(False)}
    assert_same(load(model, dims={"n": (1, 8)}).run(None, given), run_onnx_runtime(model, given))


def test_both_remedies_work_for_an_extent_that_a_reshape_may_read_as_a_copy():
    first, dims = "v0 = Slice(x, one, end, two)", {"h": (1, 64), "w": (1, 64), "p": 1}
    with pytest.raises(CompileError, match=r"(?s)past the limit.*raise the lower bounds.*allowzero") as raised:
        onnx_strata.compile(flattened_and_back(first, 3), dims=dims)
    assert len(str(raised.value)) < 1000
    for attributes, h in [("", (2, 32)), ("<allowzero=1>", (1, 32))]:
        model = flattened_and_back(first, 3, attributes)
        assert_runs(load(model, dims=dims | {"h": h}), model, x=(1, 4, 5, 3), past=(1, 4, 1, 3))
