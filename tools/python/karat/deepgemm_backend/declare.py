from collections.abc import Callable
from typing import Any

import karat

Mapping = Callable[..., Any]


def kernel(op: str, name: str, where: str, allow: str | Mapping = "") -> Callable[[Mapping], Mapping]:
    """TMA wants every base and pitch in multiples of 16 bytes."""
    return karat.kernel(op, name=name, where=f"align=16 {where}", allow=allow, arrays="torch", vary_all=True)
