"""Kokoro text to speech, dynamically quantised.

A value near a tie rounds either way, the layers after it spread that, and soon the durations differ. So two correct
programs give different waveforms, and the comparison has two parts:

- By stage. In a copy of the model, each stage starts from ONNX Runtime's values, so no difference can spread.
- As a whole, by length and mean spectrum, over several inputs. The yardstick is ONNX Runtime against itself, with each
  quantiser's input moved by a few units in the last place.
"""

from copy import deepcopy
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import helper, numpy_helper

import onnx_strata
from benchmarks.engines import runtime_session
from benchmarks.measuring import CFLAGS, keywords, with_outputs
from benchmarks.published.case import Case

_PHONEMES = [0, 50, 157, 43, 135, 16, 53, 135, 46, 16, 43, 102, 16, 56, 156, 57, 135, 6, 16, 102, 62, 61, 4, 0]
_FLAGS = "--max-extent 512 --dim sequence_length="
_BOUNDED = f"{_FLAGS}1..64"
_BINS, _SAMPLES = 11, 12
_QUANTISER, _LSTM = "DynamicQuantizeLinear", "DynamicQuantizeLSTM"


def feeds(seed=0):
    """The voices are files of their own, so the style is drawn. Each seed starts the phonemes at another place."""
    style = np.random.default_rng(seed).normal(0, 0.15, (1, 256)).astype(np.float32)
    ids = np.pad(np.roll(_PHONEMES[1:-1], seed), 1)
    return {"input_ids": ids[None], "style": style, "speed": np.float32([1])}


def cuts(graph):
    """The values at which stages end, each with its kind.

    Besides quantisers, two steps amplify rounding: the sine of a phase of thousands of turns, and the angle of a bin
    that holds next to nothing.
    """
    makers = {name: node for node in graph.node for name in node.output}
    found = {}
    for node in graph.node:
        if node.op_type == _QUANTISER:
            found |= {node.input[0]: "floats", node.output[0]: "steps"}
        elif node.op_type == _LSTM:
            found |= {node.input[0]: "floats", node.output[0]: "LSTM"}
        elif node.op_type == "STFT":
            found[node.output[0]] = "floats"
        elif node.op_type == "Sin" and makers[node.input[0]].op_type == "Transpose":
            found[node.input[0]] = "floats"
    return {name: kind for name, kind in found.items() if name in makers}


def forced(model, values):
    """A copy that outputs these values, and goes on with inputs in their place. They keep their run-time extents."""
    copy = with_outputs(model, values)
    del copy.graph.node[:]
    for node in model.graph.node:
        copy.graph.node.append(node)
        copy.graph.node[-1].input[:] = [f"{name}/forced" if name in values else name for name in node.input]
        for name in (name for name in node.output if name in values):
            dtype = helper.np_dtype_to_tensor_dtype(values[name].dtype)
            copy.graph.input.append(helper.make_tensor_value_info(f"{name}/given", dtype, [values[name].size]))
            copy.graph.node.append(helper.make_node("Shape", [name], [f"{name}/shape"]))
            copy.graph.node.append(helper.make_node("Reshape", [f"{name}/given", f"{name}/shape"], [f"{name}/forced"]))
    return copy


def stage_errors(model):
    """(kind, name, error) for each stage: in steps for a quantiser, and else as a share of the largest value."""
    kinds = {model.graph.output[0].name: "floats"} | (inner := cuts(model.graph))
    expected = dict(zip(kinds, runtime_session(with_outputs(model, inner), optimise=False).run(None, feeds())))
    given = {name: expected[name] for name in inner}
    ours = onnx_strata.compile(forced(model, given), target="native", **keywords(_BOUNDED)).load(CFLAGS)
    actual = ours.run(None, feeds() | {f"{name}/given": value.ravel() for name, value in given.items()})
    for (name, kind), value in zip(kinds.items(), actual):
        unit = 1 if kind == "steps" else np.abs(expected[name]).max()
        yield kind, name, np.abs(value.astype(float) - expected[name]).max() / unit


def nudged(model, units):
    """A copy with each quantiser's input larger by this many units in the last place."""
    copy = deepcopy(model)
    copy.graph.initializer.append(numpy_helper.from_array(np.float32(1 + units * 2.0**-23), "nudge"))
    del copy.graph.node[:]
    for node in model.graph.node:
        if quantises := node.op_type == _QUANTISER:
            copy.graph.node.append(helper.make_node("Mul", [node.input[0], "nudge"], [f"{node.output[0]}/nudged"]))
        copy.graph.node.append(node)
        if quantises:
            copy.graph.node[-1].input[0] = f"{node.output[0]}/nudged"
    return copy


def with_real_ends(model):
    """A copy whose STFT has no imaginary part in its first and last bin, as is exact for a real signal.

    ONNX Runtime leaves rounding noise there, whose sign the model turns into an angle of pi or -pi.
    """
    copy = deepcopy(model)
    ((place, node),) = ((n, node) for n, node in enumerate(copy.graph.node) if node.op_type == "STFT")
    mask = np.ones((_BINS, 2), np.float32)
    mask[[0, -1], 1] = 0
    copy.graph.initializer.append(numpy_helper.from_array(mask, "real_ends"))
    name, node.output[0] = node.output[0], "noisy_ends"
    copy.graph.node.insert(place + 1, helper.make_node("Mul", ["noisy_ends", "real_ends"], [name]))
    return copy


def mean_spectrum(waveform):
    """In decibels, over windows of 256 samples."""
    frames = np.lib.stride_tricks.sliding_window_view(waveform.ravel(), 256)[::128]
    return 10 * np.log10((np.abs(np.fft.rfft(frames * np.hanning(256))) ** 2).mean(0))


def distance(actual, expected):
    """The share by which it is longer, and the root mean square between the mean spectra."""
    decibels = mean_spectrum(actual) - mean_spectrum(expected)
    return actual.size / expected.size - 1, np.sqrt(np.mean(decibels**2))


def whole_errors(model, ours):
    """For our program and for the yardstick, `distance` on each sample."""
    exact = with_real_ends(model)
    sessions = [runtime_session(exact, optimise=False), ours, runtime_session(nudged(exact, 3), optimise=False)]
    expected, *others = ([session.run(None, feeds(seed))[0] for seed in range(_SAMPLES)] for session in sessions)
    return [np.array(list(map(distance, actual, expected))) for actual in others]


def error(file, ours, reference):
    model, worst = onnx.load(file), {}
    for kind, _, found in stage_errors(model):
        worst[kind] = np.maximum(worst.get(kind, 0), found)
    (length, spectrum), (own_length, own_spectrum) = (np.abs(each).mean(0) for each in whole_errors(model, ours))
    return (
        f"by stage: floats {worst['floats']:.0e}, quantisers {worst['steps']:.0f} steps, LSTMs {worst['LSTM']:.0e}; "
        f"whole: length {length:.1%} and spectrum {spectrum:.1f} dB, "
        f"where rounding moves ONNX Runtime's by {own_length:.1%} and {own_spectrum:.1f} dB"
    )


def kokoro(folder):
    file = Path(hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model_quantized.onnx", local_dir=folder))
    return Case(file, feeds(), _BOUNDED, f"{_FLAGS}{len(_PHONEMES)}", partial(error, file))


MODELS = {"kokoro": kokoro}
