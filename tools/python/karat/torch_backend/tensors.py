"""Conversions that several mappings share."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

Widen = Callable[[Tensor], Tensor]

INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# Halfway from e4m3's largest value to where the next would be.
E4M3_OVERFLOW = 464


def to_f32(tensor: Tensor) -> Tensor:
    return tensor.float()


def bits(tensor: Tensor) -> Tensor:
    """A view as integers, which every op accepts and which keeps NaN payloads. c128 stays as it is."""
    return tensor.view(INTEGERS.get(tensor.element_size(), tensor.dtype))


def fill(outputs: Iterable[Tensor], results: Iterable[Tensor]) -> None:
    for output, result in zip(outputs, results, strict=True):
        output.copy_(result)


def to_fp8(values: Tensor, dtype: torch.dtype, saturate: bool = True) -> Tensor:
    """Overflow is spelled out, because PyTorch's own cast to e4m3 saturates in some versions only."""
    if saturate:
        values = values.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    elif dtype == torch.float8_e4m3fn:
        values = values.masked_fill(values.abs() > E4M3_OVERFLOW, torch.nan)
    return values.to(dtype)


def store(
    result: Tensor,
    output: Tensor,
    /,
    *,
    scale: Tensor | None = None,
    amax_in: Tensor | None = None,
    amax: Tensor | None = None,
    scale_inv: Tensor | None = None,
    saturate: bool = True,
    amax_nan: str = "ignore",
    **_: object,
) -> Tensor:
    """Rounds `result` into `output`, in the FP8 form if the case has it, and returns the rounded values."""
    if scale is None or amax is None or scale_inv is None:
        rounded = result.to(output.dtype)
    else:
        result = result.float()
        rounded = to_fp8(result * scale, output.dtype, saturate)
        magnitudes = result.abs() if amax_nan == "propagate" else result.abs().masked_fill(result.isnan(), 0)
        largest = magnitudes.amax() if result.numel() > 0 else result.new_zeros(())
        amax.copy_(largest if amax_in is None else torch.maximum(largest, amax_in))
        scale_inv.copy_(scale.reciprocal())
    output.copy_(rounded)
    return rounded
