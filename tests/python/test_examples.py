"""The Python examples do what their READMEs say."""

import importlib.util
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


def needs(package):
    return pytest.mark.skipif(importlib.util.find_spec(package) is None, reason=f"needs {package}")


def check(program, command, example, *options, status):
    backend = ["--backend", EXAMPLES / example, "--device", "cpu", "--jobs", 1]
    program(command, *backend, "--json", "report.json", *options, status=status)
    return json.loads(Path("report.json").read_text())


@needs("triton")
def test_the_triton_bug_is_found_and_shrunk_and_its_fix_passes(program):
    options = ["--kernel", "unmasked_variance,fixed", "--where", "rows<=8", "--cases", 20]
    report = check(program, "fuzz", "triton/layernorm.py", *options, status=1)
    assert report["ops"]["layernorm_fwd"]["kernels"]["fixed"]["passed"] == 20
    first = report["failures"][0]
    assert (first["kernel"], first["kind"]) == ("unmasked_variance", "wrong_value")
    assert first["case"].startswith("layernorm_fwd rows=1 cols=3 ")


@needs("triton")
def test_a_triton_kernel_that_faults_costs_one_case(program):
    options = ["--kernel", "narrow_offsets,fixed", "--suite", "corpus", "--corpus", EXAMPLES / "triton"]
    report = check(program, "verify", "triton/layernorm.py", *options, status=1)
    (failure,) = report["failures"]
    assert failure["kernel"] == "narrow_offsets" and failure["kind"] in ("crash", "out_of_bounds")
    kernels = report["ops"]["layernorm_fwd"]["kernels"]
    assert (kernels["narrow_offsets"]["passed"], kernels["fixed"]["passed"]) == (2, 3)


@needs("jax")
def test_the_pallas_kernel_passes(program):
    report = check(program, "fuzz", "pallas/rmsnorm.py", "--where", "rows<=64", "--cases", 10, status=0)
    assert report["summary"]["passed"] == 10


def test_the_nan_is_traced_as_the_readme_shows(program):
    readme = (EXAMPLES / "trace_nan/README.md").read_text()
    (_, dumped), *steps = re.findall(r"^\$ (.*)\n((?:[^$`].*\n)*)", readme, re.MULTILINE)
    assert subprocess.check_output([sys.executable, EXAMPLES / "trace_nan/dump.py"], text=True) == dumped
    assert len(steps) == 3
    for command, shown in steps:
        printed = program(*shlex.split(command)[1:], status=1 if shown.startswith("FAIL") else 0)
        assert set(shown.splitlines()) <= set(printed.splitlines())
