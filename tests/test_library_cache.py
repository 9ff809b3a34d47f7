"""Loaded libraries are kept between runs, and never stand in for another's."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import onnx_strata
from onnx_strata.running.library_cache import LibraryCache
from support import parse

X = np.arange(4, dtype=np.float32)


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """Turns the cache on, in `tmp_path`. Returns a function that counts the libraries built so far."""
    compiler, log = tmp_path / "cc", tmp_path / "log"
    compiler.write_text(f'#!/bin/sh\necho "$@" >> "{log}"\nexec cc "$@"\n')
    compiler.chmod(0o700)
    monkeypatch.setenv("CC", str(compiler))
    monkeypatch.setenv("ONNX_STRATA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("ONNX_STRATA_CACHE_MB")
    return lambda: log.read_text().count("-shared")


def adding(addend, **options):
    return onnx_strata.compile(parse("(float[4] x) => (float[4] y) { y = Add(x, w) }", w=X * addend), **options)


def check(addend=1, cflags=(), **options):
    np.testing.assert_array_equal(adding(addend, **options).load(cflags).run(None, {"x": X})[0], X + X * addend)


def test_only_the_same_build_is_reused(builds, tmp_path, monkeypatch):
    header = tmp_path / "extra.h"
    included = ["-include", str(header)]
    changes = [
        check,
        lambda: check(2),
        lambda: check(1, weights="incbin"),
        lambda: check(2, weights="incbin"),
        lambda: check(cflags=["-O1"]),
        lambda: (header.write_text("#define EXTRA 1\n"), check(cflags=included)),
        lambda: (header.write_text("#define EXTRA 2\n"), check(cflags=included)),
        lambda: (monkeypatch.setenv("CFLAGS", "-fno-builtin"), check()),
        lambda: (os.utime(tmp_path / "cc", (1, 1)), check()),
    ]
    for count, change in enumerate(changes, 1):
        change()
        change()
        assert builds() == count


def test_a_damaged_entry_is_built_again(builds, tmp_path):
    check()
    (entry,) = tmp_path.glob("cache/*/*")
    entry.write_bytes(entry.read_bytes()[:2000])
    check()
    check()
    assert builds() == 2


def test_a_folder_that_others_can_write_is_not_used(builds, tmp_path):
    check()
    next(tmp_path.glob("cache/*")).chmod(0o777)
    check()
    assert builds() == 2


def test_it_can_be_turned_off_or_be_unusable(builds, tmp_path, monkeypatch):
    monkeypatch.setenv("ONNX_STRATA_CACHE_MB", "0")
    check()
    assert not (tmp_path / "cache").exists()
    monkeypatch.setenv("ONNX_STRATA_CACHE_MB", "1")
    (tmp_path / "cache").write_text("a file")
    check()
    assert builds() == 2


@pytest.mark.parametrize("variable", ["ONNX_STRATA_CACHE_MB", "CC", "CFLAGS"])
def test_a_malformed_variable_is_named(variable, monkeypatch):
    monkeypatch.setenv(variable, "'open")
    with pytest.raises(onnx_strata.CompileError, match=variable):
        check()


def test_the_entries_used_last_stay(tmp_path):
    cache = LibraryCache(tmp_path / "cache", 3500)
    for age, key in enumerate("abc"):
        cache.put(key, bytes(1000))
        os.utime(cache.folder / key, (age, age))
    assert cache.get("a") == bytes(1000)
    cache.put("d", bytes(1000))
    cache.put("huge", bytes(4000))
    assert sorted(os.listdir(cache.folder)) == ["a", "c", "d"]


def test_concurrent_users_get_a_whole_entry_or_none(tmp_path):
    cache = LibraryCache(tmp_path / "cache", 250_000)

    def use(n):
        content = bytes([n % 5]) * 100_000
        cache.put(str(n % 5), content)
        found = cache.get(str(n % 5))
        assert found in (None, content)
        return found

    with ThreadPoolExecutor(8) as pool:
        assert any(list(pool.map(use, range(400))))
    assert sum(file.stat().st_size for file in cache.folder.iterdir()) <= cache.limit


def test_cc_may_be_a_relative_path(builds, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CC", "./cc")
    check()
    assert builds() == 1


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [("CC", "true", "the C compiler failed"), ("CFLAGS", "-E", "cannot load the library")],
)
def test_a_compiler_that_builds_no_library(variable, value, message, monkeypatch):
    monkeypatch.setenv(variable, value)
    with pytest.raises(onnx_strata.CompileError, match=message):
        check()
