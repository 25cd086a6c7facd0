"""--backend FILE.py."""

import sys
from pathlib import Path

import pytest


@pytest.fixture
def with_kernels(program, monkeypatch):
    monkeypatch.setenv("KARAT_PYTHON", sys.executable)

    def run(source, *arguments, status):
        Path("kernels.py").write_text("import ctypes, karat\n" + source)
        return program(*arguments, "--backend", "kernels.py", status=status)

    return run


def test_a_crash_costs_one_case(with_kernels):
    source = """
@karat.kernel("add", where="n<=4")
def crashes_once(a, b, n, y):
    if n == 4:
        ctypes.string_at(8)
    y[...] = a + b
"""
    output = with_kernels(source, "fuzz", "--cases", 8, "--jobs", 1, "--where", "values=normal", status=1)
    assert "signal 11" in output and "'add n=4" in output
    assert "\n0 passed" not in output


def test_one_function_serves_as_several_kernels_and_where_frees_attributes(with_kernels):
    source = """
@karat.kernel("add", name="first", allow="fast_math")
@karat.kernel("add", name="second")
def add(a, b, **others):
    return a + b
"""
    output = with_kernels(source, "verify", "--cases", 5, "--jobs", 1, status=0)
    assert "add / first declares the allowance fast_math" in output
    assert "add / second: attributes never varied: dtype" in output
    assert "never varied" not in with_kernels(
        source, "fuzz", "--cases", 5, "--jobs", 1, "--where", "dtype=bf16", status=0
    )
    assert "add n=999" in with_kernels(source, "bench", "add n=999", status=0)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("undefined", "NameError: name 'undefined' is not defined (kernels.py, line 2"),
        ("def (", "SyntaxError"),
        ("", "declares no kernel"),
        ("karat.kernel('addd')(lambda a: a)", "did you mean 'add'"),
        ("@karat.kernel\ndef add(a): ...", "needs an op"),
    ],
)
def test_a_bad_file_names_its_fault(with_kernels, source, words):
    assert words in with_kernels(source, "fuzz", status=2)
