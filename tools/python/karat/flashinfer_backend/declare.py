from collections.abc import Callable
from typing import Any

from karat._errors import Unsupported
from karat._peers import library_kernel

HALVES = "dtype=f16,bf16"
HEAD_SIZES = "64,128,256,512"
ROUNDED = "fast_math,narrow_intermediates"


def kernel(op: str, name: str, where: str = "", allow: str = "fast_math") -> Callable[[Any], Any]:
    return library_kernel(op, name, where, allow)


def spare_the_gpu(is_aligned: bool, rows: int) -> None:
    """For a known failure that faults the device, after which a worker takes seconds to start again."""
    if not is_aligned and rows > 1:
        raise Unsupported("its loads would be misaligned, a known failure that is tried on single rows only")
