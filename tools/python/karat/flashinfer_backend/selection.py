"""Top-k, filtering, sampling and routing."""

from typing import Any

import flashinfer
import torch
from flashinfer import sampling
from flashinfer.fused_moe import fused_topk_deepseek
from torch import Tensor

import karat
from karat._kernel import Steps
from karat.flashinfer_backend.declare import kernel

TIES = {"any": 0, "lowest": 1, "highest": 2}
ORDERS = {"k_first": "top_k_first", "joint": "joint"}


@kernel("topk", "top_k", "k<=n", allow="")
def top_k(x: Tensor, k: int, tie: str, sorted: bool, with_values: bool) -> Steps:
    values, indices = yield lambda: flashinfer.top_k(x, k, sorted, tie_break=TIES[tie])
    return {"indices": indices.int(), "values": values if with_values else None}


@kernel("topk", "transform", "paged=false,true", allow="")
def top_k_transform(
    x: Tensor,
    starts: Tensor | None,
    lengths: Tensor | None,
    table: Tensor | None,
    k: int,
    tie: str,
    page_size: int,
) -> Steps:
    if page_size.bit_count() != 1:
        raise karat.Unsupported("its pages hold a power of two")
    zeros = torch.zeros(len(x), dtype=torch.int32, device=x.device)
    if lengths is None:
        lengths = x.shape[1] - (zeros if starts is None else starts)
    options: dict[str, Any] = {"tie_break": TIES[tie], "row_starts": starts}
    if table is None:
        return (yield lambda: flashinfer.top_k_ragged_transform(x, zeros, lengths, k, **options))
    options |= {"page_size": page_size, "page_table_row_starts": None if starts is None else zeros}
    return (yield lambda: flashinfer.top_k_page_table_transform(x, table, lengths, k, **options))


def within(top_k: Tensor | None, v: int) -> Tensor | None:
    """FlashInfer's k is from 1 to the length of a row."""
    return None if top_k is None else top_k.masked_fill(top_k <= 0, v).clamp(max=v)


def positive(top_p: Tensor | None) -> Tensor | None:
    """FlashInfer's p is above 0. At 0, which keeps the likeliest token here, it draws token 0."""
    return None if top_p is None else top_p.clamp(min=torch.finfo(top_p.dtype).tiny)


@kernel("filter_probs", "renorm_probs", "input=probs")
def renorm_probs(probs: Tensor, top_k: Tensor | None, top_p: Tensor | None, v: int) -> Steps:
    if top_k is None and top_p is None:
        raise karat.Unsupported("it needs top_k or top_p")
    top_k = within(top_k, v)

    def launch() -> Tensor:
        kept = probs if top_k is None else sampling.top_k_renorm_probs(probs, top_k)
        return kept if top_p is None else sampling.top_p_renorm_probs(kept, top_p)

    return (yield launch)


@kernel("filter_probs", "mask_logits", "input=logits")
def mask_logits(logits: Tensor, top_k: Tensor | None, v: int) -> Steps:
    if top_k is None:
        raise karat.Unsupported("it needs top_k")
    top_k = within(top_k, v)
    return (yield lambda: sampling.top_k_mask_logits(logits, top_k))


@kernel("sample", "from_probs", "input=probs")
def from_probs(
    probs: Tensor,
    top_k: Tensor | None,
    top_p: Tensor | None,
    min_p: Tensor | None,
    v: int,
    order: str,
    seed: int,
    offset: int,
) -> Steps:
    given = {"top_k": within(top_k, v), "top_p": positive(top_p), "min_p": min_p}
    filters: dict[str, Any] = {name: each for name, each in given.items() if each is not None}
    if min_p is not None and len(filters) > 1:
        raise karat.Unsupported("it takes min_p alone")
    draw = getattr(sampling, "_".join([*filters, "sampling_from_probs"]))
    filters |= {"filter_apply_order": ORDERS[order]} if len(filters) == 2 else {}
    return (yield lambda: draw(probs, **filters, seed=seed % 2**63, offset=offset))


@kernel("sample", "from_logits", "input=logits dtype=f32")
def from_logits(
    logits: Tensor, top_k: Tensor | None, top_p: Tensor | None, v: int, order: str, seed: int, offset: int
) -> Steps:
    state = {"seed": seed % 2**63, "offset": offset}
    if top_k is None and top_p is None:
        return (yield lambda: sampling.sampling_from_logits(logits, **state))
    filters = (
        v if top_k is None else within(top_k, v),
        1.0 if top_p is None else positive(top_p),
        None,
        ORDERS[order],
    )
    return (yield lambda: sampling.top_k_top_p_sampling_from_logits(logits, *filters, **state))


# Its weights have the dtype of the logits.
@kernel(
    "moe_route", "deepseek", "dtype=f32 scoring=sigmoid renormalize=true group_top=2 k<=8 e<=384 groups<=32"
)
def moe_route(
    logits: Tensor,
    bias: Tensor | None,
    ids: Tensor,
    weights: Tensor,
    e: int,
    k: int,
    groups: int,
    groups_kept: int,
    factor: float,
) -> Steps:
    if groups * groups_kept < k or (
        groups > 1 and (e > min(32 * groups, 256) or e // groups * groups_kept > 128)
    ):
        raise karat.Unsupported("FlashInfer refuses these groups")
    bias = logits.new_zeros(e) if bias is None else bias
    yield lambda: fused_topk_deepseek(logits, bias, groups, groups_kept, k, factor, weights, ids)
