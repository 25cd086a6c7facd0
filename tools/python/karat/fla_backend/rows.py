"""Activations, softmax, rotary embedding and cross-entropy."""

from typing import Any

import torch
from fla.modules.activations import ops as activations
from fla.modules.fused_cross_entropy import ops as cross_entropy
from fla.modules.rotary import ops as rotary
from fla.ops.utils import softmax_bwd, softmax_fwd
from torch import Tensor

from karat._kernel import Steps
from karat._peers import library_kernel as kernel

# Triton's largest block.
ONE_BLOCK = "cols<=1048576"
LOGITS = "index_dtype=i64,i32 logits.strides=padded logits.align=1"


@kernel("activation_fwd", "swish", "kind=silu,swiglu", "fast_math")
def activation_fwd(x: Tensor, kind: str) -> Any:
    return activations.swish_fwd(x) if kind == "silu" else activations.swiglu_fwd(*x.chunk(2, dim=1))


@kernel("activation_bwd", "swish", "kind=silu,swiglu", "fast_math")
def activation_bwd(dy: Tensor, x: Tensor, kind: str) -> Steps:
    if kind == "silu":
        return (yield lambda: activations.swish_bwd(x, dy))
    return torch.cat((yield lambda: activations.swiglu_fwdbwd(*x.chunk(2, dim=1), dy)), dim=1)


@kernel("softmax_fwd", "softmax", ONE_BLOCK, "fast_math")
def softmax_forward(x: Tensor) -> Any:
    return softmax_fwd(x, x.dtype)


# It multiplies and sums in the dtype of its inputs.
@kernel("softmax_bwd", "softmax", ONE_BLOCK, "narrow_intermediates,narrow_partial_sums")
def softmax_backward(dy: Tensor, y: Tensor) -> Any:
    return softmax_bwd(y, dy, y.dtype)


@kernel("rope", "rotary", "source=table table_dtype=dtype d<=256 has_k=false,true index_dtype=i64,i32")
def rope(
    q: Tensor,
    k: Tensor | None,
    positions: Tensor,
    cos_sin: Tensor,
    rotary_dim: int,
    style: str,
    inverse: bool,
) -> Steps:
    cos, sin = (half.contiguous() for half in cos_sin[positions].split(rotary_dim // 2, dim=1))
    options = {"interleaved": style == "interleaved", "conjugate": inverse}

    return (
        yield lambda: [
            rotary.rotary_embedding_fwdbwd(x[None], cos, sin, **options)[0] for x in (q, k) if x is not None
        ]
    )


@kernel("cross_entropy_fwd", "cross_entropy", LOGITS, "fast_math")
def cross_entropy_fwd(
    logits: Tensor,
    labels: Tensor,
    smoothing: float,
    logit_scale: float,
    z_loss: float,
    soft_cap: float,
    ignore_index: int,
    reduction: str,
) -> Any:
    options = smoothing, logit_scale, z_loss, soft_cap or None, ignore_index
    loss, _, lse, *_ = cross_entropy.cross_entropy_fwd(logits, labels, *options)
    # As FusedCrossEntropyLoss does.
    loss = loss if reduction == "none" else loss.sum()
    return loss / (labels != ignore_index).sum() if reduction == "mean" else loss, lse


@kernel("cross_entropy_bwd", "cross_entropy", LOGITS, "fast_math")
def cross_entropy_bwd(
    dloss: Tensor,
    logits: Tensor,
    labels: Tensor,
    lse: Tensor,
    smoothing: float,
    logit_scale: float,
    z_loss: float,
    soft_cap: float,
    ignore_index: int,
    reduction: str,
) -> Any:
    dloss = dloss / (labels != ignore_index).sum() if reduction == "mean" else dloss
    options = smoothing, logit_scale, z_loss, soft_cap or None, ignore_index
    return cross_entropy.cross_entropy_bwd(logits, labels, lse, dloss.expand_as(lse), *options)
