"""FlashInfer plans a batch on the host, which is not timed, and then runs it."""

import functools
from typing import Any, NamedTuple

import flashinfer
import torch
from torch import Tensor

import karat
from karat._kernel import Steps
from karat.flashinfer_backend.cache import as_nhd, from_base_2, from_state
from karat.flashinfer_backend.declare import HALVES, ROUNDED, kernel

WORKSPACE_BYTES = 1 << 30
SIZES = "64,128,256"
PAGED = f"{HALVES} head_dim={SIZES} dvo=head_dim table=dense,csr packing=separate,kv"
# Of the kernel that uses no tensor cores.
GROUP_SIZES = (1, 2, 3, 4, 6, 8)


@functools.cache
def workspace(device: torch.device) -> Tensor:
    return torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=device)


def require_hopper_for(backend: str, x: Tensor) -> None:
    if backend in ("fa3", "sm90") and x.is_cuda and torch.cuda.get_device_capability(x.device)[0] != 9:
        raise karat.Unsupported(f"{backend} needs a Hopper GPU")


def allowances_of(name: str) -> str:
    """fa2, which also decodes on tensor cores, sums its exponentials after it has rounded them."""
    return ROUNDED if name in ("fa2", "decode_tensor_cores") else "fast_math"


def totals(counts: Tensor) -> Tensor:
    return torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int()


class PageLists(NamedTuple):
    """Where each sequence's pages start, the pages, and the tokens in each sequence's last."""

    indptr: Tensor
    indices: Tensor
    last_page_len: Tensor

    def lengths(self, page_size: int) -> Tensor:
        return (self.indptr.diff() - 1).clamp(min=0) * page_size + self.last_page_len


def page_lists(
    block_tables: Tensor | None,
    lengths: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    last_page_len: Tensor,
    page_size: int,
) -> PageLists:
    if block_tables is None:
        return PageLists(kv_indptr, kv_indices, last_page_len * (kv_indptr.diff() > 0))
    counts = (lengths + page_size - 1) // page_size
    is_used = torch.arange(block_tables.shape[1], device=lengths.device) < counts[:, None]
    return PageLists(totals(counts), block_tables[is_used], lengths - (counts - 1).clamp(min=0) * page_size)


def query_starts(cu_seqlens_q: Tensor | None, q: Tensor) -> Tensor:
    if cu_seqlens_q is None:
        return torch.arange(len(q) + 1, dtype=torch.int32, device=q.device)
    return cu_seqlens_q


def declare_paged(name: str, where: str, backend: str = "") -> None:
    """Without a backend, it decodes."""

    @kernel("paged_attention", name, f"{PAGED} {where}", allowances_of(name))
    def paged(
        q: Tensor,
        cu_seqlens_q: Tensor | None,
        k_pages: Tensor | None,
        v_pages: Tensor | None,
        kv_pages: Tensor | None,
        block_tables: Tensor | None,
        lengths: Tensor,
        kv_indptr: Tensor,
        kv_indices: Tensor,
        last_page_len: Tensor,
        out: Tensor,
        kv_layout: str,
        scale: float,
        soft_cap: float,
        causal: bool,
        window_left: int,
        with_lse: bool,
        lse_base: str,
    ) -> Steps:
        require_hopper_for(backend, q)
        caches = as_nhd(k_pages, v_pages, kv_pages, kv_layout)
        heads, (_, page_size, kv_heads, head_dim) = q.shape[1], caches[0].shape
        if name == "decode" and heads // kv_heads not in GROUP_SIZES:
            raise karat.Unsupported(f"it takes groups of {GROUP_SIZES} heads")
        lists = page_lists(block_tables, lengths, kv_indptr, kv_indices, last_page_len, page_size)
        plan = *lists, heads, kv_heads, head_dim, page_size
        options = {"sm_scale": scale, "logits_soft_cap": soft_cap, "window_left": window_left}
        if backend:
            wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace(q.device), backend=backend)
            wrapper.plan(query_starts(cu_seqlens_q, q), *plan, causal=causal, q_data_type=q.dtype, **options)
        else:
            wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
                workspace(q.device), use_tensor_cores=name != "decode", backend="fa2"
            )
            wrapper.plan(*plan, q_data_type=q.dtype, **options)
        result = yield lambda: wrapper.run(q, caches, out=out, return_lse=with_lse)
        return {"lse": from_state(result[1], lse_base)} if with_lse else None


