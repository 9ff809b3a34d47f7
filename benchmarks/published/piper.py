"""Piper text to speech. Its length depends on data, and it draws noise, which the comparison turns off."""

from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

from benchmarks.measuring import relative_error
from benchmarks.published.case import Case

_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_TIMED = 40


def feeds(count):
    """Seeded phonemes between the start and the end mark, with a blank after each. Both noise scales are 0."""
    ids = np.zeros(count, np.int64)
    ids[::2] = np.random.default_rng(count).integers(14, 39, len(ids[::2]))
    ids[-1], ids[0] = 2, 1
    return {"input": ids[None], "input_lengths": np.array([count]), "scales": np.float32([0, 1, 0])}


def error(ours, reference):
    """The largest over several lengths."""
    inputs = map(feeds, (1, 2, 7, 23, _TIMED, 64))
    return max(relative_error(ours.run(None, each), reference.run(None, each)) for each in inputs)


def piper(folder):
    file = Path(hf_hub_download("rhasspy/piper-voices", _VOICE, local_dir=folder))
    flags = "--dim batch_size=1 --max-extent 1024 --dim phonemes="
    return Case(file, feeds(_TIMED), f"{flags}1..64", f"{flags}{_TIMED}", error)


MODELS = {"piper": piper}
