"""The mapping onto DeepGEMM's entry points, against a mock of them on the CPU."""

import importlib.util
import json
import os
import shutil
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(importlib.util.find_spec("torch") is None, reason="needs torch")


@pytest.fixture
def mocked(program, monkeypatch):
    Path("site").mkdir()
    shutil.copy(Path(__file__).with_name("mock_deep_gemm.py"), "site/deep_gemm.py")
    monkeypatch.setenv("PYTHONPATH", str(Path("site").resolve()), prepend=os.pathsep)
    return program


def test_every_kernel_maps_its_cases(mocked):
    mocked(
        "fuzz",
        "--backend",
        "deepgemm",
        "--device",
        "cpu",
        "--cases",
        30,
        "--jobs",
        1,
        "--json",
        "report.json",
    )
    report = json.loads(Path("report.json").read_text())
    passed = {
        (op, name): each["passed"]
        for op in report["ops"]
        for name, each in report["ops"][op]["kernels"].items()
    }
    assert len(passed) == 16 and [kernel for kernel, count in passed.items() if count == 0] == []
    assert "deep_gemm mock" in report["versions"]


def test_it_needs_a_gpu(mocked, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    mocked("fuzz", "--backend", "deepgemm", status=77)
