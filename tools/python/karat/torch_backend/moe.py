from typing import Any

import torch
from torch import Tensor

from karat.torch_backend.mapping import eager
from karat.torch_backend.tensors import bits


@eager
def moe_route(logits: Tensor, ids: Tensor, weights: Tensor, bias: Tensor | None = None, **case: Any) -> None:
    x = logits.float()
    if case["scoring"] == "sqrt_softplus":
        scores = torch.nn.functional.softplus(x).sqrt()
    else:
        scores = x.softmax(1) if case["scoring"] == "softmax" else x.sigmoid()
    biased = scores if bias is None else scores + bias
    if case["groups_kept"] < case["groups"]:
        grouped = biased.unflatten(1, (case["groups"], case["e"] // case["groups"]))
        best = grouped.topk(case["group_top"]).values.sum(2).topk(case["groups_kept"]).indices
        is_dropped = torch.ones(grouped.shape[:2], dtype=torch.bool, device=x.device).scatter_(1, best, False)
        biased = grouped.masked_fill(is_dropped[..., None], -torch.inf).flatten(1)
    chosen = biased.topk(case["k"], sorted=case["sorted"]).indices
    picked = scores.gather(1, chosen)
    if case["renormalize"]:
        picked = picked / (picked.sum(1, keepdim=True) + case["epsilon"])
    ids.copy_(chosen)
    weights.copy_(picked * case["factor"])


@eager
def moe_permute(
    ids: Tensor,
    order: Tensor,
    offsets: Tensor,
    block_expert: Tensor,
    row_of: Tensor,
    y: Tensor | None = None,
    **case: Any,
) -> None:
    experts, routes = ids.flatten().long().sort(stable=case["stable"])
    experts, routes = experts[experts >= 0], routes[experts >= 0]
    sizes = experts.bincount(minlength=case["e"])
    padding = -sizes % case["align"]
    rows = torch.arange(len(routes), device=ids.device) + (padding.cumsum(0) - padding)[experts]
    offsets[0], offsets[1:] = 0, (sizes + padding).cumsum(0)
    order.fill_(ids.numel())[rows] = routes.int()
    block_expert[rows // case["align"]] = experts.int()
    tokens, choices = routes // max(case["k"], 1), routes % max(case["k"], 1)
    row_of.fill_(-1)[tokens, choices] = rows.int()
    if y is not None:
        bits(y)[rows] = bits(case["x"])[tokens]


@eager
def moe_combine(y: Tensor, row_of: Tensor, weights: Tensor, out: Tensor, factor: float, **_: object) -> None:
    rows = torch.cat([y, y.new_zeros(1, y.shape[1])])[row_of.long()]
    out.copy_((weights.masked_fill(row_of < 0, 0)[..., None] * rows).sum(1) * factor)
