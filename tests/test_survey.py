"""`onnx-compile --check`."""

import shlex

import onnx
import pytest

from commands import compile_command

HEADER = '<ir_version: 10, opset_import: ["": 19, "my": 1]>\n'


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Gives the exit status, each fault's first line without the file's name, and the whole report."""
    monkeypatch.chdir(tmp_path)

    def run(text, *flags):
        onnx.save(onnx.parser.parse_model(f"{HEADER} graph {text}"), "m.onnx")
        result = compile_command("--check", "m.onnx", *flags)
        assert [file.name for file in tmp_path.iterdir() if file.suffix != ".py" and file.is_file()] == ["m.onnx"]
        lines = result.out.splitlines()
        faults = [line.removeprefix("error: m.onnx: ") for line in lines if line.startswith("error: ")]
        assert result.status == (1 if faults else 0), result.err
        assert compile_command("m.onnx", "-o", "out/net.c", *flags).status == result.status
        return faults, result.out

    return run


def nodes(faults):
    return [fault.split()[1] for fault in faults]


def test_a_good_model_has_no_faults(check):
    assert check("(float[2,3] x) => (float[2,3] y) { y = Relu(x) }") == ([], "m.onnx: no faults\n")


def test_every_node_is_listed_and_those_behind_a_fault_are_still_checked(check):
    faults, report = check(
        """(float[n,3] x, int64[4] p) => (float[n,3] y) <float[n,3] a> {
            a = my.First(x)
            b = Softmax<axis = 5>(a)
            c = Pad<mode = "mirror">(a, p)
            d = my.First(x)
            y = Relu<slope = 1.0, bend = 2.0>(d)
        }"""
    )
    assert nodes(faults) == ["0", "1", "2", "3", "4", "4"]
    assert faults[0] == "node 0 (First, opset 1): the operator is not supported"
    assert "mirror" in faults[2] and "'slope'" in faults[4] and "'bend'" in faults[5]
    assert report.endswith("m.onnx: 6 faults\n")


def test_each_refused_attribute_value_of_one_node(check):
    faults, _ = check(
        """(float[1,1,2,2] x) => (float[1,1,4,4] y) <float[4] s = {1, 1, 2, 2}> {
            y = Resize<mode = "magic", coordinate_transformation_mode = "guess">(x, , s)
        }"""
    )
    assert len(faults) == 2 and "magic" in " ".join(faults) and "guess" in " ".join(faults)


def test_nodes_with_unknown_operands_are_counted(check):
    faults, report = check("(float[3] x) => (float[3] y) { a = my.Op(x) b = Relu(a) y = Neg(b) }")
    assert nodes(faults) == ["0"] and "hide the operands of 2 nodes" in report


def test_subgraphs_and_functions(check):
    faults, _ = check(
        """(float[3] x, bool c, int64 n) => (float[3] y, float[3] z, float[3] w) <int64[2] p = {0, 0}> {
            y = If(c) <
                then_branch = t () => (float[3] a) { a = Pad<mode = "one">(x, p) },
                else_branch = e () => (float[3] b) { b = Pad<mode = "two">(x, p) }>
            z = Loop(n, c, x) <body = l (int64 i, bool go, float[3] v) => (bool on, float[3] u) {
                on = my.Test(v)
                u = Pad<mode = "three">(v, p)
            }>
            w = my.F(x, p)
        }
        <domain: "my", opset_import: ["": 19, "my": 1]>
        F (x, p) => (y) { a = my.Inner(x) y = Pad<mode = "four">(x, p) }"""
    )
    assert nodes(faults) == ["0/then_branch/0", "0/else_branch/0", "1/body/0", "1/body/1", "2/F/0", "2/F/1"]


def test_a_branch_that_is_invalid_only_when_taken_is_no_fault(check):
    text = """(float[3] x, float[2] w, bool c) => (float[3] y) {
        y = If(c) <
            then_branch = t () => (float[3] a) { a = Add(x, w) },
            else_branch = e () => (float[3] b) { b = Neg(x) }>
    }"""
    faults, report = check(text)
    assert faults == [] and "node 0/then_branch/0 (Add, opset 19): a run that gets here returns an error" in report


def test_every_input_is_listed(check):
    faults, _ = check(
        """(seq(seq(float[2])) a, float[1,t] b, float[] c, sparse_tensor(float[2]) d) => (float[1,t] y) {
            y = my.Op(b)
        }"""
    )
    expected = [
        "input 'a': its type",
        "input 'd': its type",
        "dimension 't' of input 'b'",
        "input 'c' has no",
        "node 0",
    ]
    assert len(faults) == len(expected) and all(map(str.startswith, faults, expected))


def test_the_flags_for_shapes_and_bounds_apply(check):
    text = """(int64 n, float[1,t] x) => (int64[a] y, int64[b] z) <int64 one = {1}> {
        y = Range(one, n, one)  z = Range(n, one, n)  unused = Range(n, n, n)
    }"""
    faults, report = check(text, "--dim", "t=4")
    assert nodes(faults) == ["0", "1"] and "--max-extent z=N" in report
    assert check(text, "--dim", "t=4", "--max-extent", "9")[0] == []


def test_a_plugins_formulas_count(check, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from onnx_strata.passes.formulas.registry import lowers\nlowers('Surveyed', domain='my')(lambda x: x + x)\n"
    )
    assert check("(float[3] x) => (float[3] y) { y = my.Surveyed(x) }", "--load-plugin", "mine.py")[0] == []


def test_a_graph_that_cannot_be_read(check):
    faults, report = check("(float[3] x) => (float[3] y) { y = Relu(nowhere) }")
    assert "its input 'nowhere' is no graph input" in faults[0] and "its nodes are not checked" in report


def test_it_does_not_go_with_verification():
    compile_command("--check", "--verify", "m.onnx").refused("--check builds nothing", status=2)


def pasted(report):
    *_, heading, flags = report.splitlines()
    assert heading.startswith("add these flags") and "#" not in report
    return shlex.split(flags)


def test_a_dimension_is_one_fault_however_many_inputs_have_it(check):
    inputs = ", ".join(f"float[1,n,k] x{k}" for k in range(60))
    outputs = ", ".join(f"float[1,n,k] y{k}" for k in range(60))
    text = f"({inputs}) => ({outputs}) {{ {'  '.join(f'y{k} = Neg(x{k})' for k in range(60))} }}"
    faults, report = check(text)
    assert [fault.split()[1] for fault in faults] == ["'n'", "'k'"] and "also in 59 other inputs" in report
    assert pasted(report) == ["--dim=n=1..256", "--dim=k=1..256"]
    assert check(text, *pasted(report))[0] == []


@pytest.mark.parametrize(
    ("text", "given", "count"),
    [
        ('(float[1,"a b"] x, float[1,"2*p"] u, float[1,p] v) => (float[1,?] y) { y = Concat<axis=1>(x, u, v) }', [], 2),
        ("(float[b,?,k,?] x, float[n,n] m) => (float[b,?,k,?] y) { y = Neg(x) }", ["--dim=k=2..3"], 2),
        ("(float[1,t] x, int64 n) => (int64[?] y) <int64 one = {1}> { y = Range(one, n, one) }", [], 1),
        ("(float[1,a,b,c,d] x) => (float[1,a,b,c,d] y) { y = Neg(x) }", [], 4),
        ("(float[1,1,t] x) => (float[1,1,?] y) { y = MaxPool<kernel_shape = [400]>(x) }", [], 1),
        ("(float[3] x, bool[3] m) => (float[5] y) { y = Compress(x, m) }", [], 1),
    ],
)
def test_the_flags_at_the_end_leave_no_fault(check, text, given, count):
    faults, report = check(text, *given)
    assert len(faults) == count
    assert check(text, *given, *pasted(report))[0] == []


def test_the_flags_leave_the_faults_that_no_flag_removes(check):
    text = "(float[1,t] x) => (float[1,t] y) { y = my.Op(x) }"
    faults, report = check(text, *pasted(check(text)[1]))
    assert nodes(faults) == ["0"] and report.endswith("1 fault\n")
