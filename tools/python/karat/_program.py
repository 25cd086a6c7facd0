"""Finds and runs the karat program."""

import functools
import os
import sys
from pathlib import Path
from typing import NoReturn

from karat._errors import Error, NoGpuError

_CHECK_FAILED, _NO_GPU = 1, 77


@functools.cache
def install_root() -> Path:
    """The folder that holds bin/ and lib/: by $KARAT, else in a wheel, an installation or a checkout."""
    if chosen := os.environ.get("KARAT"):
        return Path(chosen).resolve().parents[1]
    package = Path(__file__).parent.resolve()
    for root in (package / "runtime", package / "../../../..", package / "../../../build"):
        if (root / "lib/libkarat_python.so").is_file():
            return root.resolve()
    raise Error(f"the karat program is missing beside {package}; build it, or set KARAT to its path")


def program() -> str:
    return str(install_root() / "bin" / "karat")


def raise_unless_ran(status: int, errors: str) -> None:
    if status in (0, _CHECK_FAILED):
        return
    message = errors.strip().removeprefix("karat: ") or f"the karat program ended with status {status}"
    raise NoGpuError(message) if status == _NO_GPU else Error(message)


def main() -> NoReturn:
    """The `karat` command. Python backends then run in this interpreter."""
    os.environ.setdefault("KARAT_PYTHON", sys.executable)
    os.execv(program(), ["karat", *sys.argv[1:]])
