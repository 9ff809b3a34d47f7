"""Files as they come from exporters, editors and other systems, and the files that are written from them."""

import errno
import os
import re
import resource
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import onnx
import pytest

import onnx_strata
from commands import compile_command, opt
from onnx_strata.tools import onnx_compile
from onnx_strata.writing.files import write_files
from support import build_c, load, parse, run_program

LAYER = parse("(float[2,3] x) => (float y) { h = MatMul(x, w) y = Relu(h) }", w=(3, 40))
X = np.float32([[1, -2, 3], [0.5, 0, -1]])
Y = np.maximum(X @ onnx.numpy_helper.to_array(LAYER.graph.initializer[0]), 0)
UNSORTED = """<ir_version: 10, opset_import: ["": 17, "my": 1]>
g (float[2] x, bool c) => (float[2] y) {
    y = If(c) <then_branch = a () => (float[2] t) { t = Neg(u) u = my.F(late) }, else_branch = b () => (float[2] x) {}>
    late = Abs(x)
}
<domain: "my", opset_import: ["": 17]> F(p) => (q) { q = Add(r, p) r = Mul(p, p) }"""


def test_unsorted_nodes_in_graphs_subgraphs_and_functions():
    session = load(onnx.parser.parse_model(UNSORTED))
    assert session.run(None, {"x": np.float32([-2, 3]), "c": np.array(True)})[0].tolist() == [-6, -12]


@pytest.mark.parametrize("shape", [None, [], [7, 7], ["n"], [1, 2, 40]])
def test_missing_and_stale_annotations(shape):
    model = onnx.ModelProto.FromString(LAYER.SerializeToString())
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("h", onnx.TensorProto.INT64, shape))
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, shape))
    np.testing.assert_allclose(load(model).run(None, {"x": X})[0], Y, atol=1e-6)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["m.onnxtxt", "m.json", "m.textproto", "m.txt", "m.onnx", "m.mlir"])
def test_text_saved_on_windows(tmp_path, name, encoding):
    model = parse("(float[2,3] x) => (float[2,40] y) { y = MatMul(x, w) }", w=np.ones((3, 40), np.float32))
    format = {"m.json": "json", "m.textproto": "textproto"}.get(name, "onnxtxt")
    text = onnx.serialization.registry.get(format).serialize_proto(model).decode()
    text = opt(stdin=text).ok().out if name == "m.mlir" else text
    printed = []
    for data in (text.encode(), text.replace("\n", "\r\n").encode(encoding)):
        (tmp_path / name).write_bytes(data)
        printed.append(re.sub('sha256 = "[0-9a-f]*"', "", opt(tmp_path / name).ok().out))
    assert printed[0] == printed[1] and "onnx.MatMul" in printed[0]
    if name != "m.mlir":
        compile_command(tmp_path / name, "-o", tmp_path / "net.c").ok()


def run_testbench(folder, compiler="gcc"):
    return run_program(build_c(folder, "-std=c99", "-Wall", "-Werror", compiler=compiler), errors="replace")


@pytest.mark.parametrize(
    ("stem", "prefix", "compiler"),
    [
        ("3 größe-v1.2", "model_3_gr_e_v1_2", "gcc"),
        ("模型 100%'s", "model_100_s", "clang"),
        ("strata", "strata", "gcc"),
    ],
)
def test_odd_paths_and_stems(tmp_path, stem, prefix, compiler):
    (folder := tmp_path / "mes modèles").mkdir()
    model = onnx.ModelProto.FromString(LAYER.SerializeToString())
    onnx.save(model, folder / "é 1.onnx", save_as_external_data=True, location="é 1.data", size_threshold=0)
    compile_command(folder / "é 1.onnx", "-o", folder / f"{stem}.c", "--weights=incbin", "--testbench").ok()
    assert f"int {prefix}_run(" in (folder / f"{stem}.h").read_text("utf-8")
    run_testbench(folder, compiler)


def test_a_path_that_is_not_utf8(tmp_path):
    (folder := tmp_path / os.fsdecode(b"caf\xe9")).mkdir()
    (model := folder / f"{folder.name}.onnx").write_bytes(LAYER.SerializeToString())
    assert "wrote" in compile_command(model, "-o", folder / "net.c").ok().out
    compile_command(model, "-o", model.with_suffix(".c")).refused("choose another name with -o")


