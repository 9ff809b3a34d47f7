"""Runs the two commands in this process."""

import contextlib
import io
from typing import NamedTuple
from unittest import mock

from onnx_strata.tools import onnx_compile, onnx_opt


class Result(NamedTuple):
    status: int
    data: bytes
    err: str

    @property
    def out(self):
        return self.data.decode()

    def ok(self):
        assert self.status == 0, self.err
        return self

    def refused(self, *texts, status=1):
        assert self.status == status, self.err
        for text in texts:
            assert text in self.err
        return self


def _run(main, arguments, stdin=b""):
    out, err = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True), io.StringIO()
    given = io.TextIOWrapper(io.BytesIO(stdin.encode() if isinstance(stdin, str) else stdin))
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), mock.patch("sys.stdin", given):
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as exit:
            status = exit.code
    return Result(status, out.buffer.getvalue(), err.getvalue())


def opt(*arguments, stdin=b""):
    return _run(onnx_opt.main, arguments, stdin)


def compile_command(*arguments):
    return _run(onnx_compile.main, arguments)
