"""Silero VAD from its wheel: as it is, and with its sample rate fixed and its state kept."""

import itertools
import subprocess
import sys
import zipfile
from functools import partial

import numpy as np

from benchmarks.measuring import relative_error
from benchmarks.published.case import Case

SHAPES = "--input-shape=state=2,1,128 --input-shape=input=1,"
WINDOWS = {16000: 576, 8000: 288}


def download(folder):
    if not (file := folder / "model.onnx").exists():
        command = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "silero-vad==6.3", "-d", folder]
        subprocess.run(command, check=True)
        with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
            file.write_bytes(wheel.read("silero_vad/data/silero_vad.onnx"))
    return file


def stepper(rate, session):
    """Each call gives the output for the next window of a hum that swells and fades."""
    time = np.arange(100 * WINDOWS[rate]) / rate
    sound = sum(np.sin(2 * np.pi * 140 * n * time) / n for n in range(1, 12)) * np.sin(4 * time) ** 2 / 4
    windows, names = itertools.cycle(np.float32(sound).reshape(100, 1, -1)), [x.name for x in session.get_inputs()]
    feeds = {"state": np.zeros((2, 1, 128), np.float32), "sr": np.array(rate)} if "state" in names else {}

    def step():
        output, *state = session.run(None, feeds | {"input": next(windows)})
        feeds.update(zip(["state"], state))
        return output

    return step


def error(rate, *sessions):
    return relative_error(*([np.array([step() for _ in range(100)])] for step in map(partial(stepper, rate), sessions)))


def case(rate, flags, fixed_flags, folder):
    return Case(download(folder), {}, flags, fixed_flags, partial(error, rate), partial(stepper, rate))


MODELS = {
    "silero_16k": partial(case, 16000, f"{SHAPES}288..576", f"{SHAPES}576"),
    "silero_8k": partial(case, 8000, f"{SHAPES}288..576", f"{SHAPES}288"),
    "silero_state": partial(case, 16000, f"{SHAPES}576 --input-value sr=16000 --state stateN=state", None),
}