def declare_latent(backend: str) -> None:
    """Both backends keep partial results in the dtype."""
    forms = "table=dense,csr packing=separate,joined varlen=false,true history>=0 unused_slots=0"

    @kernel("mla_attention", backend, f"{HALVES} dc=512 dr=64 {forms}", ROUNDED)
    def latent(
        q: Tensor | None,
        kv: Tensor,
        q_nope: Tensor,
        q_pe: Tensor,
        ckv: Tensor,
        kpe: Tensor,
        cu_seqlens_q: Tensor | None,
        block_tables: Tensor | None,
        lengths: Tensor,
        kv_indptr: Tensor,
        kv_indices: Tensor,
        last_page_len: Tensor,
        out: Tensor,
        h: int,
        dc: int,
        dr: int,
        page_size: int,
        scale: float,
        causal: bool,
        with_lse: bool,
        lse_base: str,
    ) -> Steps:
        require_hopper_for(backend, out)
        parts = (q_nope, q_pe, ckv, kpe) if q is None else (*q.split(dc, dim=2), *kv.split(dc, dim=2))
        lists = page_lists(block_tables, lengths, kv_indptr, kv_indices, last_page_len, page_size)
        table = query_starts(cu_seqlens_q, out), lists.indptr, lists.indices, lists.lengths(page_size)
        wrapper = flashinfer.BatchMLAPagedAttentionWrapper(workspace(out.device), backend=backend)
        wrapper.plan(*table, h, dc, dr, page_size, causal, scale, out.dtype, out.dtype)
        result = yield lambda: wrapper.run(*parts, out=out, return_lse=with_lse)
        return {"lse": from_state(result[1], lse_base)} if with_lse else None


def declare_ragged(backend: str) -> None:
    masks = "mask=none,causal_bottom_right,causal"

    @kernel("attention_fwd", backend, f"{HALVES} format=bshd {masks} d={SIZES} dvo=d", allowances_of(backend))
    def ragged(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        o: Tensor,
        scale: float,
        mask: str,
        lse_base: str,
        window_left: int,
        soft_cap: float,
    ) -> Steps:
        require_hopper_for(backend, q)
        (b, sq, h, d), (_, skv, hk, _) = q.shape, k.shape
        if sq != skv and (mask == "causal" or (mask == "none" and window_left >= 0)):
            raise karat.Unsupported("FlashInfer aligns its masks to the bottom right")
        wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workspace(q.device), backend=backend)
        starts = torch.arange(b + 1, dtype=torch.int32, device=q.device)
        options: dict[str, Any] = {"causal": mask != "none", "window_left": window_left, "sm_scale": scale}
        wrapper.plan(
            sq * starts, skv * starts, h, hk, d, q_data_type=q.dtype, logits_soft_cap=soft_cap, **options
        )
        q, k, v, o = (each.flatten(0, 1) for each in (q, k, v, o))
        _, lse = yield lambda: wrapper.run(q, k, v, out=o, return_lse=True)
        return {"lse": from_base_2(lse, lse_base).unflatten(0, (b, sq)).mT}


declare_paged("decode_tensor_cores", "varlen=false")
declare_paged("decode", "varlen=false")
for each in ("fa3", "fa2"):
    declare_paged(each, "varlen=true history>=0 unused_slots=0", each)
    declare_latent(each)
    declare_ragged(each)
