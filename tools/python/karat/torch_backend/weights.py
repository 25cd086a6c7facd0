"""The products whose weights are narrower than their activations."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from karat.torch_backend.block_scale import decode_e2m1
from karat.torch_backend.epilogue import activated
from karat.torch_backend.gemm import multiply, set_precision
from karat.torch_backend.mapping import eager

Case = dict[str, Any]

AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)


def nibbles(words: Tensor, is_awq: bool = False) -> Tensor:
    """Eight for each word, along the last axis."""
    places = torch.tensor(AWQ_ORDER if is_awq else range(8), device=words.device, dtype=torch.int32)
    return (words[..., None] >> 4 * places & 15).flatten(-2)


def q4_0_weights(code: Tensor, k: int) -> Tensor:
    blocks = code.unflatten(1, (code.shape[1] // 18, 18))
    scales = (blocks[..., :1].short() | blocks[..., 1:2].short() << 8).view(torch.float16)
    codes = torch.cat([blocks[..., 2:] & 15, blocks[..., 2:] >> 4], 2)
    return ((codes.float() - 8) * scales).flatten(1)[:, :k].T


def packed_weights(code: Tensor, scale: Tensor, n: int, k: int, **case: Any) -> Tensor:
    is_awq = case["packing"] == "n8"
    codes = nibbles(code, True)[:, :n] if is_awq else nibbles(code.T)[:, :k].T
    groups = case.get(
        "group_index", torch.arange(k, device=code.device) // (case["group"] or max(k, 1))
    ).long()
    zeros: Tensor | int = 8
    if (zero := case.get("zero")) is not None:
        stored = nibbles(zero, is_awq)[:, :n] if zero.dtype == torch.int32 else zero.int()
        zeros = stored[groups] + case["zero_offset"]
    return (codes - zeros) * scale[groups].float()


@eager
def weight_only_gemm(a: Tensor, d: Tensor, **case: Any) -> None:
    set_precision(case["dtype"])
    weights = q4_0_weights(case["code"], case["k"]) if case["packing"] == "q4_0" else packed_weights(**case)
    multiply(a, weights.to(a.dtype), d)


def dequantized(codes: Tensor, scales: Tensor, block_rows: int, block_cols: int) -> Tensor:
    rows, cols = (torch.arange(extent, device=codes.device) for extent in codes.shape)
    each = scales.float()[rows // (block_rows or max(len(rows), 1))][
        :, cols // (block_cols or max(len(cols), 1))
    ]
    return codes.float() * each


def expert_weights(name: str, expert: int, cols: int, case: Case) -> Tensor:
    codes: Tensor = case[name][expert]
    if f"{name}_scale" not in case:
        return codes.float()
    if case["w_dtype"] == "e2m1":
        codes = decode_e2m1(codes.view(torch.uint8), cols)
    return dequantized(codes, case[f"{name}_scale"][expert], case["w_block_n"], case["w_block_k"])


def requantized(h: Tensor, block: int) -> Tensor:
    width = min(block or h.shape[1], h.shape[1])
    blocks = functional.pad(h, (0, -h.shape[1] % width)).unflatten(1, (-1, width))
    scales = blocks.abs().amax(2, keepdim=True).clamp(min=1e-4) / 448
    codes = (blocks / scales).clamp(-448, 448).to(torch.float8_e4m3fn)
    return (codes.float() * scales).flatten(1)[:, : h.shape[1]]


@eager
def fused_moe(x: Tensor, ids: Tensor, weights: Tensor, out: Tensor, **case: Any) -> None:
    set_precision("f32")
    tokens = dequantized(x, case["x_scale"], 1, case["w_block_k"]) if "x_scale" in case else x.float()
    experts = ids.long() - case["expert_offset"]
    total = torch.zeros_like(out, dtype=torch.float32)
    for expert in experts[(experts >= 0) & (experts < case["e"])].unique().tolist():
        rows, choices = (experts == expert).nonzero().unbind(1)
        h = activated(tokens[rows] @ expert_weights("w1", expert, case["n"], case).T, case)
        if case["requantize"] and case["f"] > 0:
            h = requantized(h, case["w_block_k"])
        y = h @ expert_weights("w2", expert, case["f"], case).T
        total.index_put_((rows,), weights[rows, choices, None] * y, accumulate=True)
    out.copy_(total)
