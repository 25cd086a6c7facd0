"""karat's dtypes in NumPy, and any framework's array as a NumPy array."""

import sys
from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]

# NumPy with ml_dtypes, PyTorch and JAX share these names.
LONG_NAMES = {
    "f64": "float64",
    "f32": "float32",
    "f16": "float16",
    "bf16": "bfloat16",
    "e4m3": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
    "e8m0": "float8_e8m0fnu",
    "c64": "complex64",
    "c128": "complex128",
    "i8": "int8",
    "u8": "uint8",
    "i32": "int32",
    "i64": "int64",
}


def numpy_dtype(long_name: str) -> np.dtype[Any]:
    if hasattr(np, long_name):
        return np.dtype(long_name)
    import ml_dtypes

    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, long_name))
    return dtype


def dtype_name(array: Any) -> str:
    return str(getattr(array.dtype, "name", array.dtype)).removeprefix("torch.")


def is_torch(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def torch_bits(tensor: Any) -> Any:
    """The same memory as integers, which every PyTorch copy accepts. Complex numbers stay as they are."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.is_complex():
        return tensor
    return tensor.view(getattr(sys.modules["torch"], f"int{8 * tensor.element_size()}"))


def to_numpy(value: Any) -> Array:
    """With the same bits, from any device."""
    if not is_torch(value):
        return np.asarray(value)
    bits: Array = torch_bits(value).cpu().numpy()
    return bits.view(numpy_dtype(dtype_name(value)))
