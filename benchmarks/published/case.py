"""What a family says about one of its models."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.measuring import relative_error


@dataclass
class Case:
    """A family's `MODELS` maps a name to a function, which takes the folder that keeps the model and returns this."""

    file: Path
    feeds: dict
    """The inputs that are timed."""
    flags: str = ""
    """For onnx-compile."""
    fixed_flags: str | None = None
    """Where `flags` bound a dimension: the same, with it fixed at its size in `feeds`."""
    error: Callable | None = None
    """(our session, ONNX Runtime's without optimisations) -> a number or a text, where one run on `feeds` won't do."""
    stepper: Callable | None = None
    """session -> the function to time, for a model whose calls follow on from one another."""

    def call(self, session):
        return self.stepper(session) if self.stepper else partial(session.run, None, self.feeds)

    def measure_error(self, ours, reference):
        if self.error:
            return self.error(ours, reference)
        return relative_error(ours.run(None, self.feeds), reference.run(None, self.feeds))
