from typing import Any

import torch
from torch import Tensor

from karat.torch_backend.mapping import compiled, eager, eager_with, native
from karat.torch_backend.tensors import Widen, fill, store, to_f32

# PyTorch's 16-bit kernels take one dtype throughout.
ONE_DTYPE = "weight_dtype=dtype out_dtype=dtype"
# torch.compile drops a rounding between two steps that it fuses.
UNROUNDED_GAIN = "round_gamma=false"
# On the CPU, layer norm's backward takes mu out of its sums.
CPU_GRADIENT = "" if torch.cuda.is_available() else "expanded_differences"


def gain(gamma: Tensor, widen: Widen, *, zero_centered_gamma: bool, round_gamma: bool, **_: object) -> Tensor:
    if not zero_centered_gamma:
        return widen(gamma)
    return widen(1 + gamma) if round_gamma else 1 + widen(gamma)


def layernorm_weight(weight: Tensor) -> Tensor:
    """On the CPU, the statistics are f32 only if the weights are."""
    return weight if weight.is_cuda else weight.float()


@native(ONE_DTYPE)
@eager
@compiled(UNROUNDED_GAIN)
def layernorm_fwd(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    y: Tensor,
    mu: Tensor,
    rsigma: Tensor,
    widen: Widen = to_f32,
    **case: Any,
) -> None:
    weight, bias = layernorm_weight(gain(gamma, widen, **case)), layernorm_weight(widen(beta))
    result, mean, rstd = torch.native_layer_norm(widen(x), gamma.shape, weight, bias, case["epsilon"])
    store(result, y, **case)
    mu.copy_(mean[:, 0])
    rsigma.copy_(rstd[:, 0])


@native(ONE_DTYPE, CPU_GRADIENT)
@eager_with(CPU_GRADIENT)
@compiled(UNROUNDED_GAIN)
def layernorm_bwd(
    dy: Tensor,
    x: Tensor,
    mu: Tensor,
    rsigma: Tensor,
    gamma: Tensor,
    dx: Tensor,
    dgamma: Tensor,
    dbeta: Tensor,
    widen: Widen = to_f32,
    **case: Any,
) -> None:
    dy, x, weight = widen(dy), widen(x), layernorm_weight(gain(gamma, widen, **case))
    mean, rstd = mu.contiguous()[:, None], rsigma.contiguous()[:, None]
    # Of the bias, only the shape and dtype are used.
    gradients = torch.ops.aten.native_layer_norm_backward(
        dy, x, gamma.shape, mean, rstd, weight, weight, [True, True, True]
    )
    fill((dx, dgamma, dbeta), gradients)


@native(ONE_DTYPE)
@eager
@compiled(UNROUNDED_GAIN)
def rmsnorm_fwd(
    x: Tensor, gamma: Tensor, y: Tensor, rsigma: Tensor, widen: Widen = to_f32, **case: Any
) -> None:
    # The op behind rms_norm, which also returns the statistic.
    result, rstd = torch.ops.aten._fused_rms_norm(
        widen(x), gamma.shape, gain(gamma, widen, **case), case["epsilon"]
    )
    store(result, y, **case)
    rsigma.copy_(rstd[:, 0])


@native(ONE_DTYPE)
@eager
@compiled(UNROUNDED_GAIN)
def rmsnorm_bwd(
    dy: Tensor,
    x: Tensor,
    rsigma: Tensor,
    gamma: Tensor,
    dx: Tensor,
    dgamma: Tensor,
    widen: Widen = to_f32,
    **case: Any,
) -> None:
    dy, x, weight, rstd = widen(dy), widen(x), gain(gamma, widen, **case), rsigma.contiguous()[:, None]
    if x.is_cuda:
        gradients = torch.ops.aten._fused_rms_norm_backward(dy, x, gamma.shape, rstd, weight, [True, True])
    else:  # PyTorch has no such kernel for the CPU
        n, t = x * rstd, dy * weight
        gradients = rstd * (t - n * (t * n).mean(1, keepdim=True)), (dy * n).sum(0)
    fill((dx, dgamma), gradients)
