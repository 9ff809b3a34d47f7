"""com.microsoft's Tokenizer, against ONNX Runtime."""

import numpy as np
import pytest

from node_lists import MS, assert_refused, check_each, spelt


def tokenizer(mark=0, mincharnum=1, **pattern):
    return spelt(f"{MS}.Tokenizer", "x", mark=mark, mincharnum=mincharnum, pad_value="#", **pattern)


def test_tokens_by_matches_by_separators_and_by_characters():
    nodes = [
        tokenizer(tokenexp="[a-zA-Z0-9_]+"),
        tokenizer(tokenexp=r"\b\w\w+\b", mark=1),
        tokenizer(tokenexp="a|ab|^é+|日*", mincharnum=2),
        tokenizer(tokenexp="."),
        tokenizer(separators=[""], mark=1),
        tokenizer(separators=[" ", r"\.", "^a"]),
        tokenizer(separators=["[ .]+", "日"], mincharnum=2, mark=1),
    ]
    rng = np.random.default_rng(0)
    texts = np.array(["".join(rng.choice(list("aabb .é日"), rng.integers(14))) for _ in range(60)], object)
    cases = [texts.reshape(-1, 2), np.array([["", ""]], object), np.array([["a" * 63, "." * 63]], object)]
    check_each(nodes, [{"x": x} for x in cases], 17, {"x": ["n", 2]}, dims={"n": (1, 30)})


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (tokenizer(), "one of the attributes"),
        (tokenizer(mincharnum=0, tokenexp="a"), "must be positive"),
        (spelt(f"{MS}.Tokenizer", "x", mark=0, mincharnum=1, tokenexp="a"), "'pad_value' is required"),
    ],
)
def test_bad_attributes(node, message):
    assert_refused(node, {"x": np.array(["a"], object)}, 17, message)
