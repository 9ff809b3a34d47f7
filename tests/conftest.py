import os
import sysconfig

import pytest

pytest.register_assert_rewrite("support")
os.environ["ONNX_STRATA_CACHE_MB"] = "0"
os.environ["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])


def pytest_terminal_summary(terminalreporter):
    from support import SKIPPED_TARGETS

    for name, reason in SKIPPED_TARGETS.items():
        terminalreporter.write_line(f"target {name} was skipped: this processor cannot run it, and {reason}")
