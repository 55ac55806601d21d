import importlib
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tapwise.backends.cpu import isa, simd
from tapwise.backends.cpu.launch import Constant
from tapwise.backends.cpu.runtime import cache, compiler, sources
from tests.cpu.kernels import prepare, run


@simd.routine
def _set(task, worker, out, VALUE):
    out[0] = VALUE


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TAPWISE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compiles(folder, monkeypatch):
    """Runs a kernel as a new process would, checks its result, and says whether it had to be compiled."""
    optimised, calls = compiler.optimised, []
    monkeypatch.setattr(compiler, "optimised", lambda *arguments: calls.append(1) or optimised(*arguments))

    def attempt(kernel=_set, value=7, expected=None):
        monkeypatch.setattr(compiler, "_addresses", {})
        calls.clear()
        out = np.zeros(1, np.int64)
        run(kernel, out=out, VALUE=Constant(value))
        assert out[0] == (expected or value)
        return bool(calls)

    return attempt


def test_scheduling_compiles_nothing(folder):
    prepare(_set, out=np.zeros(1, np.int64), VALUE=Constant(1234))
    assert not folder.exists()


def test_each_specialisation_is_compiled_once(compiles):
    assert [compiles(value=value) for value in (1, 2, 1, 2)] == [True, True, False, False]


@pytest.mark.parametrize(
    "damage", [lambda entry: b"", lambda entry: entry[:-9], lambda entry: entry[:99] + entry[:98:-1]]
)
def test_a_damaged_entry_is_replaced(compiles, folder, damage):
    assert compiles()
    (entry,) = folder.glob("*/*")
    entry.write_bytes(damage(entry.read_bytes()))
    assert compiles() and not compiles()


def test_a_folder_that_cannot_be_made_costs_only_persistence(compiles, folder):
    folder.write_text("a file is in the way")
    assert compiles() and compiles()


def test_a_read_only_folder_is_still_read(compiles, folder, monkeypatch):
    def refuse(*paths):
        raise PermissionError

    assert compiles()
    monkeypatch.setattr(os, "replace", refuse)  # permissions would not stop root
    assert not compiles() and compiles(value=8) and compiles(value=8)
    assert len(list(folder.glob("*/*"))) == 1


def test_readers_never_see_part_of_an_entry(folder):
    versions = [bytes([number]) * 100_000 for number in range(4)]

    def write_and_read(code):
        cache.write("key", code)
        return cache.read("key")

    with ThreadPoolExecutor(4) as writers:
        assert set(writers.map(write_and_read, versions * 20)) <= set(versions)


def test_another_compiler_or_processor_is_a_miss(compiles, monkeypatch):
    assert compiles()
    monkeypatch.setattr("llvmlite.__version__", "0.0")
    assert compiles()
    other = isa.host()._replace(name="generic")
    monkeypatch.setattr(isa, "host", lambda: other)
    assert compiles()


KERNEL = """
from tapwise.backends.cpu import simd
from tapwise.backends.cpu.trial_helper import shifted

@simd.routine
def kernel(task, worker, out, VALUE):
    out[0] = shifted(VALUE)
"""
HELPER = """
from tapwise.backends.cpu import simd
from tapwise.backends.cpu.trial_constant import SHIFT

@simd.routine
def shifted(value):
    return value + SHIFT
"""


def test_an_edit_two_imports_away_is_a_miss(compiles, tmp_path, monkeypatch):
    package = sys.modules["tapwise.backends.cpu"]
    monkeypatch.setattr(package, "__path__", [*package.__path__, str(tmp_path)])

    def install(shift):
        for name, text in {"constant": f"SHIFT = {shift}\n", "helper": HELPER, "kernel": KERNEL}.items():
            (tmp_path / f"trial_{name}.py").write_text(text)
            sys.modules.pop(f"{package.__name__}.trial_{name}", None)
        sources.fingerprint.cache_clear()
        sources._read.cache_clear()
        importlib.invalidate_caches()
        return importlib.import_module(f"{package.__name__}.trial_kernel").kernel

    assert compiles(install(1), expected=8)
    assert compiles(install(10), expected=17)
    assert not compiles(install(1), expected=8)
