"""Other projects' libraries as backends: which there are, and how their kernels are declared."""

import importlib
import importlib.metadata
import inspect
import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from karat._binding import declarations
from karat._compilers import tuned_if_large
from karat._errors import Error, Unsupported
from karat._kernel import Names, Paused, Steps, kernel
from karat._signature import ByName

Mapping = TypeVar("Mapping", bound=Callable[..., Any])


class Peer(NamedTuple):
    module: str
    how_to_get: str
    needs_gpu: bool = False


PEERS = {
    "torch": Peer("torch", "pip install torch"),
    "deepgemm": Peer("deep_gemm", "build it from github.com/deepseek-ai/DeepGEMM", needs_gpu=True),
    "liger": Peer("liger_kernel", "pip install liger-kernel"),
    "flashinfer": Peer("flashinfer", "pip install flashinfer-python", needs_gpu=True),
    "fla": Peer("fla", "pip install fla-core torch triton"),
}


# The terms for attributes that a mapping does not name, where they are not `NAME=default`.
FREE = {"dtype": "dtype=f32,f16,bf16", "align": "attr.align=default"}


def import_peer(name: str) -> None:
    """Declares the kernels of `--backend name`."""
    module = PEERS[name].module
    try:
        importlib.import_module(module)
    except ImportError as error:
        raise Error(
            f"{sys.executable} cannot import {module} ({error}); {PEERS[name].how_to_get}, or set "
            "KARAT_PYTHON to a Python that has it"
        ) from None
    try:
        importlib.import_module(f"karat.{name}_backend")
    except (ImportError, AttributeError) as error:
        raise Error(f"it does not fit {module} {version_of(module)} as installed: {error}") from None


def version_of(module: str) -> str:
    """Of an imported module. Without `__version__`, its package has to have the same name."""
    try:
        return str(getattr(sys.modules[module], "__version__", "") or importlib.metadata.version(module))
    except importlib.metadata.PackageNotFoundError:
        return "of unknown version"


def in_one_step(launch: Callable[[], Any]) -> Steps:
    return (yield launch)


def library_kernel(op: str, name: str, where: str = "", allow: Names = "") -> Callable[[Mapping], Mapping]:
    """Declares a mapping from an op's arguments to a library's call.

    Its domain has only the attributes and optional inputs that it or `where` names, and any `dtype`. So it
    declines an option that it does not know, also in a case that is spelled out.
    """

    def declare(mapping: Mapping) -> Mapping:
        declared, takes = declarations()[op], ByName(mapping)
        bounded = set(re.findall(r"(?:^| )(\w+)[=!<>%]", where))
        terms = [where] + [
            FREE.get(each, f"{each}=default")
            for each, kind in declared.params.items()
            if kind != "dim" and "." not in each and each not in {*bounded, *takes.declared}
        ]
        foreign = set(declared.inputs) - declared.always - set(takes.declared)

        def run(**arguments: Any) -> Steps:
            if unknown := sorted(foreign & arguments.keys()):
                raise Unsupported(f"it takes no {unknown[0]}")
            elements = max(each.numel() for each in arguments.values() if hasattr(each, "numel"))
            if inspect.isgeneratorfunction(mapping):
                steps = Paused(takes(arguments))
            else:
                steps = Paused(in_one_step(lambda: takes(arguments)))

            def launch() -> Any:
                with tuned_if_large(elements):
                    return steps.launch()

            return steps.resume((yield launch))

        parameters = list(inspect.signature(mapping).parameters.values())
        parameters += [inspect.Parameter("others", inspect.Parameter.VAR_KEYWORD)] * bool(foreign)
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        kernel(op, name=name, where=" ".join(terms), allow=allow, arrays="torch")(run)
        return mapping

    return declare


def updated(before: Any, after: Any) -> Any:
    """For a library that works in place: the output `after`, holding the input `before`."""
    return after if after.data_ptr() == before.data_ptr() else after.copy_(before)
