import math

import flashinfer
import torch
from torch import Tensor

from karat._kernel import Steps
from karat._peers import updated
from karat.flashinfer_backend.declare import HALVES, HEAD_SIZES, ROUNDED, kernel

# To [pages, page_size, heads, d], which FlashInfer calls NHD and takes at any strides.
TO_NHD = {"hpsd": (1, 2, 0, 3), "nhd": (0, 1, 2, 3), "hnd": (0, 2, 1, 3)}
# What FlashInfer's attention gives as the lse of no keys, beside zeros, and what its merges take for that.
EMPTY_LSE = -5e4
ADDRESSES = "address=slot,position table=dense,csr index_dtype=i64,i32 alias=true"


def as_nhd(k: Tensor | None, v: Tensor | None, kv: Tensor | None, layout: str) -> tuple[Tensor, ...]:
    caches = [k, v] if kv is None else kv.unbind(2 if layout == "hpsd" else 1)
    return tuple(cache.permute(TO_NHD[layout]) for cache in caches if cache is not None)


def to_base_2(lse: Tensor, lse_base: str) -> Tensor:
    return lse if lse_base == "2" else lse / math.log(2)


def from_base_2(lse: Tensor, lse_base: str) -> Tensor:
    return lse if lse_base == "2" else lse * math.log(2)


@kernel("kv_append", "mla", f"{HALVES} {ADDRESSES} hk=1 d=512 dv=64", allow="")
@kernel("kv_append", "paged", f"{HALVES} {ADDRESSES} packing=none,kv d={HEAD_SIZES} dv=d", allow="")
def kv_append(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor | None,
    v_cache: Tensor | None,
    kv_cache: Tensor | None,
    slots: Tensor | None,
    batch_index: Tensor,
    position: Tensor,
    block_tables: Tensor | None,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    k_cache_out: Tensor | None,
    v_cache_out: Tensor | None,
    kv_cache_out: Tensor | None,
    kv_layout: str,
    pages: int,
) -> Steps:
    pairs = (k_cache, k_cache_out), (v_cache, v_cache_out), (kv_cache, kv_cache_out)
    keys, values, both = (None if before is None else updated(before, after) for before, after in pairs)
    keys, values = as_nhd(keys, values, both, kv_layout)
    if slots is not None:  # one sequence that owns every page
        batch_index, position = -(slots < 0).int(), slots.int()
        block_tables = torch.arange(pages, dtype=torch.int32, device=k.device)[None]
    if block_tables is not None:
        kv_indices = block_tables.flatten()
        kv_indptr = block_tables.shape[1] * torch.arange(len(block_tables) + 1, device=k.device).int()
    # FlashInfer has no way to skip a token, and does not read the last pages' lengths.
    k, v, *places = (each[batch_index >= 0] for each in (k, v, batch_index, position))
    table = kv_indices, kv_indptr, torch.ones_like(kv_indptr[1:])
    if len(k) == 0:
        yield lambda: None
    elif k.shape == v.shape:
        yield lambda: flashinfer.append_paged_kv_cache(k, v, *places, (keys, values), *table)
    else:
        caches = keys[:, :, 0], values[:, :, 0]
        yield lambda: flashinfer.append_paged_mla_kv_cache(k[:, 0], v[:, 0], *places, *caches, *table)


def as_states(o_parts: Tensor, lse_parts: Tensor, lse_base: str) -> tuple[Tensor, Tensor]:
    is_empty = lse_parts == -torch.inf
    lse = to_base_2(lse_parts, lse_base)
    return o_parts.masked_fill(is_empty[..., None], 0), lse.masked_fill(is_empty, EMPTY_LSE)


def from_state(lse: Tensor, lse_base: str) -> Tensor:
    """Merging n empty parts adds log n to their lse."""
    return from_base_2(lse.masked_fill((lse - EMPTY_LSE).abs() < 32, -torch.inf), lse_base)


@kernel("merge_attention", "merge_state", f"{HALVES} d={HEAD_SIZES} n=2")
def merge_two(o_parts: Tensor, lse_parts: Tensor, lse_base: str) -> Steps:
    o, lse = as_states(o_parts, lse_parts, lse_base)
    o, lse = yield lambda: flashinfer.merge_state(o[0], lse[0], o[1], lse[1])
    return o, from_state(lse, lse_base)


# With as many parts as tokens, its threads exchange their partial results in the dtype.
@kernel("merge_attention", "merge_states", f"{HALVES} d={HEAD_SIZES}", ROUNDED)
def merge_many(o_parts: Tensor, lse_parts: Tensor, lse_base: str) -> Steps:
    by_token = [each.transpose(0, 1).contiguous() for each in as_states(o_parts, lse_parts, lse_base)]
    o, lse = yield lambda: flashinfer.merge_states(*by_token)
    return o, from_state(lse, lse_base)
