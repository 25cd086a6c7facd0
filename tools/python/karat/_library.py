"""The op declarations and the golden kernels, through the functions of tools/frameworks/api.cpp."""

import contextlib
import ctypes
import functools
import json
from collections.abc import Iterator
from ctypes import POINTER, c_char_p, c_int64, c_void_p
from pathlib import Path
from typing import Any

from karat import _abi
from karat._errors import Error, NoGpuError
from karat._program import install_root

_BACKEND = POINTER(_abi.Backend)
_PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "karat_version": (c_char_p,),
    "karat_last_error": (c_char_p,),
    "karat_describe_ops": (c_char_p,),
    "karat_bind": (c_char_p, c_char_p, c_char_p),
    "karat_plan_case": (c_char_p, _BACKEND, c_char_p),
    "karat_new_form": (c_void_p, _BACKEND, c_char_p, c_char_p),
    "karat_release_form": (None, c_void_p),
    "karat_prepare": (c_char_p, c_void_p, c_char_p),
    "karat_new_sizes": (c_void_p,),
    "karat_release_sizes": (None, c_void_p),
    "karat_resize": (c_void_p, c_void_p, c_void_p, c_void_p),
    "karat_check_contents": (c_int64, c_void_p, c_void_p, c_char_p),
    "karat_launch": (c_int64, c_char_p, c_char_p),
    "karat_xla_handler": (c_void_p, _BACKEND),
}


@functools.cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(install_root() / "lib" / "libkarat_frameworks.so"))
    for name, (result, *arguments) in _PROTOTYPES.items():
        getattr(loaded, name).restype, getattr(loaded, name).argtypes = result, arguments
    loaded.karat_launch.argtypes = None  # type: ignore[assignment] # bytes pass as they are, and sooner
    return loaded


def last_error() -> Error:
    return Error(library().karat_last_error().decode(errors="replace"))


def ask(function: str, *arguments: Any) -> Any:
    """Calls a function that answers in JSON."""
    text = getattr(library(), function)(
        *(each.encode() if isinstance(each, str) else each for each in arguments)
    )
    if text is None:
        raise last_error()
    return json.loads(text.decode())


def backend_file(on_gpu: bool) -> Path:
    return install_root() / "lib" / ("libkarat_cuda.so" if on_gpu else "libkarat_emulator.so")


@functools.cache
def backend(on_gpu: bool) -> Any:
    """A pointer to the golden kernels, for a GPU or in the emulator."""
    file = backend_file(on_gpu)
    if not file.exists():
        raise Error(f"this karat was built without the golden kernels, which need a CUDA toolkit: no {file}")
    get_backend = ctypes.CDLL(str(file)).karat_get_backend
    get_backend.restype = _BACKEND
    return get_backend()


@contextlib.contextmanager
def current_gpu(gpu: int | None) -> Iterator[None]:
    """Makes a GPU the one that kernels plan for. None, for the CPU, changes nothing."""
    if gpu is None:
        yield
        return
    _abi.call_driver("cuCtxPushCurrent_v2", _primary_context(gpu))
    try:
        yield
    finally:
        _abi.call_driver("cuCtxPopCurrent_v2", None)


@functools.cache
def _primary_context(gpu: int) -> c_void_p:
    if _abi.cuda_driver() is None:
        raise NoGpuError(f"device {gpu} is a GPU, and the NVIDIA driver finds none")
    count, context = ctypes.c_int(), c_void_p()
    _abi.call_driver("cuDeviceGetCount", ctypes.byref(count))
    if gpu >= count.value:
        raise Error(f"device must be below {count.value}, the number of GPUs, got {gpu}")
    _abi.call_driver("cuDevicePrimaryCtxRetain", ctypes.byref(context), gpu)
    return context
