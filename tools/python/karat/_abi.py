"""ctypes mirrors of karat/backend.h and of the worker library's functions."""

import ctypes
import functools
from ctypes import CFUNCTYPE, POINTER, Structure, c_char_p, c_int, c_int32, c_int64, c_size_t, c_void_p

from karat._errors import Error
from karat._program import install_root

ABI_VERSION = 1
OK, UNSUPPORTED, ERROR = range(3)
DEVICE_CUDA, DEVICE_CPU = range(2)
SOCKET, MEMORY_FILE = 3, 4
_STUB_LIBRARY, _NO_DEVICE = 34, 100  # CUDA errors


class DLTensor(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int),
        ("device_id", c_int),
        ("ndim", c_int),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class Tensor(Structure):
    _fields_ = (("name", c_char_p), ("tensor", DLTensor))


class Param(Structure):
    _fields_ = (("name", c_char_p), ("text", c_char_p), ("integer", c_int64), ("real", ctypes.c_double))


class Call(Structure):
    _fields_ = (
        ("op", c_char_p),
        ("params", POINTER(Param)),
        ("num_params", c_int32),
        ("tensors", POINTER(Tensor)),
        ("num_tensors", c_int32),
        ("workspace", c_void_p),
        ("workspace_bytes", c_size_t),
        ("stream", c_void_p),
    )


class Message(Structure):
    _fields_ = (("text", ctypes.c_char * 512),)

    def say(self, text: str) -> None:
        """Keeps both ends of a text that is too long, as compilers put the cause last."""
        data = text.encode(errors="replace")
        if len(data) >= 512:
            data = (data[:200] + b" ... " + data[-300:]).decode(errors="ignore").encode()
        self.text = data


class Plan(Structure):
    _fields_ = (("workspace_bytes", c_size_t), ("allow", c_char_p), ("repeatable", c_int32))


RunFunction = CFUNCTYPE(c_int, c_void_p, POINTER(Call), POINTER(Message))
PlanFunction = CFUNCTYPE(c_int, c_void_p, POINTER(Call), POINTER(Plan), POINTER(Message))
AnnounceFunction = CFUNCTYPE(None, c_char_p, c_void_p, c_size_t)
CollectFunction = CFUNCTYPE(c_int, POINTER(Message), POINTER(Message))


class Kernel(Structure):
    _fields_ = (
        ("op", c_char_p),
        ("name", c_char_p),
        ("where", c_char_p),
        ("run", RunFunction),
        ("plan", PlanFunction),
        ("allow", c_char_p),
        ("overwrites", c_char_p),
        ("repeatable", c_int32),
        ("context", c_size_t),
    )


class Backend(Structure):
    _fields_ = (
        ("abi_version", ctypes.c_uint32),
        ("device", c_int),
        ("kernels", POINTER(Kernel)),
        ("num_kernels", c_int32),
        ("note", c_char_p),
        ("versions", c_char_p),
    )


class Hooks(Structure):
    _fields_ = (
        ("arguments", POINTER(c_char_p)),
        ("announce", AnnounceFunction),
        ("collect", CollectFunction),
    )


class Connection(Structure):
    _fields_ = (
        ("socket", c_int),
        ("memory_file", c_int),
        ("ordinal", c_int),
        ("files", c_char_p),
    )


@functools.cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(install_root() / "lib" / "libkarat_python.so"))
    loaded.karat_export.restype = c_void_p
    return loaded


def capsule(tensor: DLTensor) -> object:
    """A DLPack capsule that describes the same memory, which it does not own."""
    make = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, c_char_p, c_void_p)(
        ("PyCapsule_New", ctypes.pythonapi)
    )
    return make(library().karat_export(ctypes.byref(tensor)), b"dltensor", None)


@functools.cache
def _start_driver() -> tuple[ctypes.CDLL | None, int]:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None, _NO_DEVICE
    return driver, driver.cuInit(0)


def cuda_driver() -> ctypes.CDLL | None:
    """The NVIDIA driver, if it finds a GPU."""
    driver, status = _start_driver()
    return driver if status == 0 else None


def is_driver_broken() -> bool:
    return _start_driver()[1] not in (0, _STUB_LIBRARY, _NO_DEVICE)


def call_driver(name: str, *arguments: object) -> None:
    if status := getattr(cuda_driver(), name)(*arguments):
        raise Error(f"{name} failed with CUDA error {status}")
