"""The operators on strings, and TfIdfVectorizer, against ONNX Runtime."""

import itertools

import numpy as np
import pytest

from node_lists import assert_refused, assert_status, check, check_each, integers, model_of, spelt
from onnx_strata.dialects.diagnostics import Status
from support import load


def texts(*values):
    return np.array(values, object)


def drawn(alphabet, count, longest):
    rng = np.random.default_rng(count)
    return texts(*("".join(rng.choice(list(alphabet), rng.integers(longest + 1))) for _ in range(count)))


def test_concat_broadcasts():
    feeds = {"a": drawn("aé ", 6, 5).reshape(2, 1, 3), "b": texts(["x"], [""]), "c": np.array("日本", object)}
    check(["StringConcat(a, b)", "StringConcat(c, a)", "StringConcat(c, c)"], feeds, 20, ("generic", "native"))


def test_a_string_past_its_bound_is_an_error():
    feeds = {"a": texts("abc", "")}
    session = load(model_of(["StringConcat(a, a)"], feeds, 20), max_string=6)
    assert session.run(None, feeds)[0].tolist() == ["abcabc", ""]
    assert_status(session, {"a": texts("", "abcd")}, Status.BOUND)


def test_split():
    options = [{}, {"maxsplit": 1}, {"delimiter": ","}, {"delimiter": "aa"}, {"delimiter": "é", "maxsplit": 2}]
    nodes = [f"y{n}, n{n} = {spelt('StringSplit', 'x', **each)}" for n, each in enumerate(options)]
    cases = [{"x": drawn("aaé,  ", 2 * rows, 9).reshape(rows, 2)} for rows in (30, 1, 4)]
    check_each(nodes, [*cases, {"x": texts(["", ""])}], 20, {"x": ["n", 2]}, dims={"n": (0, 30)})


def test_split_fills_a_whole_row():
    feeds = {"x": texts(",,,,,", "a b c")}
    nodes = ['y, n = StringSplit <delimiter = ","> (x)', "z, m = StringSplit (x)"]
    check_each(nodes, [feeds], 20, max_string=5)


def test_scalars_and_empty_tensors():
    feeds = {"one": np.array("a b", object), "none": np.empty((0, 2), object)}
    nodes = [f'RegexFullMatch <pattern = "a.*"> ({x})' for x in feeds] + ["StringConcat(one, none)"]
    check([*nodes, "y, n = StringSplit(one)", "z, m = StringSplit(none)"], feeds, 20)


def test_a_constant_past_the_bound_is_refused():
    assert_refused("y, n = StringSplit(words)", {}, 20, "constant string of 80 bytes", words=texts("a " * 40))


def test_constants_fold_to_what_c_gives():
    nodes = ["y, n = StringSplit(x)", 'StringNormalizer <case_change_action = "UPPER", locale = "C.UTF-8"> (x)']
    check([*nodes, 'RegexFullMatch <pattern = ".[a ]*"> (x)'], {}, 20, x=drawn("aé ", 12, 6))


def test_normalizer():
    nodes = [
        spelt("StringNormalizer", "x", case_change_action=action, is_case_sensitive=exact, locale="C.UTF-8", **stop)
        for action, exact, stop in [
            ("LOWER", 1, {}),
            ("UPPER", 1, {"stopwords": ["the", "Été"]}),
            ("NONE", 0, {"stopwords": ["the", "Été"]}),
            ("LOWER", 0, {"stopwords": ["THE"]}),
        ]
    ]
    cases = [texts(["The", "the", "éTÉ", "Été", "Привет", "日本", ""]), texts(["the", "the"]), texts(["A"])]
    check_each(nodes, [{"x": x} for x in cases], 10, {"x": [1, "n"]}, dims={"n": (1, 8)})


