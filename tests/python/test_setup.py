"""Choosing a CUDA toolkit, and saying truthfully that a test file was skipped."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT


def write_program(path, output):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\necho '{output}'\n")
    path.chmod(0o755)
    return path


def write_nvcc(folder, version):
    return write_program(folder / "bin/nvcc", f"Cuda compilation tools, release {version}, V{version}.0")


@pytest.mark.parametrize(
    ("driver", "on_path", "in_home", "chosen", "series"),
    [
        ("13.0", "13.0", "12.8", "path", "13-0"),
        ("12.4", "13.0", "12.8", "home", "12-8"),
        ("13.1", "12.6", "12.10", "home", "13-0"),
        ("N/A", "13.0", "12.8", "path", "13-0"),
    ],
)
def test_the_toolkit_follows_the_driver(tmp_path, driver, on_path, in_home, chosen, series):
    write_program(tmp_path / "path/bin/nvidia-smi", f"| NVIDIA-SMI 550   CUDA Version: {driver} |")
    write_nvcc(tmp_path / "path", on_path)
    write_nvcc(tmp_path / "home", in_home)
    environment = {"PATH": f"{tmp_path}/path/bin:{os.environ['PATH']}", "CUDA_HOME": f"{tmp_path}/home"}

    def find(*arguments):
        return subprocess.check_output([ROOT / "scripts/find-nvcc", *arguments], env=environment, text=True)

    assert (find(), find("--series")) == (f"{tmp_path}/{chosen}/bin/nvcc\n", f"{series}\n")


@pytest.mark.skipif(shutil.which("cmake") is None, reason="needs cmake")
def test_an_older_nvcc_builds_no_kernels_and_says_so(tmp_path):
    script = (
        f'set(KARAT_KERNELS ON)\ninclude("{ROOT}/cmake/Cuda.cmake")\nmessage("kernels: ${{KARAT_HAVE_CUDA}}")'
    )
    (tmp_path / "try.cmake").write_text("cmake_minimum_required(VERSION 3.25)\n" + script)
    environment = os.environ | {"CUDACXX": str(write_nvcc(tmp_path, "12.6"))}
    command = "cmake", "-P", tmp_path / "try.cmake"
    text = subprocess.check_output(command, env=environment, stderr=subprocess.STDOUT, text=True)
    assert "CUDA 12.6" in " ".join(text.split()) and "kernels: OFF" in text


@pytest.mark.parametrize(
    ("source", "status"),
    [
        ("pytest.importorskip('torch')", 77),
        ("def test_it(): pytest.importorskip('torch')", 77),
        ("def test_it(): pytest.importorskip('torch')\ndef test_more(): pass", 0),
        ("import torch", 2),
    ],
)
def test_a_file_whose_tests_are_all_skipped_is_no_pass(tmp_path, source, status):
    here = Path(__file__).parent
    (tmp_path / "conftest.py").symlink_to(here / "conftest.py")
    (tmp_path / "test_it.py").write_text("import pytest\n" + source)
    environment = os.environ | {"PYTHONPATH": str(here / "without_torch")}
    assert (
        subprocess.run([sys.executable, "-m", "pytest"], cwd=tmp_path, env=environment).returncode == status
    )


@pytest.mark.parametrize("module", ["numpy", "torch"])
def test_a_task_names_the_package_that_python_lacks(program, monkeypatch, module):
    Path("sitecustomize.py").write_text(f"import sys; sys.modules[{module!r}] = None")
    monkeypatch.setenv("PYTHONPATH", os.getcwd())
    output = program("check", "solution.py", "--task", "problem.py", status=2)
    assert f"pip install {module}" in output and "KARAT_PYTHON" in output and "Traceback" not in output
