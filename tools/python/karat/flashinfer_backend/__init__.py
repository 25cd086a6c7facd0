"""FlashInfer's kernels as a backend: `--backend flashinfer`. Importing this package declares them.

docs/library-backends.md lists the entry points, their domains and FlashInfer's known failures. Every kernel
that computes has the allowance `fast_math`, since FlashInfer is compiled with `-use_fast_math`.
"""

from karat.flashinfer_backend import attention, cache, gemm, rope, rows, selection

__all__ = ["attention", "cache", "gemm", "rope", "rows", "selection"]
