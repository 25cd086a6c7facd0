"""Flash Linear Attention's kernels as a backend: `--backend fla`. Importing this package declares them.

docs/library-backends.md lists the entry points, their domains and FLA's known failures. Every kernel that
divides or takes an exp has the allowance `fast_math`, since Triton's are approximate.
"""

from karat.fla_backend import attention, norm, recurrent, rows

__all__ = ["attention", "norm", "recurrent", "rows"]
