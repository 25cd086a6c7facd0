import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from karat.torch_backend.mapping import EVERY_OPTION, compiled, eager, eager_with
from karat.torch_backend.tensors import bits, store, to_fp8

# PyTorch stores e2m1 but does not convert it.
E2M1_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
# The quantisation that torch.compile can fuse.
COMPILED_CODES = "out_dtype!=e2m1 tie=even scale_dtype=f32 scale_rule!=mx"


def to_blocks(x: Tensor, block_m: int, block_n: int) -> Tensor:
    """Pads with zeros, and splits each axis into the block's number and the position within it."""
    m, n = x.shape
    height, width = min(block_m or m, m), min(block_n or n, n)
    padded = functional.pad(x, (0, -n % width, 0, -m % height))
    return padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))


def from_blocks(blocks: Tensor, like: Tensor) -> Tensor:
    return blocks.flatten(2).flatten(0, 1)[: like.shape[0], : like.shape[1]]


def swizzled(scales: Tensor) -> Tensor:
    padded = functional.pad(scales, (0, -scales.shape[1] % 4, 0, -scales.shape[0] % 128))
    return padded.unflatten(1, (-1, 4)).unflatten(0, (-1, 4, 32)).transpose(1, 3).reshape(padded.shape)


def unswizzled(scales: Tensor) -> Tensor:
    return scales.reshape(-1, scales.shape[1] // 4, 32, 4, 4).transpose(1, 3).reshape(scales.shape)


def block_scales(amax: Tensor, qmax: float, rule: str, floor: float, global_scale: Tensor | None) -> Tensor:
    if global_scale is not None:
        return to_fp8(amax * global_scale / qmax, torch.float8_e4m3fn).float()
    if rule == "mx":
        exponent = (bits(amax) >> 23) - math.floor(math.log2(qmax))
        return exponent.clamp(min=0).to(torch.uint8).view(torch.float8_e8m0fnu).float()
    # On CUDA, PyTorch would multiply by the reciprocal of a Python number.
    scale = amax.clamp(min=floor) / torch.full_like(amax, qmax)
    return scale if rule == "amax" else ((bits(scale) + 0x7FFFFF) >> 23 << 23).view(torch.float32)


def nearest_codes(y: Tensor, magnitudes: Tensor, sign_bit: int, tie: str) -> Tensor:
    """Rounds by a search among a format's magnitudes, for the casts that PyTorch lacks."""
    midpoints = (magnitudes[:-1] + magnitudes[1:]) / 2
    size = y.abs().contiguous()
    code = torch.bucketize(size, midpoints)
    if tie != "zero":
        above = torch.bucketize(size, midpoints, right=True)
        code = above if tie == "away" else torch.where(code % 2 == 0, code, above)
    is_negative = y.signbit() & (code > 0) if tie == "zero" else y.signbit()
    return (code + sign_bit * is_negative).to(torch.uint8)


def store_codes(y: Tensor, q: Tensor, out_dtype: str, tie: str) -> None:
    if out_dtype == "e2m1":
        codes = functional.pad(nearest_codes(y, y.new_tensor(E2M1_MAGNITUDES), 8, tie), (0, y.shape[1] % 2))
        bits(q).copy_(codes[:, 0::2] | codes[:, 1::2] << 4)
    elif out_dtype == "i8":
        is_tie = (y - y.trunc()).abs() == 0.5
        q.copy_(
            y.round()
            if tie == "even"
            else torch.where(is_tie, y.trunc() + (tie == "away") * y.sign(), y.round())
        )
    elif tie == "even":
        q.copy_(to_fp8(y, q.dtype))
    else:
        finite_codes = torch.arange(0x7F if out_dtype == "e4m3" else 0x7C, dtype=torch.uint8, device=y.device)
        bits(q).copy_(nearest_codes(y, finite_codes.view(q.dtype).float(), 0x80, tie))


def store_quantized(
    x: Tensor,
    /,
    *,
    q: Tensor,
    scale: Tensor,
    out_dtype: str,
    tie: str,
    global_scale: Tensor | None = None,
    **case: Any,
) -> None:
    if x.numel() == 0:
        return
    blocks = to_blocks(x.float(), case["block_m"], case["block_n"])
    qmax = {"e2m1": E2M1_MAGNITUDES[-1], "i8": 127}.get(out_dtype) or torch.finfo(q.dtype).max
    amax = blocks.abs().amax((1, 3), keepdim=True)
    scales = block_scales(amax, qmax, case["scale_rule"], case["amax_floor"], global_scale)
    if global_scale is not None:
        y = blocks * (global_scale / scales)
    else:
        y = blocks / scales if out_dtype == "i8" else blocks * scales.reciprocal()
    store_codes(from_blocks(y, x), q, out_dtype, tie)
    scale.copy_(swizzled(scales[:, 0, :, 0]) if case["scale_layout"] == "swizzled" else scales[:, 0, :, 0])


@eager_with(where=EVERY_OPTION)
@compiled(COMPILED_CODES)
def block_quantize(x: Tensor, q: Tensor, scale: Tensor, **case: Any) -> None:
    store_quantized(x, q=q, scale=scale, **case)


def decode_e2m1(q: Tensor, n: int) -> Tensor:
    magnitudes = torch.tensor(E2M1_MAGNITUDES, device=q.device)
    codes = torch.stack([bits(q) & 0xF, bits(q) >> 4], dim=2).flatten(1)[:, :n]
    return torch.cat([magnitudes, -magnitudes])[codes.int()]


@eager_with(where=EVERY_OPTION)
@compiled("dtype!=e2m1 scale_dtype=f32")
def block_dequantize(
    q: Tensor, scale: Tensor, x: Tensor, dtype: str, block_m: int, block_n: int, **case: Any
) -> None:
    if x.numel() == 0:
        return
    blocks = to_blocks(decode_e2m1(q, x.shape[1]) if dtype == "e2m1" else q.float(), block_m, block_n)
    scales = unswizzled(scale.float()) if case["scale_layout"] == "swizzled" else scale.float()
    result = from_blocks(blocks * scales[: blocks.shape[0], None, : blocks.shape[2], None], x)
    x.copy_(result if case.get("global_scale") is None else result / case["global_scale"])


def store_result(result: Tensor, y: Tensor | None, /, **case: Any) -> None:
    """For an op that has the attribute `quantize`."""
    if y is None:
        store_quantized(result, **case)
    else:
        store(result, y, **case)


def pack_exponents(scale: Tensor) -> Tensor:
    """Four exponent bytes to a word, along the last axis but one."""
    exponents = functional.pad(bits(scale) >> 23, (0, 0, 0, -scale.shape[-2] % 4))
    shifts = 8 * torch.arange(4, dtype=torch.int32, device=scale.device)[:, None]
    return (exponents.unflatten(-2, (exponents.shape[-2] // 4, 4)) << shifts).sum(-2, dtype=torch.int32)


@eager
def scale_layout(scale: Tensor, out: Tensor, mn: int, format: str, **case: Any) -> None:
    if format == "packed_ue8m0_k_grouped":
        rows = [-(-size // case["block_k"]) for size in case["group_sizes"].tolist()]
        words = torch.cat([pack_exponents(group) for group in scale[: sum(rows)].split(rows)])
        out[: len(words), :mn] = words
        return
    by_row = bits(scale).repeat_interleave(min(case["block_mn"], mn), dim=1)[:, :mn].mT
    bits(out)[..., :mn] = by_row if format == "mn_major" else pack_exponents(by_row)
