"""Liger rotates q and k in place, by cosines and sines that the caller has looked up for each token."""

import torch
from liger_kernel.ops import llama4_rope, qwen2vl_mrope, rope
from torch import Tensor

from karat._kernel import Steps
from karat._peers import library_kernel as kernel
from karat._peers import updated

TABLE = "has_k=true source=table index_dtype=i64,i32 table_dtype=f32,f16,bf16 alias=true"
# It computes in the table's dtype.
ROUNDED = "narrow_intermediates"


def by_head(x: Tensor, out: Tensor) -> Tensor:
    return updated(x, out)[None].transpose(1, 2)


def by_channel(cos_sin: Tensor, positions: Tensor) -> list[Tensor]:
    """The cosines and the sines, each of which stands in both channels of its pair."""
    return [torch.cat([half, half], dim=-1) for half in cos_sin[positions].chunk(2, dim=-1)]


@kernel("rope", "rope", f"{TABLE} style=half", ROUNDED)
def half(
    q: Tensor,
    k: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    q_out: Tensor,
    k_out: Tensor,
    rotary_dim: int,
    inverse: bool,
) -> Steps:
    arguments = by_head(q, q_out), by_head(k, k_out), *by_channel(cos_sin, positions)
    yield lambda: (rope.rope_backward if inverse else rope.rope_forward)(*arguments, rotary_dim=rotary_dim)


@kernel("rope", "llama4", f"{TABLE} style=interleaved rotary_dim=d", ROUNDED)
def interleaved(
    q: Tensor, k: Tensor, positions: Tensor, cos_sin: Tensor, q_out: Tensor, k_out: Tensor, inverse: bool
) -> Steps:
    turns = torch.complex(*cos_sin[positions].float().chunk(2, dim=-1))
    q, k = updated(q, q_out)[None], updated(k, k_out)[None]
    yield lambda: llama4_rope.llama4_rope_forward(q, k, turns, imag_sign=-1.0 if inverse else 1.0)


@kernel("rope", "qwen2vl", f"{TABLE} style=half rotary_dim=d sections!=none", ROUNDED)
def multimodal(
    q: Tensor,
    k: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    q_out: Tensor,
    k_out: Tensor,
    sections: str,
    inverse: bool,
) -> Steps:
    rotate = qwen2vl_mrope.qwen2vl_mrope_backward if inverse else qwen2vl_mrope.qwen2vl_mrope_forward
    arguments = by_head(q, q_out), by_head(k, k_out), *by_channel(cos_sin, positions[:, None])
    yield lambda: rotate(*arguments, [int(length) for length in sections.split("x")])
