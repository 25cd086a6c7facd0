"""The Python processes that the karat program starts."""

import atexit
import contextlib
import importlib
import importlib.util
import io
import os
import socket
import sys
from pathlib import Path
from typing import Any

from karat import _abi
from karat._errors import Error, NoGpuError, describe
from karat._kernel import declared_kernels
from karat._own_op import Turns, declared_ops
from karat._peers import PEERS, import_peer
from karat._references import send, serve_references
from karat._triton import emulated_gpu
from karat._triton.versions import objection_to_installed
from karat._worker import Worker

_until_exit = contextlib.ExitStack()
atexit.register(_until_exit.close)  # while the modules that it has changed still exist


class _Console(io.FileIO):
    """A kernel's print must not fail its case because the pipe is closed or the log is full."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


def _import(source: str, device: str) -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if device == "cpu" or _abi.cuda_driver() is None:
        if objection_to_installed():
            os.environ.setdefault("TRITON_INTERPRET", "1")
        _until_exit.enter_context(emulated_gpu())
        os.environ["JAX_PLATFORMS"] = "cpu"
    if source in PEERS:
        return import_peer(source)
    file = Path(source)
    sys.argv = [source]
    sys.path.insert(0, str(file.parent))
    name = f"karat_user_{file.stem}" if file.stem in sys.modules or "." in file.stem else file.stem
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])


def _serve_kernels(source: str, device: str) -> None:
    try:
        _import(source, device)
        if not declared_kernels:
            raise Error("it declares no kernel; mark a function with @karat.kernel")
        worker = Worker(
            declared_kernels, device or ("0" if source in PEERS and PEERS[source].needs_gpu else "")
        )
    except BaseException as error:
        lacks_gpu = isinstance(error, NoGpuError)
        _abi.library().karat_refuse(_abi.SOCKET, lacks_gpu, describe(error).encode(errors="replace"))
        return
    worker.serve(_abi.SOCKET, _abi.MEMORY_FILE)


def _serve_ops(source: str, device: str) -> None:
    with socket.socket(fileno=_abi.SOCKET) as connection:
        try:
            _import(source, device)
        except (Exception, SystemExit) as error:
            return send(connection, {"error": describe(error)})
        serve_references(connection, declared_ops.values(), Turns())


def main(root: str, role: str, *arguments: str) -> None:
    os.environ["KARAT"] = f"{root}/bin/karat"
    if role == "tasks":
        sys.exit(importlib.import_module("karat.tasks").main(arguments))
    _abi.library().karat_become_worker()
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(_Console(file, "w", closefd=False), errors="backslashreplace", write_through=True)
        for file in (1, 2)
    )
    (_serve_ops if role == "ops" else _serve_kernels)(*arguments)
