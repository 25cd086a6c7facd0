"""The arithmetic of an honest kernel, which computes in f32 and really uses its allowance."""

import dataclasses
from typing import Any

import numpy as np

from karat._dtypes import LONG_NAMES, Array, numpy_dtype

Tensors = dict[str, Array]

TENSOR_CORE_FP8 = ("e4m3", "e5m2", "e2m1")
SPLITS = 8
# Hopper adds this many FP8 products in one step, and keeps this many fraction bits of the largest.
FP8_STEP, FP8_FRACTION_BITS = 32, 13
# The terms that share a scale, after which a kernel moves its FP8 sum into an f32 total.
FP8_RUN = 128


def dtype_of(name: str) -> np.dtype[Any]:
    return numpy_dtype(LONG_NAMES["f32" if name == "tf32" else name])


def rounded(values: Array, dtype: str) -> Array:
    """To nearest, saturating in FP8, and widened to f32 again."""
    wanted = dtype_of(dtype)
    if wanted.itemsize == 1:
        largest = 448 if dtype == "e4m3" else 57344
        values = values.clip(-largest, largest)
    return values.astype(wanted).astype(np.float32 if wanted.itemsize < 4 else wanted)


def truncated(values: Array, fraction_bits: int) -> Array:
    bits: Array = values.astype(np.float32).view(np.int32) & -(1 << (23 - fraction_bits))
    return bits.view(np.float32)


def fp8_step(total: Array, a: Array, b: Array) -> Array:
    """total + a.T @ b, with every term aligned to the largest exponent and cut, as the sum is too."""
    largest = np.abs(truncated(total, 0))
    for a_power, b_power in zip(np.abs(truncated(a, 0)), np.abs(truncated(b, 0)), strict=True):
        np.maximum(largest, np.outer(a_power, b_power), out=largest)
    per_unit = 2**FP8_FRACTION_BITS / np.where(largest > 0, largest, np.float32(1))
    units = np.trunc(total * per_unit)
    for a_term, b_term in zip(a, b, strict=True):
        units += np.trunc(np.outer(a_term, b_term) * per_unit)
    return truncated(units / per_unit, FP8_FRACTION_BITS)


@dataclasses.dataclass(frozen=True)
class Arithmetic:
    dtype: str
    out_dtype: str
    allowance: str

    @property
    def is_fp8(self) -> bool:
        return self.dtype in TENSOR_CORE_FP8

    def step(self, values: Array) -> Array:
        """An intermediate result, which unfused code rounds."""
        if self.allowance != "narrow_intermediates":
            return values
        return rounded(values, "bf16" if self.is_fp8 else self.dtype)

    def function(self, exact: Array, fast_bits: int = 22) -> Array:
        """The result of exp, a reciprocal or the like, which a fast instruction gives to fewer bits."""
        return truncated(exact, fast_bits) if self.allowance == "fast_math" else exact

    def exp(self, x: Array) -> Array:
        if self.allowance == "fast_math":
            return self.function(np.exp2(x * np.float32(np.log2(np.e))))
        powers: Array = np.exp(x)
        return powers

    def product(self, a: Array, b: Array, scales: Array | None = None) -> Array:
        """a @ b.T for a result that is rounded no further. FP8 takes `scales` [runs, m, n]."""
        if not self.is_fp8:
            if self.allowance == "tf32":
                a, b = truncated(a, 10), truncated(b, 10)
            result: Array = a @ b.T
            return result
        a, b = np.ascontiguousarray(a.T), np.ascontiguousarray(b.T)
        total: Array = np.zeros((a.shape[1], b.shape[1]), np.float32)
        for start in range(0, len(a), FP8_RUN):
            scale = np.float32(1) if scales is None else scales[start // FP8_RUN]
            stays_narrow = self.allowance == "fp8_fast_accum"
            run = total / scale if stays_narrow else np.zeros_like(total)
            for term in range(start, min(start + FP8_RUN, len(a)), FP8_STEP):
                run = fp8_step(run, a[term : term + FP8_STEP], b[term : term + FP8_STEP])
            total = run * scale + (0 if stays_narrow else total)
        return total

    def split_product(self, a: Array, b: Array, scales: Array | None = None) -> Array:
        """The product that ends a kernel, which split-k may add up in the output dtype."""
        if self.allowance != "narrow_partial_sums":
            return self.product(a, b, scales)
        split_scales = [None] * SPLITS if scales is None else np.split(scales, SPLITS)
        splits = zip(np.split(a, SPLITS, 1), np.split(b, SPLITS, 1), split_scales, strict=True)
        first, *others = (rounded(self.product(*split), self.out_dtype) for split in splits)
        for partial in others:
            first = rounded(first, self.out_dtype) + partial
        return first

    def column_sums(self, terms: Array) -> Array:
        return self.split_product(terms.T, np.ones((1, len(terms)), np.float32))[:, 0]
