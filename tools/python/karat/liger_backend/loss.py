from typing import Any

import torch
from liger_kernel.ops import cross_entropy
from torch import Tensor

from karat._kernel import Steps
from karat._peers import library_kernel as kernel
from karat._peers import updated

ROWS = "index_dtype=i64,i32 strides=padded align=1"


@kernel("cross_entropy_fwd", "cross_entropy", ROWS, "fast_math")
def cross_entropy_fwd(
    logits: Tensor,
    labels: Tensor,
    ignore_index: int,
    z_loss: float,
    smoothing: float,
    reduction: str,
    soft_cap: float,
) -> Any:
    options = ignore_index, z_loss, smoothing, reduction, soft_cap or None, False
    return cross_entropy.cross_entropy_forward(logits, labels, None, *options, loss_dtype=torch.float32)[0]


# The forward pass stores the gradient over the logits, and the backward pass scales that.
@kernel("cross_entropy_bwd", "cross_entropy", f"{ROWS} alias=true", "fast_math,narrow_intermediates")
def cross_entropy_bwd(
    dloss: Tensor,
    logits: Tensor,
    labels: Tensor,
    dx: Tensor,
    ignore_index: int,
    z_loss: float,
    smoothing: float,
    reduction: str,
    soft_cap: float,
) -> Steps:
    options = ignore_index, z_loss, smoothing, reduction, soft_cap or None, False
    scores, factor = updated(logits, dx).detach().requires_grad_(), dloss if reduction == "none" else dloss[0]

    def launch() -> None:
        gradient = cross_entropy.cross_entropy_forward(scores, labels, None, *options)[-1]
        cross_entropy.cross_entropy_backward(gradient.detach(), factor, in_place=True)

    yield launch
