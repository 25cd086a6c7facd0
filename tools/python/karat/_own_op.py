"""What the karat program asks of an op that is written in Python, whether by `karat.op` or `karat.check`."""

import abc
import contextlib
import threading
import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from karat._dtypes import Array
from karat._rule import Rule

Scalar = bool | int | float | str
Params = Mapping[str, Scalar]
Arrays = dict[str, Array]

# A turn that lasts longer may be that of a hung kernel, and is not waited for.
_PATIENCE_SECONDS = 10


@dataclass(frozen=True)
class Case:
    """`values` and `seed` are the value class of the case, or of the input in question."""

    params: Params
    values: str
    seed: int


class OwnOp(abc.ABC):
    """Arrays are NumPy's, in the dtypes that the kernel has. Unsupported means that there is no such case."""

    name: str
    where: str

    @property
    def in_place(self) -> dict[str, str]:
        """For each input that the op updates, the name that the result has in cases and reports."""
        return {}

    @property
    def masks(self) -> Collection[str]:
        """The tensors that the program holds as u8, and a kernel gets as bool."""
        return ()

    @abc.abstractmethod
    def declaration(self) -> dict[str, Any]:
        """As tools/runner/python_ops.cpp reads it.

        Unless it `has_plain_shapes`, `tensors` is asked for each case.
        """

    @abc.abstractmethod
    def tensors(self, params: Params) -> list[dict[str, Any]]: ...

    @abc.abstractmethod
    def make(self, case: Case, name: str, drawn: Array, earlier: Arrays, key: int) -> Array:
        """An input that `is_made`.

        `drawn` has the elements of its value class, and `key` seeds any others.
        """

    @abc.abstractmethod
    def rule(self, case: Case, inputs: Arrays, shapes: Mapping[str, tuple[int, ...]]) -> Rule:
        """For the outputs that have these shapes."""

    def judge(self, case: Case, inputs: Arrays, outputs: Arrays) -> str:
        """What is wrong with the outputs that are `is_judged`."""
        return ""

    def find_stray_change(self, case: Case, inputs: Arrays, outputs: Arrays) -> str:
        """Names an element of an updated input that has changed, though the op leaves it alone."""
        return ""

    def propose(self, seed: int, attempt: int) -> list[int]:
        """For an op that `is_example`: its dims."""
        raise NotImplementedError

    def admit(self, case: Case, inputs: Arrays) -> None:
        """For the same: raises Unsupported unless the reference takes these inputs."""
        raise NotImplementedError


class Turns:
    """Keeps one session's kernel and reference apart, as either may change a framework's global settings."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._taken_at = 0.0

    @contextlib.contextmanager
    def taking(self) -> Iterator[None]:
        has_turn = self._lock.acquire(
            timeout=max(self._taken_at + _PATIENCE_SECONDS - time.monotonic(), 0.001)
        )
        if has_turn:
            self._taken_at = time.monotonic()
        try:
            yield
        finally:
            if has_turn:
                self._lock.release()


declared_ops: dict[str, OwnOp] = {}
