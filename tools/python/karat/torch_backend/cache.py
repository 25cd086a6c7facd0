import math
from typing import Any

import torch
from torch import Tensor

from karat.torch_backend.mapping import eager
from karat.torch_backend.tensors import bits, to_fp8

# To [pages, page_size, hk, d].
AXES = {"hpsd": (1, 2, 0, 3), "nhd": (0, 1, 2, 3), "hnd": (0, 2, 1, 3)}


def addresses(case: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor]:
    """Which tokens are written, and their pages and slots."""
    page_size = case["page_size"]
    if case["address"] == "slot":
        is_written = case["slots"] >= 0
        slots = case["slots"][is_written].long()
        return is_written, slots // page_size, slots % page_size
    is_written = case["batch_index"] >= 0
    sequence, position = case["batch_index"][is_written].long(), case["position"][is_written].long()
    if case["table"] == "csr":
        pages = case["kv_indices"][case["kv_indptr"][sequence] + position // page_size]
    else:
        pages = case["block_tables"][sequence, position // page_size]
    return is_written, pages.long(), position % page_size


@eager
def kv_append(
    k_cache_out: Tensor | None = None,
    v_cache_out: Tensor | None = None,
    kv_cache_out: Tensor | None = None,
    joined_cache_out: Tensor | None = None,
    **case: Any,
) -> None:
    caches: list[Tensor] = []
    for name, out in {
        "k": k_cache_out,
        "v": v_cache_out,
        "kv": kv_cache_out,
        "joined": joined_cache_out,
    }.items():
        if out is not None:
            if out.data_ptr() != case[f"{name}_cache"].data_ptr():
                bits(out).copy_(bits(case[f"{name}_cache"]))
            caches.append(out)
    if case["packing"] == "kv":
        caches = list(caches[0].unbind(2 if case["kv_layout"] == "hpsd" else 1))
    elif case["packing"] == "joined":
        caches = [caches[0][..., : case["d"]], caches[0][..., case["d"] :]]
    is_written, pages, slots = addresses(case)
    axes = AXES[case["kv_layout"]]
    for side, cache in zip("kv", caches, strict=True):
        x = case[side]
        if cache.element_size() > 1:
            codes = bits(x)[is_written]
        else:
            scale = case[f"{side}_scale"][..., None]
            scale = scale.permute(axes)[pages, slots] if case["kv_scale"] == "token" else scale
            codes = bits(to_fp8(x[is_written].float() / scale, cache.dtype))
        bits(cache).permute(axes)[pages, slots] = codes


@eager
def merge_attention(o_parts: Tensor, lse_parts: Tensor, o: Tensor, lse: Tensor, **case: Any) -> None:
    if case["empty"] == "any_inf":
        lse_parts = lse_parts.masked_fill(lse_parts.isinf(), -torch.inf)
    to_natural = math.log(2) if case["lse_base"] == "2" else 1
    z = lse_parts * to_natural
    terms = z.softmax(0)[..., None] * o_parts
    o.copy_(terms.masked_fill((z == -torch.inf)[..., None], 0).sum(0))
    lse.copy_(z.logsumexp(0) / to_natural)
