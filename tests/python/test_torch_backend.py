"""PyTorch, on the CPU, raises no false alarm on any op."""

import importlib.util
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]

pytestmark = pytest.mark.skipif(importlib.util.find_spec("torch") is None, reason="needs torch")


def verify(program, *options):
    program("verify", "--backend", "torch", "--device", "cpu", "--jobs", 1, "--json", "report.json", *options)
    return json.loads(Path("report.json").read_text())


def inexpressible_ops():
    code = "from karat.torch_backend import INEXPRESSIBLE; print(*INEXPRESSIBLE)"
    output = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT / "tools/python", text=True)
    return set(output.split())


def test_every_op_passes_or_is_listed_as_inexpressible(program):
    catalogue = set(re.findall(r"^(\w+): .*\n  dims ", program("list"), re.MULTILINE))
    passed = {op for op, counts in verify(program, "--cases", 25)["ops"].items() if counts["passed"] > 0}
    assert "gemm" in catalogue
    assert passed == catalogue - inexpressible_ops()


def test_the_known_failures_in_the_docs_still_fail_and_keep_a_run_green(program):
    page = (ROOT / "docs/torch-backend.md").read_text()
    lines = re.findall(r"^\| CPU \| `(\w+)` \| `([^`]+)` \|", page, re.MULTILINE)
    assert lines
    Path("corpus").mkdir()
    Path("corpus/known.txt").write_text("".join(line + "\n" for _, line in lines))
    ops = verify(program, "--suite", "corpus", "--corpus", "corpus")["ops"]
    for kernel, line in lines:
        assert ops[line.split()[0]]["kernels"][kernel]["known"] > 0
