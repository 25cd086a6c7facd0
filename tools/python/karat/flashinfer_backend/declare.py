from collections.abc import Callable
from typing import Any

from karat._peers import library_kernel

HALVES = "dtype=f16,bf16"
HEAD_SIZES = "64,128,256,512"


def kernel(op: str, name: str, where: str = "", allow: str = "fast_math") -> Callable[[Any], Any]:
    return library_kernel(op, name, where, allow)
