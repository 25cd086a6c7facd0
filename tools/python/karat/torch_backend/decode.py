import torch
from torch import Tensor

from karat.torch_backend.gemm import set_precision
from karat.torch_backend.mapping import eager

# The most dot products that one call of `matmul` holds.
MOST_DOTS = 2**26


def gather(pages: Tensor, table: Tensor, length: int, axis: int) -> Tensor:
    """The first `length` tokens of a sequence, in place of the axes of pages and slots."""
    used = table[: -(-length // pages.shape[axis + 1])].long()
    # Not every version can index FP8.
    bits = pages.view(torch.uint8) if pages.element_size() == 1 else pages
    tokens = bits.index_select(axis, used).flatten(axis, axis + 1).narrow(axis, 0, length)
    return tokens.view(pages.dtype)


@eager
def paged_attention(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    block_tables: Tensor,
    lengths: Tensor,
    out: Tensor,
    scale: float,
    soft_cap: float,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    **_: object,
) -> None:
    if out.numel() == 0:
        return
    set_precision("f32")

    def tokens(pages: Tensor, scales: Tensor | None, b: int, length: int) -> Tensor:
        values = gather(pages, block_tables[b], length, 1).float()
        return values if scales is None else values * gather(scales, block_tables[b], length, 1)[..., None]

    for b, length in enumerate(lengths.tolist()):
        groups = q[b].float().unflatten(0, (k_pages.shape[0], -1))
        z = groups @ tokens(k_pages, k_scale, b, length).mT * scale
        if soft_cap > 0:
            z = soft_cap * torch.tanh(z / soft_cap)
        out[b] = (z.softmax(-1) @ tokens(v_pages, v_scale, b, length)).flatten(0, 1)


def scores(q: Tensor, weights: Tensor, keys: Tensor, scales: Tensor) -> Tensor:
    """Every row of q against every key."""
    set_precision("f32")
    rows = max(MOST_DOTS // max(q.shape[1] * keys.shape[0], 1), 1)
    wide_keys = keys.float().T
    parts = zip(q.float().split(rows), weights.split(rows), strict=True)
    return torch.cat([(w[:, None] @ (heads @ wide_keys).relu())[:, 0] for heads, w in parts]) * scales


@eager
def mqa_logits(
    q: Tensor,
    kv: Tensor,
    kv_scale: Tensor,
    weights: Tensor,
    k_start: Tensor,
    k_end: Tensor,
    logits: Tensor,
    max_seqlen_k: int,
    **_: object,
) -> None:
    n = kv.shape[0]
    if logits.numel() == 0 or n == 0:
        logits.fill_(-torch.inf)
        return
    key = torch.arange(logits.shape[1], device=q.device).expand_as(logits)
    if max_seqlen_k > 0:
        key = key + k_start[:, None]
    is_outside = (key < k_start[:, None]) | (key >= k_end[:, None]) | (key >= n)
    moved = scores(q, weights, kv, kv_scale).gather(1, key.clamp(max=n - 1))
    logits.copy_(moved.masked_fill(is_outside, -torch.inf))


@eager
def paged_mqa_logits(
    q: Tensor,
    kv_cache: Tensor,
    weights: Tensor,
    lengths: Tensor,
    block_tables: Tensor,
    logits: Tensor,
    page_size: int,
    per_token_lengths: bool,
    **_: object,
) -> None:
    if logits.numel() == 0:
        return
    batch, next_n, _heads, head_dim = q.shape
    values, scale_bytes = kv_cache.split([page_size * head_dim, page_size * 4], dim=1)
    if not per_token_lengths:
        lengths = lengths[:, None] - torch.arange(next_n - 1, -1, -1, device=q.device)
    logits.fill_(-torch.inf)
    for b in range(batch):
        longest = int(lengths[b].max())
        if longest == 0:
            continue
        rows = slice(b * next_n, (b + 1) * next_n)
        keys = gather(values.unflatten(1, (page_size, head_dim)), block_tables[b], longest, 0)
        scales = gather(scale_bytes.unflatten(1, (page_size, 4)), block_tables[b], longest, 0)
        result = scores(q[b], weights[rows], keys.view(q.dtype), scales.view(torch.float32)[:, 0])
        is_outside = torch.arange(longest, device=q.device) >= lengths[b, :, None]
        logits[rows, :longest] = result.masked_fill(is_outside, -torch.inf)