def test_a_change_of_case_that_changes_the_length():
    node = spelt("StringNormalizer", "x", case_change_action="LOWER", locale="C.UTF-8")
    session = check_each([node], [{"x": texts("\u023aab", "a\u212ab", "A\u212a")}], 10, max_string=5)
    assert_status(session, {"x": texts("", "\u023aabc", "")}, Status.BOUND)


PATTERNS = [
    *("", "a*", "(a|b)+1?", "a{2}.*", "(ab?){1,3}", "[^a]{2,}", "(a*)*b", "a+?b??", "(|a)(b|)", ".", "..", "(?s).*"),
    *(r"\w+", r"\W\D", r"\S*\s\S*", r"[\d\-a]+", "[]a]*", "[a-]+", "[[:upper:][:digit:]]+", "[[:^alpha:]]+"),
    *(r"\pL+", r"\p{Lu}.*", r"[\P{L}a]+", "(?i)aé.*", "(?i:a)a.*", "a(?i)a|b", "(?i)[^a]+", r"\x{e9}|\x61|\142"),
    *(r".*\ba\b.*", r".\B.", "^a.*$", r"(?ms).*^a$.*", r"\Aa*\z", r"\Q.\E.*", "(?P<name>a)b", "a{,2}", "[é-日]+"),
]


def test_regex_full_match():
    nodes = [spelt("RegexFullMatch", "x", pattern=pattern) for pattern in PATTERNS]
    x = np.concatenate([drawn("aaaAbb1 .-]\néÉ日😀", 1500, 4), drawn("ab", 60, 6), texts("a{,2}")])
    check(nodes, {"x": x}, 20)


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        (r"(a)\1", r"the escape \\1 is not supported"),
        ("a(?=b)", "RE2 has no syntax"),
        ("(a", "missing"),
        ("[b-a]", "runs backwards"),
        ("a{1001}", "more than 1000 times"),
        (r"\p{Greek}", "the class .* is not supported"),
        ("[ab]*a[ab]{14}", "limit of 10000 states"),
    ],
)
def test_patterns_that_are_refused(pattern, message):
    assert_refused(spelt("RegexFullMatch", "x", pattern=pattern), {"x": texts("a")}, 20, message)


def vectorizer(operand, mode="TF", lengths=(1, 3), skips=0, **changed):
    pool = [0, 2, 3, 0, 1, 2, 2, 3, 1, 0, 1, 2, 2, 2, 2]
    attributes = {"pool_strings": [*map(str, pool)]} if operand == "s" else {"pool_int64s": pool}
    attributes |= {"ngram_counts": [0, 3, 9], "ngram_indexes": [3, 0, 7, 1, 6, 2, 5, 4], "max_skip_count": skips}
    attributes |= {"min_gram_length": lengths[0], "max_gram_length": lengths[1], "mode": mode}
    return spelt("TfIdfVectorizer", operand, **attributes | changed)


def test_tf_idf():
    x, weights = integers(0, 5, 6, 14), [0.5 * n for n in range(1, 9)]
    nodes = [vectorizer("x", "TF", *each) for each in itertools.product([(1, 1), (1, 3), (2, 2), (2, 3)], (0, 2))]
    nodes += [vectorizer(name, mode, weights=weights) for name, mode in zip("sxv", ("TFIDF", "IDF", "TFIDF"))]
    nodes += [vectorizer("v", "IDF", skips=20)]
    check(nodes, {"x": x, "s": x.astype(str).astype(object), "v": x[0].astype(np.int32)}, 9)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (vectorizer("s", mode="BM25"), "mode is 'BM25'"),
        (vectorizer("s", ngram_counts=[0, 2, 9]), "whole 2-grams"),
        (vectorizer("s", ngram_indexes=[0]), "needs 8 ngram_indexes"),
        ("StringNormalizer(s)", r"must be \[C\] or \[1, C\]"),
    ],
)
def test_refusals(node, message):
    assert_refused(node, {"s": texts(["a"], ["b"])}, 10, message)
