"""`--output` and `--input-value`."""

import numpy as np
import onnx
import pytest

import onnx_strata
from commands import compile_command, opt
from onnx_strata.dialects.diagnostics import CompileError, RunError
from support import assert_same, load, parse, run_onnx_runtime

X = np.float32([[1, -2, 3]])


def wrapped():
    """Around `core` stands what cannot be compiled."""
    return parse(
        """(uint8[1,bytes] file, float[1,3] x, map(string,float) table) => (float y, float z) {
            image = other.Decode(file) core = Relu(x) twice = Add(core, core)
            y = other.Finish(twice, image, table) n = Cast<to=7>(x) z = ConstantOfShape(n)
        }""",
        domains={"other": 1},
    )


def rates(other="y = Neg(x)"):
    return parse(
        f"""(float[1,3] x, int64 sr) => (float out) {{
            fast = Equal(sr, high)
            out = If(fast) <then_branch = a () => (float y) {{ y = MatMul(x, w) }},
                            else_branch = b () => (float y) {{ {other} }}>
        }}""",
        domains={"other": 1},
        high=np.int64(16000),
        w=(3, 3),
        unfit=(5, 3),
    )


def test_what_is_cut_off_is_not_refused():
    program = onnx_strata.compile(wrapped(), outputs=["twice", "core"], verify=True)
    session = program.load()
    assert "ONNX Runtime" in program.verification[0]
    assert [port.name for port in session.get_inputs()] == ["file", "x", "table"]
    for feeds in ({"x": X}, {"x": X, "file": np.zeros((1, 99), np.uint8)}):
        assert_same(session.run(None, feeds), [np.float32([[2, 0, 6]]), np.float32([[1, 0, 3]])])


def test_a_fixed_input_leaves_the_signature_and_prunes_its_branch(tmp_path):
    program = onnx_strata.compile(rates("y = other.Resample(x)"), input_values={"sr": 16000})
    session, expected = program.load(), run_onnx_runtime(rates(), {"x": X, "sr": np.array(16000)})
    assert_same(session.run(None, {"x": X}), expected)
    assert_same(session.run(None, {"x": X, "sr": np.array(16000)}), expected)
    with pytest.raises(ValueError, match="'sr' was fixed to 16000"):
        session.run(None, {"x": X, "sr": np.array(8000)})
    program.write(tmp_path / "net.c")
    assert "net_run(void *arena, const float *input_0, float *output_0)" in (tmp_path / "net.h").read_text()
    with pytest.raises(CompileError, match=r"Resample.*not supported"):
        onnx_strata.compile(rates("y = other.Resample(x)"), input_values={"sr": 8000})


def test_the_weights_of_a_pruned_branch_are_gone():
    assert onnx_strata.compile(rates(), input_values={"sr": 8000}, verify=True).summary.weight_bytes == 0


def test_a_branch_that_is_invalid_for_the_shapes_fails_only_when_taken():
    session = load(rates("y = MatMul(x, unfit)"))
    assert_same(session.run(None, feeds := {"x": X, "sr": np.array(16000)}), run_onnx_runtime(rates(), feeds))
    with pytest.raises(RunError, match="invalid for these shapes"):
        session.run(None, {"x": X, "sr": np.array(8000)})


@pytest.mark.parametrize(
    ("declared", "text", "expected"),
    [
        ("float[2,2]", ".5", [[0.5, 0.5], [0.5, 0.5]]),
        ("float[2,2]", "1.,-inf,1e3,4", [[1, -np.inf], [1000, 4]]),
        ("int64[n,m]", "[[1],[9007199254740993]]", [[1], [9007199254740993]]),
        ("uint64[2]", "9223372036854775809,1", [9223372036854775809, 1]),
        ("int64[2]", "9007199254740993,1.0", [9007199254740993, 1]),
        ("int32[b,n]", "1,2,3", [[1, 2, 3]]),
        ("bool[1]", "True", [True]),
        ("string[1]", "a=b,c", ["a=b,c"]),
        ("float[1,3]", "@{}/x.npy", X.tolist()),
    ],
)
def test_the_text_of_a_value(declared, text, expected, tmp_path):
    np.save(tmp_path / "x.npy", X)
    onnx.save(parse(f"({declared} v) => ({declared.split('[')[0]} y) {{ y = Identity(v) }}"), tmp_path / "m.onnx")
    opt(tmp_path / "m.onnx", f"--input-value=v={text.format(tmp_path)}", "--emit=onnx", "-o", tmp_path / "n.onnx").ok()
    assert run_onnx_runtime(onnx.load(tmp_path / "n.onnx"), {})[0].tolist() == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--input-value=rs=1"], "no input named 'rs'"),
        (["--input-value=sr=1.5"], "1.5 is no i64"),
        (["--input-value=sr=1e30"], "is no i64"),
        (["--input-value=sr=fast"], "write a number"),
        (["--input-value=sr=null"], "it takes i64"),
        (["--input-value=x=1,2"], "its shape is [1,3], and that of the value is [2]"),
        (["--input-value=x=1e60"], "is no f32"),
        (["--input-value=x=@missing.npy"], "no readable"),
        (["--input-value=sr=1", "--input-value=sr=2"], "gives 'sr' both '1' and '2'"),
        (["--output=fats"], "did you mean 'fast'"),
        (["--output=net.c"], "-o names the file"),
    ],
)
def test_refusals(flags, message, tmp_path):
    onnx.save(rates(), tmp_path / "m.onnx")
    compile_command(tmp_path / "m.onnx", *flags, "-o", tmp_path / "net.c").refused(message)


@pytest.mark.parametrize("file", ["archive.npz", "damaged.npy", "records.npy"])
@pytest.mark.parametrize("element", ["string", "float"])
def test_a_file_that_holds_no_such_array(file, element, tmp_path):
    np.savez(tmp_path / "archive.npz", a=X)
    (tmp_path / "damaged.npy").write_bytes(b"PK\x03\x04")
    np.save(tmp_path / "records.npy", np.zeros(1, "f4,f4"))
    model = parse(f"({element}[1] v) => ({element} y) {{ y = Identity(v) }}")
    with pytest.raises(CompileError, match="input 'v' cannot be fixed"):
        onnx_strata.compile(model, input_values={"v": tmp_path / file})


def test_the_commands_keep_node_numbers_and_record_the_flags(tmp_path):
    onnx.save(wrapped(), file := tmp_path / "m.onnx")
    text = opt(file, "--output", "twice").ok().out
    assert "from 2 Add" in text and "Decode" not in text
    opt("--output", "core", stdin=text).refused("takes a model")
    opt("--default-pipeline", "--emit=c", "-o", tmp_path / "net.c", stdin=text).ok()
    assert '--output="twice"' in (tmp_path / "net.h").read_text()
    assert "no faults" in compile_command(file, "--output", "twice", "--check").ok().out