def test_names_stay_text_in_every_file(tmp_path):
    odd = '*/ INJECTED /* ??/\n#error \\\r"%n%s\0\u202e*\\\n/ \\'
    model = parse(
        "(float[n] x, int64[1] i, float[n] s) => (float y, float t, string z) "
        "{ t = Add(x, s) g = Gather(t, i) y = Mul(g, w) z = Identity(text) }",
        w=(70,),
        text=np.array([odd.replace("\0", "")], object),
    )
    graph = model.graph
    for value in (*graph.input, *graph.output, *graph.initializer):
        value.name += odd
    for node in graph.node:
        node.name = node.doc_string = odd
        node.input[:], node.output[:] = ([name + odd for name in names] for names in (node.input, node.output))
    for value in (graph.input[0], graph.input[2]):
        value.type.tensor_type.shape.dim[0].dim_param = odd
    graph.name = model.producer_name = model.producer_version = model.doc_string = odd
    model.metadata_props.add(key=odd, value=odd)
    model.opset_import.add(domain=odd, version=1)
    options = {"dims": {odd: (5, 6)}, "state": {"t" + odd: "s" + odd}, "profile": True, "testbench": True}
    for path in onnx_strata.compile(model, **options).write(tmp_path / "net.c"):
        text = path.read_text("ascii")
        code = re.sub(r'/\*.*?\*/|"(?:\\.|[^"\\\n])*"', "", text, flags=re.DOTALL)
        assert not re.search(r"\bINJECTED\b", code) and not re.search(r"\?\?|[\0\r]", text)
    assert "%n%s" in run_testbench(tmp_path)
    drawn = opt("--emit=dot", stdin=model.SerializeToString()).ok().out
    assert "INJECTED" in drawn and "INJECTED" not in re.sub(r'"(?:\\.|[^"\\\n])*"', "", drawn)
    printed = opt(stdin=model.SerializeToString()).ok().out
    assert opt(stdin=printed).ok().out == printed


@pytest.mark.parametrize("name", ["aten::add", "a.b $41", 'é"\\\n*/ \0'])
def test_a_function_may_have_any_name(name):
    model, domain = onnx.parser.parse_model(UNSORTED), "pkg.torch.2.1+cpu"
    call, function = model.graph.node[0].attribute[0].g.node[1], model.functions[0]
    call.op_type = function.name = name
    call.domain = function.domain = model.opset_import[1].domain = domain
    printed = opt(stdin=model.SerializeToString()).ok().out
    (read,) = onnx.ModelProto.FromString(opt("--emit=onnx", stdin=printed).ok().data).functions
    assert (read.domain, read.name) == (domain, name)


def test_map_keys_stay_text(tmp_path):
    zip_map = 'y = ai.onnx.ml.ZipMap<classlabels_strings = ["*/ x ??/", "\\"\\\\"]>(x)'
    model = parse(f"(float[1,2] x) => (seq(map(string, float)) y) {{ {zip_map} }}", domains={"ai.onnx.ml": 3})
    onnx_strata.compile(model, testbench=True).write(tmp_path / "net.c")
    run_testbench(tmp_path)


@pytest.mark.parametrize(
    ("files", "given", "status", "words"),
    [
        ({"d.npz": {"x": X, "y": Y}}, "d.npz", 0, "the test data"),
        ({"d.npz": {"input_0": X.astype(">f8"), "output_0": Y + 1}}, "d.npz", 3, "MISMATCH"),
        ({"a.npy": np.asfortranarray(X)}, "a.npy", 0, "ONNX Runtime"),
        ({"input_0.npy": X, "y.npy": Y}, ".", 0, "the test data"),
        ({"1.npz": {"x": X, "y": Y}, "2.npz": {"x": -X, "y": Y}}, ".", 3, "2.npz"),
        ({"d.npz": {"z": X}}, "d.npz", 1, "no array for 'x'"),
        ({"d.npz": {"x": X, "why": Y}}, "d.npz", 1, "'why', which is no input or output"),
        ({"a.npy": X.T}, "a.npy", 1, "a.npy"),
        ({"a.npy": X.astype(str)}, "a.npy", 1, "does not fit 'x'"),
        ({"a.npy": X.astype(object)}, "a.npy", 1, "Python objects"),
    ],
)
def test_numpy_test_data(tmp_path, files, given, status, words):
    onnx.save(LAYER, tmp_path / "m.onnx")
    for name, arrays in files.items():
        np.savez(tmp_path / name, **arrays) if isinstance(arrays, dict) else np.save(tmp_path / name, arrays)
    result = compile_command(tmp_path / "m.onnx", "-o", tmp_path / "net.c", "--test-data", tmp_path / given)
    assert result.status == status and words in result.out + result.err, result


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_full_disk_leaves_the_earlier_output(tmp_path):
    program, before = onnx_strata.compile(LAYER), resource.getrlimit(resource.RLIMIT_FSIZE)
    write_files(tmp_path, earlier := {"net.c": b"c", "net.h": b"h"})
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, before[1]))
    try:
        with pytest.raises(onnx_strata.CompileError, match="cannot write to"):
            program.write(tmp_path / "net.c")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert contents(tmp_path) == earlier


@pytest.mark.parametrize("link", [os.link, PermissionError], ids=["links", "no links"])
@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")], ids=repr)
@pytest.mark.parametrize("step", range(3))
def test_a_fault_between_files_undoes_them_all(tmp_path, link, fault, step):
    write_files(tmp_path, earlier := {"a": b"1", "c": b"1"})
    replace, steps = os.replace, iter(range(99))

    def failing(source, target):
        replace(source, target)
        if next(steps) == step:
            raise fault

    stops = pytest.raises((KeyboardInterrupt, onnx_strata.CompileError))
    with mock.patch("os.replace", failing), mock.patch("os.link", side_effect=link), stops:
        write_files(tmp_path, dict.fromkeys("abc", b"2"))
    assert contents(tmp_path) == earlier


