"""karat.plan and karat.versions: what the golden kernels would do, and on what."""

import ctypes
import sys
from dataclasses import dataclass
from typing import Any

from karat import _abi
from karat._binding import Argument, bind
from karat._dtypes import dtype_name, is_torch
from karat._errors import Error
from karat._library import ask, backend, current_gpu, library

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76


@dataclass(frozen=True)
class Plan:
    """The golden kernel that takes a case. `declined` has the reasons of those that cannot, by name."""

    case: str
    kernel: str
    workspace_bytes: int
    allow: str
    repeatable: bool
    declined: dict[str, str]
    also_accept: list[str]


def _gpu_of(device: int | str | None) -> int | None:
    if device is None:
        return None if _abi.cuda_driver() is None else 0
    if device != "cpu" and not str(device).isdecimal():
        raise Error(f"device must be a GPU's number or cpu, got {device!r}")
    return None if device == "cpu" else int(device)


def _argument(name: str, array: Any) -> Argument:
    if not hasattr(array, "shape") or not hasattr(array, "dtype"):
        raise Error(f"{name} must be an array, got {type(array).__name__}")
    return Argument(name, dtype_name(array), tuple(array.shape), array.stride() if is_torch(array) else ())


def plan(case: str, /, *, device: int | str | None = None, **inputs: Any) -> Plan:
    """Says which golden kernel takes a case, on GPU 0 or else in the emulator, unless `device` chooses.

    Dims and dtypes that `case` leaves out come from `inputs`, whose elements are not read.
    """
    if inputs:
        case = bind(case, [_argument(name, each) for name, each in inputs.items() if each is not None]).case
    gpu = _gpu_of(device)
    with current_gpu(gpu):
        plans = ask("karat_plan_case", backend(gpu is not None), case)
    declined = dict(plans["declined"])
    if not plans["accepted"]:
        raise Error(f"no kernel takes {case!r}: {declined}")
    first, *others = plans["accepted"]
    return Plan(
        case=plans["case"], **first, declined=declined, also_accept=[each["kernel"] for each in others]
    )


def _driver_number(function: str, *arguments: int) -> int:
    number = ctypes.c_int()
    _abi.call_driver(function, ctypes.byref(number), *arguments)
    return number.value


def versions(device: int | str | None = None) -> dict[str, str]:
    """Of karat, of the toolkit that built its kernels, of the driver and GPU, and of imported frameworks."""
    gpu = _gpu_of(device)
    found = {"karat": library().karat_version().decode(), "device": "cpu"}
    try:
        found["cuda_toolkit"] = backend(gpu is not None)[0].versions.decode().split()[-1]
    except Error:
        found["cuda_toolkit"] = "none"
    if gpu is not None:
        name = ctypes.create_string_buffer(256)
        with current_gpu(gpu):
            _abi.call_driver("cuDeviceGetName", name, len(name), gpu)
        capability = (
            _driver_number("cuDeviceGetAttribute", each, gpu)
            for each in (_CAPABILITY_MAJOR, _CAPABILITY_MINOR)
        )
        driver = _driver_number("cuDriverGetVersion")
        found["device"] = name.value.decode()
        found["compute_capability"] = ".".join(map(str, capability))
        found["cuda_driver"] = f"{driver // 1000}.{driver % 1000 // 10}"
    frameworks = (name for name in ("numpy", "torch", "triton", "jax") if name in sys.modules)
    return found | {name: str(sys.modules[name].__version__) for name in frameworks}
