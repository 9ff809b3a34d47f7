"""SmolLM2-135M-Instruct as Optimum exports it. The time is that of one token of greedy decoding after a prompt."""

import itertools
from functools import partial

import numpy as np

from benchmarks.published.case import Case

PROMPT, AT_ONCE, TOKENS = 256, 64, 32
SHAPES = f"--dim batch_size=1 --dim sequence_length=1..{AT_ONCE} --dim past_sequence_length=0..512"


def export(folder):
    if not (file := folder / "model.onnx").exists():
        from optimum.exporters.onnx import main_export

        task = "text-generation-with-past"
        main_export("HuggingFaceTB/SmolLM2-135M-Instruct", folder, task, do_validation=False, no_post_process=True)
    return file


def greedy(session):
    """The tokens after a seeded prompt. After `TOKENS` of them it starts again."""
    pasts = [x for x in session.get_inputs() if x.name.startswith("past_key_values")]
    while True:
        if not pasts:
            session.reset()
        cache, seen = {x.name: np.zeros((1, x.shape[1], 0, x.shape[3]), np.float32) for x in pasts}, 0
        tokens = np.random.default_rng(0).integers(1000, 5000, PROMPT).tolist()
        while len(tokens) < PROMPT + TOKENS:
            ids = np.int64([tokens[seen:][:AT_ONCE]])
            places = np.arange(seen + ids.size)[None]
            feeds = {"input_ids": ids, "attention_mask": np.ones_like(places), "position_ids": places[:, seen:]}
            logits, *presents = session.run(None, feeds | cache)
            cache, seen = dict(zip(cache, presents, strict=True)), places.size
            if seen == len(tokens):
                tokens.append(int(logits[0, -1].argmax()))
                yield tokens[-1]


def stepper(session):
    next(tokens := greedy(session))
    return partial(next, tokens)


def error(*sessions):
    ours, theirs = (list(itertools.islice(greedy(session), TOKENS)) for session in sessions)
    return f"{sum(a != b for a, b in zip(ours, theirs))} of {TOKENS} tokens"


def case(flags, folder):
    return Case(export(folder), {}, flags, error=error, stepper=stepper)


MODELS = {
    "smollm2": partial(case, SHAPES),
    "smollm2_state": partial(case, f"{SHAPES} --state present.*=past_key_values.*"),
}
