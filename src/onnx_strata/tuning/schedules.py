"""What `--schedule` and `--tune` do before the passes run, for both commands."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from onnx_strata.passes.loop.scheduling.files import ScheduleFile
from onnx_strata.passes.loop.scheduling.steps import through_scheduling
from onnx_strata.tuning.tuner import Tuning


def with_schedule(
    module: ModuleOp,
    passes: Sequence[ModulePass],
    path: Path | None,
    seconds: float | None,
    test_data: Path | None,
    progress: Callable[[str], None],
    plugins: Sequence[str],
) -> tuple[list[ModulePass], list[str]]:
    """Leaves the schedule waiting in the module. Returns the passes, with the one that takes it, and notes."""
    if path is None and seconds is None:
        return list(passes), []
    earlier = through_scheduling(passes)
    if earlier[-1] not in passes and len(earlier) <= len(passes):
        passes = [*earlier, *passes[len(earlier) - 1 :]]
    if seconds is not None:
        return list(passes), Tuning(seconds, path, test_data, progress, plugins).run(module, passes)
    ScheduleFile.read(path or "").store(module)
    return list(passes), []
