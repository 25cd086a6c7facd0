"""karat tells you whether a GPU kernel is right, and where it is wrong."""

from karat._checks import Options, fuzz, op, run, verify
from karat._errors import Error, NoGpuError, Unsupported
from karat._kernel import kernel
from karat._op import Op, Tensor
from karat._report import Failure, Report
from karat._tensors import assert_correct, reference

__all__ = [
    "Error",
    "Failure",
    "NoGpuError",
    "Op",
    "Options",
    "Report",
    "Tensor",
    "Unsupported",
    "assert_correct",
    "fuzz",
    "kernel",
    "op",
    "reference",
    "run",
    "verify",
]
