"""DeepGEMM's Hopper kernels as a backend: `--backend deepgemm`. Importing this package declares them.

docs/deepgemm-backend.md lists the entry points, their domains and DeepGEMM's known failures.
"""

import deep_gemm

from karat.deepgemm_backend import logits, products

__all__ = ["logits", "products"]

# Otherwise DeepGEMM compiles a kernel for every n and k, which takes seconds.
deep_gemm.set_ignore_compile_dims(True)
