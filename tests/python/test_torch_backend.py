"""PyTorch, on the CPU, raises no false alarm on any op."""

import importlib.util
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from few_values import few_valued_cases, store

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


def test_its_known_failures_keep_a_run_green_and_are_not_stale(program):
    entries = (ROOT / "fuzz/corpus/known/torch.txt").read_text().splitlines()
    lines = [entry.split(";")[0] for entry in entries if entry.endswith("device CPU")]
    Path("corpus").mkdir()
    Path("corpus/known.txt").write_text("".join(line + "\n" for line in lines))
    ops = verify(program, "--suite", "corpus", "--corpus", "corpus")["ops"]
    assert lines and all(ops[line.split()[0]]["known"] > 0 for line in lines)


def test_constant_and_two_valued_tensors_of_a_user_pass(program):
    Path("corpus").mkdir()
    cases = list(few_valued_cases(["constant", "two positive values"]))
    for index, (case, inputs) in enumerate(cases):
        store(case, inputs, f"corpus/{index}.h5")
    summary = verify(program, "--suite", "corpus", "--corpus", "corpus")["summary"]
    assert summary["passed"] + summary["known"] == len(cases)
