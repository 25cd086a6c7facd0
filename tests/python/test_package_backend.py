"""--backend FILE.py."""

import sys
from pathlib import Path

import pytest
from conftest import write_kernels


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


YIELDING = """
@karat.kernel("add", where="dtype=f32")
def in_steps(a, b):
    print("prepared")
    flat = a.ravel(), b.ravel()
    total = yield lambda: print("launched") or flat[0] + flat[1]
    return total.reshape(a.shape)

@karat.kernel("add", where="dtype=f32")
def no_function(a, b):
    yield a + b
"""


def test_a_benchmark_repeats_only_the_launch_that_a_kernel_yields(program):
    kernels = (*write_kernels(YIELDING)[:2], "--kernel", "in_steps")
    checked = program("run", *kernels, "add n=5 launch.replay=true")
    assert checked.count("prepared") == checked.count("launched") > 1
    timed = program("bench", *kernels, "--peer", "copy", "add n=5")
    assert timed.count("launched") > 2 * timed.count("prepared")


def test_a_kernel_has_to_yield_a_function(program):
    output = program("run", *write_kernels(YIELDING)[:2], "--kernel", "no_function", "add n=5", status=1)
    assert "must yield its launch as a function" in output
