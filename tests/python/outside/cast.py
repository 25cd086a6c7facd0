import ml_dtypes
import numpy as np

from outside import outside


def fp8_statistics(r, scale, amax_in, amax_nan):
    """The `amax` and `scale_inv` outputs that go with an FP8 result `r`."""
    largest = np.maximum if amax_nan == "propagate" else np.fmax
    amax = largest.reduce(np.abs(r), axis=None, initial=0.0)
    return {"amax": np.maximum(amax, amax_in).reshape(1), "scale_inv": 1 / np.float32(scale)}


def to_fp8(r, scale, dtype, saturate):
    """The bit-exact cast: an f32 product, then one rounding."""
    scaled = np.float32(r) * np.float32(scale)
    limit = np.float32(ml_dtypes.finfo(dtype).max if saturate else np.inf)
    return np.clip(scaled, -limit, limit).astype(dtype)


@outside("add")
def add(stored):
    return {"y": stored["a"] + stored["b"]}


@outside("quantize")
def quantize(x, scale, dtypes, amax_in=0.0, saturate=True, amax_nan="ignore"):
    return {"y": to_fp8(x, scale, dtypes["y"], saturate), **fp8_statistics(x, scale, amax_in, amax_nan)}


@outside("dequantize")
def dequantize(x, scale_inv):
    return {"y": np.float32(x) * np.float32(scale_inv)}
