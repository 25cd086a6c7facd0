"""FlashInfer plans a batch on the host, which is not timed, and then runs it."""

import functools
from typing import Any

import flashinfer
import torch
from torch import Tensor

import karat
from karat._kernel import Steps
from karat.flashinfer_backend.cache import as_nhd, from_base_2
from karat.flashinfer_backend.declare import HALVES, kernel

WORKSPACE_BYTES = 1 << 30
SIZES = "64,128,256"
# Of the kernel that uses no tensor cores.
GROUP_SIZES = (1, 2, 3, 4, 6, 8)


@functools.cache
def workspace(device: torch.device) -> Tensor:
    return torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=device)


def require_hopper_for(backend: str, x: Tensor) -> None:
    if backend in ("fa3", "sm90") and x.is_cuda and torch.cuda.get_device_capability(x.device)[0] != 9:
        raise karat.Unsupported(f"{backend} needs a Hopper GPU")


def allowances_of(backend: str) -> str:
    """fa2 sums its exponentials after it has rounded them to the dtype."""
    return "fast_math,narrow_intermediates" if backend == "fa2" else "fast_math"


def totals(counts: Tensor) -> Tensor:
    return torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int()


def page_lists(block_tables: Tensor, lengths: Tensor, page_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Where each sequence's pages start, the pages, and the tokens in each sequence's last."""
    counts = (lengths + page_size - 1) // page_size
    is_used = torch.arange(block_tables.shape[1], device=lengths.device) < counts[:, None]
    return totals(counts), block_tables[is_used], lengths - (counts - 1).clamp(min=0) * page_size


def declare_decode(name: str, use_tensor_cores: bool) -> None:
    @kernel(
        "paged_attention",
        name,
        f"{HALVES} head_dim={SIZES}",
        allowances_of("fa2" if use_tensor_cores else ""),
    )
    def decode(
        q: Tensor,
        k_pages: Tensor,
        v_pages: Tensor,
        block_tables: Tensor,
        lengths: Tensor,
        out: Tensor,
        heads: int,
        kv_heads: int,
        page_size: int,
        scale: float,
        soft_cap: float,
    ) -> Steps:
        if not use_tensor_cores and heads // kv_heads not in GROUP_SIZES:
            raise karat.Unsupported(f"it takes groups of {GROUP_SIZES} heads")
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            workspace(q.device), use_tensor_cores=use_tensor_cores, backend="fa2"
        )
        sizes = heads, kv_heads, q.shape[2], page_size
        options = {"sm_scale": scale, "logits_soft_cap": soft_cap, "q_data_type": q.dtype}
        wrapper.plan(*page_lists(block_tables, lengths, page_size), *sizes, **options)
        caches = as_nhd(k_pages, v_pages, None, "hpsd")
        yield lambda: wrapper.run(q, caches, out=out)


def declare_ragged(backend: str) -> None:
    masks = "mask=none,causal_bottom_right,causal"

    @kernel("attention_fwd", backend, f"{HALVES} format=bshd {masks} d={SIZES} dvo=d", allowances_of(backend))
    def ragged(
        q: Tensor, k: Tensor, v: Tensor, o: Tensor, scale: float, mask: str, lse_base: str, window_left: int
    ) -> Steps:
        require_hopper_for(backend, q)
        (b, sq, h, d), (_, skv, hk, _) = q.shape, k.shape
        if sq != skv and (mask == "causal" or (mask == "none" and window_left >= 0)):
            raise karat.Unsupported("FlashInfer aligns its masks to the bottom right")
        wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workspace(q.device), backend=backend)
        starts = torch.arange(b + 1, dtype=torch.int32, device=q.device)
        options: dict[str, Any] = {"causal": mask != "none", "window_left": window_left, "sm_scale": scale}
        wrapper.plan(sq * starts, skv * starts, h, hk, d, q_data_type=q.dtype, **options)
        q, k, v, o = (each.flatten(0, 1) for each in (q, k, v, o))
        _, lse = yield lambda: wrapper.run(q, k, v, out=o, return_lse=True)
        return {"lse": from_base_2(lse, lse_base).unflatten(0, (b, sq)).mT}


declare_decode("decode_tensor_cores", True)
declare_decode("decode", False)
declare_ragged("fa3")
declare_ragged("fa2")
