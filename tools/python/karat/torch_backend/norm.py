from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from karat.torch_backend.block_scale import COMPILED_CODES, store_result
from karat.torch_backend.mapping import EVERY_OPTION, compiled, eager_with, native
from karat.torch_backend.tensors import Widen, fill, to_f32

# PyTorch's 16-bit kernels take one dtype throughout.
ONE_DTYPE = f"{EVERY_OPTION} weight_dtype=dtype out_dtype=dtype"
# torch.compile drops a rounding between two steps that it fuses.
UNROUNDED_GAIN = f"{EVERY_OPTION} round_gamma=false"
COMPILED_FORWARD = f"{UNROUNDED_GAIN} norm_input=exact round_before_gain=false {COMPILED_CODES}"
# On the CPU, layer norm's backward takes mu out of its sums.
CPU_GRADIENT = "" if torch.cuda.is_available() else "expanded_differences"


def gain(gamma: Tensor, widen: Widen, *, zero_centered_gamma: bool, round_gamma: bool, **_: object) -> Tensor:
    if not zero_centered_gamma:
        return widen(gamma)
    return widen(1 + gamma) if round_gamma else 1 + widen(gamma)


def layernorm_weight(weight: Tensor) -> Tensor:
    """On the CPU, the statistics are f32 only if the weights are."""
    return weight if weight.is_cuda else weight.float()


def gated(values: Tensor, place: str, widen: Widen, case: dict[str, Any]) -> Tensor:
    if case.get("gate") is None or case["gate_at"] != place:
        return values
    gate = widen(case["gate"])
    return values * (functional.silu(gate) if case["gate_kind"] == "silu" else gate.sigmoid())


def norm_input(x: Tensor, widen: Widen, case: dict[str, Any]) -> Tensor:
    """Also writes `residual_out`."""
    t = widen(x)
    if case.get("residual") is not None:
        t = t + widen(case["residual"])
        case["residual_out"].copy_(t)
        t = widen(case["residual_out"]) if case["norm_input"] == "rounded" else t
    return gated(t, "before", widen, case)


def finish(result: Tensor, y: Tensor | None, widen: Widen, case: dict[str, Any]) -> None:
    def modulation(name: str) -> Tensor:
        return widen(case[name])[torch.arange(len(result), device=result.device) // case["rows_per_mod"]]

    result = gated(result, "after", widen, case)
    if case.get("mod_scale") is not None:
        result = result * (1 + modulation("mod_scale"))
    if case.get("mod_shift") is not None:
        result = result + modulation("mod_shift")
    store_result(result, y, **case)


def residual_gradient(dx: Tensor, widen: Widen, case: dict[str, Any]) -> Tensor:
    return dx if case.get("dresidual_out") is None else dx + widen(case["dresidual_out"])


@native(f"{ONE_DTYPE} residual_dtype=dtype")
@eager_with(where=EVERY_OPTION)
@compiled(COMPILED_FORWARD)
def layernorm_fwd(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    y: Tensor | None,
    mu: Tensor,
    rsigma: Tensor,
    widen: Widen = to_f32,
    **case: Any,
) -> None:
    t = norm_input(x, widen, case)
    weight, bias = layernorm_weight(gain(gamma, widen, **case)), layernorm_weight(widen(beta))
    if case["round_before_gain"]:
        ones = torch.ones_like(weight)
        n, mean, rstd = torch.native_layer_norm(t, gamma.shape, ones, None, case["epsilon"])
        result = n.to(gamma.dtype) * weight + bias
    else:
        result, mean, rstd = torch.native_layer_norm(t, gamma.shape, weight, bias, case["epsilon"])
    finish(result, y, widen, case)
    mu.copy_(mean[:, 0])
    rsigma.copy_(rstd[:, 0])


@native(ONE_DTYPE, CPU_GRADIENT)
@eager_with(CPU_GRADIENT, EVERY_OPTION)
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
    fill((dx, dgamma, dbeta), (residual_gradient(gradients[0], widen, case), *gradients[1:]))


@native(f"{ONE_DTYPE} residual_dtype=dtype")
@eager_with(where=EVERY_OPTION)
@compiled(COMPILED_FORWARD)
def rmsnorm_fwd(
    x: Tensor, gamma: Tensor, y: Tensor | None, rsigma: Tensor, widen: Widen = to_f32, **case: Any
) -> None:
    weight, is_rounded = gain(gamma, widen, **case), case["round_before_gain"]
    # The op behind rms_norm, which also returns the statistic.
    result, rstd = torch.ops.aten._fused_rms_norm(
        norm_input(x, widen, case), gamma.shape, None if is_rounded else weight, case["epsilon"]
    )
    finish(result.to(gamma.dtype) * weight if is_rounded else result, y, widen, case)
    rsigma.copy_(rstd[:, 0])


@native(ONE_DTYPE)
@eager_with(where=EVERY_OPTION)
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
    fill((dx, dgamma), (residual_gradient(gradients[0], widen, case), gradients[1]))
