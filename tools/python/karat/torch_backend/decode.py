import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from karat.torch_backend.gemm import set_precision
from karat.torch_backend.mapping import EVERY_OPTION, eager, eager_with

Case = dict[str, Any]

# The most dot products that one call of `matmul` holds.
MOST_DOTS = 2**26


def gather(pages: Tensor, table: Tensor, length: int, axis: int) -> Tensor:
    """The first `length` tokens of a sequence, in place of the axes of pages and slots."""
    used = table[: -(-length // pages.shape[axis + 1])].long()
    # Not every version can index FP8.
    bits = pages.view(torch.uint8) if pages.element_size() == 1 else pages
    tokens = bits.index_select(axis, used).flatten(axis, axis + 1).narrow(axis, 0, length)
    return tokens.view(pages.dtype)


def places_of_sequences(case: Case) -> list[Tensor]:
    """Where each sequence's tokens are, as page * page_size + slot."""

    def places(entries: Tensor, each: int) -> Tensor:
        return (entries[:, None].long() * each + torch.arange(each, device=entries.device)).flatten()

    size = case["page_size"]
    if case["table"] == "sparse":
        return [places(row[row >= 0], case["index_block"]) for row in case["indices"]]
    if case["table"] == "csr":
        tables = case["kv_indices"].tensor_split(case["kv_indptr"].tolist()[1:])
        lengths = ((case["kv_indptr"].diff() - 1) * size + case["last_page_len"]).tolist()
    else:
        tables, lengths = case["block_tables"], case["lengths"].tolist()
    return [places(table[: -(-n // size)], size)[:n] for table, n in zip(tables, lengths, strict=False)]


def attend(case: Case, q: Tensor, tokens: Callable[[Tensor], tuple[Tensor, Tensor]]) -> None:
    """`tokens(places)` gives K and V as f32 [kv_heads, tokens, width]."""
    if q.shape[0] * q.shape[1] == 0:
        return
    set_precision("f32")
    sequences = places_of_sequences(case)
    totals = case["cu_seqlens_q"].tolist() if "cu_seqlens_q" in case else range(len(sequences) + 1)
    for b, (places, first, end) in enumerate(zip(sequences, totals, totals[1:], strict=False)):
        k, v = tokens(places)
        groups = q[first:end].float().transpose(0, 1).unflatten(0, (len(k), q.shape[1] // len(k)))
        z = (groups.flatten(1, 2) @ k.mT).view(q.shape[1], end - first, len(places)) * case["scale"]
        if case["soft_cap"] > 0:
            z = case["soft_cap"] * torch.tanh(z / case["soft_cap"])
        key = torch.arange(len(places), device=q.device)
        position = torch.arange(len(places) - (end - first), len(places), device=q.device)[:, None]
        if "slopes" in case:
            z -= case["slopes"][b % len(case["slopes"]), :, None, None] * (position - key).abs()
        hidden = (key > position) & case["causal"]
        if case["window_left"] >= 0:
            hidden |= key < position - case["window_left"]
        if case["chunk"] > 0:
            hidden |= key // case["chunk"] != position // case["chunk"]
        sinks = case.get("sinks", z.new_full([len(z)], -torch.inf))[:, None, None].expand(*z.shape[:2], 1)
        z = torch.cat([z.masked_fill(hidden, -torch.inf), sinks], 2)
        lse = z.logsumexp(2)
        p = z.softmax(2)[..., :-1].where(lse[..., None] != -torch.inf, 0).unflatten(0, groups.shape[:2])
        case["out"][first:end] = (p.flatten(1, 2) @ v).view(*z.shape[:2], v.shape[2]).transpose(0, 1)
        if case["with_lse"]:
            case["lse"][first:end] = lse.T / (math.log(2) if case["lse_base"] == "2" else 1)


def at_places(pages: Tensor, places: Tensor) -> Tensor:
    """From [kv_heads, pages, page_size, ...] to f32 [kv_heads, tokens, ...]."""
    bits = pages.view(torch.uint8) if pages.element_size() == 1 else pages
    return bits[:, places // pages.shape[2], places % pages.shape[2]].view(pages.dtype).float()


@eager_with(where=EVERY_OPTION)
def paged_attention(q: Tensor, out: Tensor, lse: Tensor | None = None, **case: Any) -> None:
    axes = {"hpsd": (0, 1, 2), "nhd": (2, 0, 1), "hnd": (1, 0, 2)}[case["kv_layout"]]
    if case["packing"] == "kv":
        case["k_pages"], case["v_pages"] = case["kv_pages"].unbind(axes[1] + 1)

    def tokens(side: str, places: Tensor) -> Tensor:
        values = at_places(case[f"{side}_pages"].permute(*axes, 3), places)
        if (scale := case.get(f"{side}_scale")) is None:
            return values
        return (
            values
            * (at_places(scale.permute(axes), places) if scale.dim() == 3 else scale[:, None])[..., None]
        )

    attend(case | {"out": out, "lse": lse}, q, lambda places: (tokens("k", places), tokens("v", places)))


@eager
def mla_attention(out: Tensor, lse: Tensor | None = None, **case: Any) -> None:
    is_joined = case["packing"] == "joined"

    def tokens(places: Tensor) -> tuple[Tensor, Tensor]:
        k = torch.cat(
            [at_places(case[name][None], places) for name in (["kv"] if is_joined else ["ckv", "kpe"])], 2
        )
        return k, k[..., : case["dc"]]

    q = case["q"] if is_joined else torch.cat([case["q_nope"], case["q_pe"]], 2)
    attend(case | {"out": out, "lse": lse}, q, tokens)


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
