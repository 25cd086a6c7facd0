"""karat tells you whether a GPU kernel is right, and where it is wrong."""

from karat._errors import Error, NoGpuError, Unsupported
from karat._kernel import kernel

__all__ = ["Error", "NoGpuError", "Unsupported", "kernel"]
