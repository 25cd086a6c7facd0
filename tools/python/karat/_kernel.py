"""The declaration of a Python function as a kernel."""

import abc
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, get_args

from karat._errors import Error
from karat._op import Arrays
from karat._own_op import OwnOp, declared_ops
from karat._signature import ByName, comma_list, name_of

Names = str | Iterable[str]
Function = TypeVar("Function", bound=Callable[..., Any])
Steps = Generator[Callable[[], Any], Any, Any]


class Paused:
    """A kernel that has prepared its launch and yielded it."""

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        launch = next(steps, None)
        if not callable(launch):
            raise Error(f"a kernel that yields must yield its launch as a function, got {launch!r}")
        self.launch = launch

    def resume(self, launched: Any) -> Any:
        """Hands it what the launch returned, and returns its result."""
        try:
            self._steps.send(launched)
        except StopIteration as stop:
            return stop.value
        raise Error("a kernel may yield only once")


class TakesBuffers(abc.ABC):
    """A kernel that is given all of a case's buffers, and returns its outputs by name."""

    @abc.abstractmethod
    def __call__(self, *, params: Any = None, inputs: Any = None, outputs: Any = None) -> dict[str, Any]: ...


@dataclass(frozen=True)
class Kernel:
    op: str | OwnOp
    function: Callable[..., Any]
    name: str
    where: str = ""
    allow: str | Callable[..., Names] = ""
    overwrites: str = ""
    arrays: Arrays = "numpy"
    repeatable: bool = False
    vary_all: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.op, str | OwnOp):
            raise Error(f"a kernel needs an op's name or the result of karat.op, got {self.op!r}")
        if self.arrays not in get_args(Arrays):
            raise Error(f"{self.name}: arrays must be numpy, torch or jax, got {self.arrays!r}")

    @property
    def op_name(self) -> str:
        return self.op if isinstance(self.op, str) else self.op.name

    @property
    def own_op(self) -> OwnOp | None:
        return self.op if isinstance(self.op, OwnOp) else declared_ops.get(self.op)

    @property
    def in_place(self) -> dict[str, str]:
        return self.own_op.in_place if self.own_op else {}

    def domain(self) -> str:
        return f"{self.own_op.where} {self.where}" if self.own_op else self.where

    def arguments(self) -> str:
        """In the form that the worker's PythonHooks describes."""
        takes = ByName(self.function)
        names = [name if name in takes.required else name + "=" for name in takes.declared]
        return ",".join(["()", *names, *["**"] * takes.takes_any, *["*"] * self.vary_all])


declared_kernels: list[Kernel] = []


def kernel(
    op: str | OwnOp,
    *,
    where: str = "",
    allow: Names | Callable[..., Names] = "",
    overwrites: Names = "",
    arrays: Arrays = "numpy",
    name: str | None = None,
    repeatable: bool = False,
    vary_all: bool = False,
    stream: Literal["given", "default"] = "given",
) -> Callable[[Function], Function]:
    """Declares a function as a kernel of `op`, for `--backend FILE.py` and for `karat.fuzz`.

    The function is returned as it is, so it may be declared several times.

    where: its domain. Unless this says more, tensors are dense, 16-byte aligned and non-empty.
    allow: its allowances, or a function that takes dims and attributes by name and returns those of one case.
    overwrites: the inputs that it may destroy.
    arrays: the kind of array that it takes.
    name: for reports and `--kernel`; by default the function's.
    repeatable: whether the same inputs always give the same bits, which is then checked.
    vary_all: vary even the attributes that it does not declare, as for a function that takes `**kwargs`.
    stream: "default" if it launches on the default stream, whichever is current.
    """
    if stream not in ("given", "default"):
        raise Error(f"a kernel's stream must be given or default, got {stream!r}")
    if callable(op):
        raise Error('karat.kernel needs an op, as in @karat.kernel("softmax_fwd")')

    def declare(function: Function) -> Function:
        declared_kernels.append(
            Kernel(
                op=op,
                function=function,
                name=name or name_of(function),
                where=where if stream == "given" else f"{where} stream=default".strip(),
                allow=allow if callable(allow) else comma_list(allow),
                overwrites=comma_list(overwrites),
                arrays=arrays,
                repeatable=repeatable,
                vary_all=vary_all,
            )
        )
        return function

    return declare
