"""Shows the worker's buffers to a function as NumPy, PyTorch or JAX arrays, and stores its results."""

import contextlib
import ctypes
import importlib
import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from karat import _abi
from karat._dtypes import Array, dtype_name, is_torch, numpy_dtype, to_numpy, torch_bits
from karat._errors import Error, Unsupported

_UINT, _E2M1 = 1, 17
_FAMILIES = {0: "int", _UINT: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_FP8 = {10: "float8_e4m3fn", 12: "float8_e5m2", 14: "float8_e8m0fnu"}


class Buffer:
    """One tensor of a call. An e2m1 tensor is seen as the bytes that each hold two elements."""

    def __init__(self, named: _abi.Tensor) -> None:
        self.name: str = named.name.decode()
        self._tensor = tensor = _abi.DLTensor.from_buffer_copy(named.tensor)
        self.address: int = tensor.data
        self.shape: tuple[int, ...] = tuple(tensor.shape[: tensor.ndim])
        self.strides: tuple[int, ...] = tuple(tensor.strides[: tensor.ndim])
        if tensor.code == _E2M1:
            tensor.code, tensor.bits = _UINT, 8
            self.shape = (*self.shape[:-1], (self.shape[-1] + 1) // 2)
            self.strides = (*(stride // 2 for stride in self.strides[:-1]), 1)
        self.dtype: str = _FP8.get(tensor.code) or f"{_FAMILIES[tensor.code]}{tensor.bits}"
        self.item_bytes: int = tensor.bits // 8
        self.size = math.prod(self.shape)

    def is_dense(self) -> bool:
        return all(
            extent == 1 or self.strides[axis] == math.prod(self.shape[axis + 1 :])
            for axis, extent in enumerate(self.shape)
        )

    def on_host(self) -> Array:
        dtype = numpy_dtype(self.dtype)
        if self.size == 0:
            return np.empty(self.shape, dtype)
        span = 1 + sum((extent - 1) * stride for extent, stride in zip(self.shape, self.strides, strict=True))
        memory: Any = (ctypes.c_char * (span * self.item_bytes)).from_address(self.address)
        return np.ndarray(
            self.shape, dtype, memory, strides=[each * self.item_bytes for each in self.strides]
        )

    def __dlpack__(self, **_: Any) -> object:
        axes = ctypes.c_int64 * len(self.shape)
        self._tensor.shape, self._tensor.strides = axes(*self.shape), axes(*self.strides)
        return _abi.capsule(self._tensor)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._tensor.device_type, self._tensor.device_id

    def as_bytes(self) -> "Buffer":
        """Has FP8 cross DLPack as bytes, for releases of PyTorch that lack its type codes."""
        if self._tensor.code in _FP8:
            self._tensor.code = _UINT
        return self


@dataclass
class Framework:
    """NumPy, and what the other two share with it. `gpu` is a GPU's number, or None for the CPU."""

    module: Any
    gpu: int | None = None

    def sees_gpu(self) -> bool:
        return False

    def calling(
        self, stream: int | None, buffers: Iterable[Buffer]
    ) -> contextlib.AbstractContextManager[Any]:
        """What surrounds a call. Generated inputs overflow on purpose, so NumPy need not warn."""
        return np.errstate(all="ignore")

    def input(self, buffer: Buffer) -> Any:
        return buffer.on_host()

    def output(self, buffer: Buffer) -> Any:
        return self.input(buffer)

    def wide(self) -> contextlib.AbstractContextManager[Any]:
        """Lets the framework compute in 64 bits."""
        return contextlib.nullcontext()

    def from_numpy(self, array: Array) -> Any:
        return array

    def finish(self, result: Any) -> None:
        """Makes sure that the work is done or on the call's stream."""

    def recover(self) -> None:
        """Keeps a call that has raised from failing the next."""

    def store(self, buffer: Buffer, result: Any) -> None:
        if not hasattr(result, "dtype") or not hasattr(result, "shape"):
            raise Error(f"{buffer.name} must be an array, got {type(result).__name__}")
        wanted, found = "cpu" if self.gpu is None else f"cuda:{self.gpu}", _device_of(result)
        if found != wanted:
            raise Error(f"{buffer.name} must be on the device {wanted}, got {found}")
        shape = tuple(result.shape)
        if shape != buffer.shape and not (shape == () and buffer.size == 1):
            raise Error(f"{buffer.name} must have the shape {buffer.shape}, got {shape}")
        if dtype_name(result) != buffer.dtype:
            raise Error(f"{buffer.name} must have the dtype {buffer.dtype}, got {dtype_name(result)}")
        if self.gpu is None:
            np.copyto(buffer.on_host(), to_numpy(result))
        elif buffer.size > 0:
            self._store_on_gpu(buffer, result)

    def _store_on_gpu(self, buffer: Buffer, result: Any) -> None:
        raise NotImplementedError


def _device_of(array: Any) -> str:
    if is_torch(array):
        return str(array.device)
    if not hasattr(array, "devices"):
        return "cpu"
    return ", ".join("cpu" if each.platform == "cpu" else f"cuda:{each.id}" for each in array.devices())


class Torch(Framework):
    def sees_gpu(self) -> bool:
        return bool(self.module.cuda.is_available())

    def calling(
        self, stream: int | None, buffers: Iterable[Buffer]
    ) -> contextlib.AbstractContextManager[Any]:
        # The stream stays current in the worker's thread, so that results are stored on it too.
        if self.gpu is not None:
            cuda = self.module.cuda
            cuda.set_device(self.gpu)
            cuda.set_stream(
                cuda.ExternalStream(stream, device=self.gpu) if stream else cuda.default_stream(self.gpu)
            )
        return super().calling(stream, buffers)

    def recover(self) -> None:
        # The CUDA runtime remembers a refused launch until it is asked, as PyTorch does after its next.
        if self.gpu is not None:
            with contextlib.suppress(OSError):
                major = str(self.module.version.cuda).partition(".")[0]
                ctypes.CDLL(f"libcudart.so.{major}", os.RTLD_NOLOAD).cudaGetLastError()

    def input(self, buffer: Buffer) -> Any:
        dtype = getattr(self.module, buffer.dtype)
        if buffer.size == 0:
            return self.module.empty(
                buffer.shape, dtype=dtype, device="cpu" if self.gpu is None else self.gpu
            )
        tensor = self.module.from_dlpack(buffer.as_bytes().__dlpack__())
        return tensor if tensor.dtype == dtype else tensor.view(dtype)

    def from_numpy(self, array: Array) -> Any:
        return self.module.from_numpy(array)

    def _store_on_gpu(self, buffer: Buffer, result: Any) -> None:
        if not is_torch(result):
            raise Error(f"{buffer.name} must be a PyTorch tensor, got {type(result).__name__}")
        target, source = torch_bits(self.input(buffer)), torch_bits(result)
        if source.data_ptr() != target.data_ptr():
            target.copy_(source)
        elif source.stride() != target.stride():
            target.copy_(source.clone())


class Jax(Framework):
    """JAX arrays have no strides and cannot be filled, and JAX queues work on streams of its own."""

    def sees_gpu(self) -> bool:
        return bool(self.module.default_backend() == "gpu")

    def calling(
        self, stream: int | None, buffers: Iterable[Buffer]
    ) -> contextlib.AbstractContextManager[Any]:
        if self.gpu is not None:
            _abi.call_driver("cuStreamSynchronize", ctypes.c_void_p(stream))
        stack = contextlib.ExitStack()
        stack.enter_context(super().calling(stream, buffers))
        stack.enter_context(self.module.default_device(self._device()))
        if any(buffer.dtype in ("float64", "complex128", "int64") for buffer in buffers):
            stack.enter_context(self.wide())
        return stack

    def wide(self) -> Any:
        home = self.module if hasattr(self.module, "enable_x64") else self.module.experimental
        return home.enable_x64(True)

    def from_numpy(self, array: Array) -> Any:
        return self.module.device_put(array, self._device())

    def input(self, buffer: Buffer) -> Any:
        if self.gpu is None:
            return self.from_numpy(buffer.on_host())
        if buffer.size == 0:
            return self.module.numpy.empty(buffer.shape, buffer.dtype)
        _require_dense(buffer)
        return self.module.numpy.from_dlpack(buffer)

    def output(self, buffer: Buffer) -> Any:
        raise Error(f"a JAX array cannot be filled; return {buffer.name} and do not take it as an argument")

    def finish(self, result: Any) -> None:
        self.module.block_until_ready(result)

    def _device(self) -> Any:
        return self.module.devices("cpu")[0] if self.gpu is None else self.module.devices("gpu")[self.gpu]

    def _store_on_gpu(self, buffer: Buffer, result: Any) -> None:
        _require_dense(buffer)
        addresses = ctypes.c_void_p(buffer.address), ctypes.c_void_p(result.unsafe_buffer_pointer())
        _abi.call_driver("cuMemcpyDtoD_v2", *addresses, ctypes.c_size_t(buffer.size * buffer.item_bytes))
        _abi.call_driver("cuCtxSynchronize")


def _require_dense(buffer: Buffer) -> None:
    if not buffer.is_dense() or buffer.address % 16 != 0:
        raise Unsupported(f"a JAX array on a GPU is dense and 16-byte aligned, and {buffer.name} is not")


def load_framework(arrays: str) -> Framework:
    try:
        module = importlib.import_module(arrays)
    except ImportError as error:
        raise Error(f'arrays="{arrays}" needs the {arrays} package: {error}') from None
    return {"numpy": Framework, "torch": Torch, "jax": Jax}[arrays](module)
