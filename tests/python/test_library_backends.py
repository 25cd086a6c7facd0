"""Liger and FLA as installed, in the emulator, and the mapping onto FlashInfer against a mock of it."""

import importlib.util
import os
import shutil
from pathlib import Path

import pytest
from conftest import read_report

pytestmark = pytest.mark.skipif(importlib.util.find_spec("torch") is None, reason="needs torch")

# One shape throughout, as Triton compiles a kernel for each.
SHAPES = "rows=3 cols=40 b=1 h=1 t=5 hq=2 hk=2 d=16 v=50 e=4 k=2 c=16 w=4 dtype=bf16"


def needs(module):
    return pytest.mark.skipif(importlib.util.find_spec(module) is None, reason=f"needs {module}")


@pytest.fixture
def install(monkeypatch, program):
    """Returns the path of a module that takes the place of an installed one."""
    Path("site").mkdir()
    monkeypatch.setenv("PYTHONPATH", str(Path("site").resolve()), prepend=os.pathsep)
    return lambda module: Path("site", module + ".py")


@pytest.fixture
def mock_flashinfer(install):
    shutil.copy(Path(__file__).with_name("mock_flashinfer.py"), install("flashinfer"))


def kernels_that_pass(program, backend, *options):
    """Every kernel that the options select has to pass a case."""
    program("fuzz", "--backend", backend, "--device", "cpu", "--jobs", 1, "--json", "report.json", *options)
    ops = read_report()["ops"]
    passed = {(op, name): each["passed"] for op in ops for name, each in ops[op]["kernels"].items()}
    assert [kernel for kernel, count in passed.items() if count == 0] == []
    return len(passed)


@needs("liger_kernel")
def test_liger(program):
    where = SHAPES.replace("dtype=bf16", "rotary_dim=d")
    assert kernels_that_pass(program, "liger", "--cases", 6, "--where", where) >= 21
    assert "liger_kernel 0." in read_report()["versions"]


@needs("liger_kernel")
def test_a_gradient_whose_doubled_dy_overflows_is_not_compared(program):
    case = "activation_bwd rows=3 cols=2 kind=srelu dtype=bf16 values=special_runs:35039"
    program("run", "--backend", "liger", "--device", "cpu", "--kernel", "relu_squared", case)


@needs("fla")
def test_fla(program):
    where = f"{SHAPES} hv=2 dk=16 dv=16 decay=head"
    kernels = "layer_norm,swish,softmax,rotary,cross_entropy,chunk,chunk_simple_gla,recurrent_gated_delta"
    assert kernels_that_pass(program, "fla", "--cases", 2, "--where", where, "--kernel", kernels) >= 14


@pytest.mark.usefixtures("mock_flashinfer")
def test_flashinfer(program):
    assert kernels_that_pass(program, "flashinfer", "--cases", 12) >= 21
    assert "flashinfer mock" in read_report()["versions"]


@pytest.mark.usefixtures("mock_flashinfer")
@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ("softmax_fwd rows=2 cols=8 mask=causal", "mask=default"),
        ("filter_probs b=2 v=8 top_k.present=true min_p.present=true", "it takes no min_p"),
    ],
)
def test_an_option_that_a_library_lacks_is_declined(program, case, reason):
    assert reason in program("run", "--backend", "flashinfer", "--device", "cpu", case, status=2)


@pytest.mark.usefixtures("mock_flashinfer")
def test_flashinfer_needs_a_gpu(program, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    program("fuzz", "--backend", "flashinfer", status=77)


@pytest.mark.parametrize(
    ("backend", "module", "advice"),
    [
        ("deepgemm", "deep_gemm", "github.com/deepseek-ai/DeepGEMM"),
        ("liger", "liger_kernel", "pip install liger-kernel"),
        ("flashinfer", "flashinfer", "pip install flashinfer-python"),
        ("fla", "fla", "pip install fla-core"),
    ],
)
def test_a_missing_library_is_named(program, install, backend, module, advice):
    install("sitecustomize").write_text(f"import sys; sys.modules[{module!r}] = None")
    output = program("fuzz", "--backend", backend, status=2)
    assert f"cannot import {module}" in output and advice in output and "Traceback" not in output


def test_a_release_without_an_entry_point_is_named(program, install):
    install("liger_kernel").write_text("__version__ = '0.1'")
    assert "does not fit liger_kernel 0.1" in program("fuzz", "--backend", "liger", status=2)