def test_concurrent_writers_leave_one_writers_files(tmp_path):
    names = [f"file{n}" for n in range(20)]
    with ThreadPoolExecutor(4) as pool:
        for _ in range(5):
            list(pool.map(lambda n: write_files(tmp_path, dict.fromkeys(names[:: (-1) ** n], b"%d" % n)), range(4)))
            assert sorted(contents(tmp_path)) == sorted(names) and len(set(contents(tmp_path).values())) == 1


def test_compiles_in_threads_do_not_collide(tmp_path):
    def written(folder):
        onnx_strata.compile(LAYER).write(tmp_path / folder / "net.c")
        return contents(tmp_path / folder)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(written, "abcd")) == [written("alone")] * 4


def test_a_full_disk_under_standard_output():
    with mock.patch("onnx_strata.opt.emission.Output.write", side_effect=OSError(errno.ENOSPC, "No space left")):
        opt(stdin=UNSORTED).refused("cannot write the output: No space left")


@pytest.mark.parametrize(
    "flags",
    [["--weights=incbin"], ["--report", "m.json"], ["--depfile", "m.json"], ["--depfile", "k.npy"], ["--depfile=m.h"]],
    ids=" ".join,
)
def test_no_output_replaces_an_input_or_another_output(tmp_path, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    model = parse("(float[2,3] x) => (float y) { y = MatMul(x, w) }", w=(3, 40))
    onnx.save(model, "m.json", save_as_external_data=True, location="m_weights.bin", size_threshold=0)
    np.save("k.npy", X)
    earlier = contents(tmp_path)
    compile_command("m.json", "--test-data=k.npy", *flags).refused("cannot write to", "choose another name")
    opt("m.json", "--default-pipeline", "--weights=incbin", "--emit=c", "-o", "m.c").refused("one of the inputs")
    assert contents(tmp_path) == earlier


@pytest.mark.parametrize("flag", ["--report", "--depfile"])
def test_the_c_stays_when_another_output_cannot_be_written(tmp_path, flag):
    write_files(tmp_path, earlier := {"m.onnx": LAYER.SerializeToString(), "net.c": b"c"})
    compile_command(tmp_path / "m.onnx", "-o", tmp_path / "net.c", flag, tmp_path / "m.onnx/r.json").refused("r.json")
    assert contents(tmp_path) == earlier


def test_pipes_and_links_are_written_through(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    (link := tmp_path / "link").symlink_to("far/file")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_files(tmp_path, {"pipe": b"p", "link": b"l"})
        assert reader.read() == b"p" and pipe.is_fifo()
    assert link.is_symlink() and (tmp_path / "far/file").read_bytes() == b"l"


def test_a_command_that_is_terminated_puts_the_earlier_files_back(tmp_path):
    write_files(tmp_path, earlier := {"m.onnx": LAYER.SerializeToString(), "net.c": b"c", "net.h": b"h"})
    replace, steps = os.replace, iter(range(99))

    def terminated(source, target):
        replace(source, target)
        if next(steps) == 0:
            signal.raise_signal(signal.SIGTERM)

    with mock.patch("os.replace", terminated):
        assert compile_command(tmp_path / "m.onnx", "-o", tmp_path / "net.c").status == 143
    assert contents(tmp_path) == earlier


def test_the_exit_status_does_not_depend_on_a_reader(tmp_path):
    onnx.save(parse("(float[2] x) => (float y) { y = my.Op(x) }", domains={"my": 1}), model := tmp_path / "m.onnx")
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as broken, mock.patch("sys.stdout", broken):
        assert onnx_compile.main(["--check", str(model)]) == 1
    onnx.save(LAYER, model)
    with mock.patch("sys.stdout", None):
        assert onnx_compile.main([str(model), "-o", str(tmp_path / "net.c")]) == 0
        sys.stdout.close()


def test_test_data_of_tensors_may_leave_out_the_outputs(tmp_path):
    onnx.save_tensor(onnx.numpy_helper.from_array(X), tmp_path / "input_0.pb")
    assert "on the inputs in" in onnx_strata.compile(LAYER, test_data=tmp_path).verification[0]


@pytest.mark.parametrize("form", [bytes, bytearray, memoryview])
def test_a_model_given_as_bytes(form):
    np.testing.assert_allclose(load(form(LAYER.SerializeToString())).run(None, {"x": X})[0], Y, atol=1e-5)


def test_bytes_may_be_text_and_must_be_a_model():
    assert load(UNSORTED.encode()).run(None, {"x": np.float32([-2, 3]), "c": np.array(False)})[0].tolist() == [-2, 3]
    for data, reason in (b"", "it is empty"), (LAYER.SerializeToString()[:50], "it is cut short"):
        with pytest.raises(onnx_strata.CompileError, match=f"^not an ONNX model: {reason}"):
            onnx_strata.compile(data)
