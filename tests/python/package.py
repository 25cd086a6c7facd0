"""Imports the package from the checkout, and holds kernels that several tests use."""

import sys

import numpy as np
import pytest
from conftest import ROOT

sys.path.insert(0, str(ROOT / "tools/python"))
import karat
from karat._program import install_root

__all__ = ["add", "karat", "needs_golden_kernels", "only_failure", "softmax"]

needs_golden_kernels = pytest.mark.skipif(
    not (install_root() / "lib/libkarat_emulator.so").exists(), reason="built without a CUDA toolkit"
)


def add(a, b):
    return a + b


def softmax(x, scale):
    scores = x.astype(np.float32) * np.float32(scale)
    powers = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
    return (powers / powers.sum(-1, keepdims=True)).astype(x.dtype)


def only_failure(report, kind):
    assert not report.ok and {failure.kind for failure in report.failures} == {kind}, report
    return report.failures[0]
