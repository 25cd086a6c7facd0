"""Liger's Triton kernels as a backend: `--backend liger`. Importing this package declares them.

docs/library-backends.md lists the entry points, their domains and Liger's known failures. Every kernel has
the allowance `fast_math`, since Triton's division and exp are approximate.
"""

from karat.liger_backend import activation, loss, moe, norm, rope

__all__ = ["activation", "loss", "moe", "norm", "rope"]
