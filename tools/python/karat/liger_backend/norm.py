from typing import Any

import torch
from liger_kernel.ops import fused_add_rms_norm, layer_norm, modulated_rms_norm, rms_norm
from liger_kernel.ops.utils import calculate_settings
from torch import Tensor

import karat
from karat._kernel import Steps
from karat._peers import library_kernel as kernel

WIDTHS = "cols<=65536"
ROWS = f"{WIDTHS} weight_dtype=f32,f16,bf16"


@kernel("layernorm_fwd", "layer_norm", ROWS, "fast_math")
def layernorm_fwd(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> Any:
    y, _, mu, rsigma, *_ = layer_norm.layer_norm_forward(x, gamma, beta, epsilon)
    return {"y": y, "mu": mu, "rsigma": rsigma}


@kernel("layernorm_bwd", "layer_norm", ROWS, "fast_math")
def layernorm_bwd(dy: Tensor, x: Tensor, mu: Tensor, rsigma: Tensor, gamma: Tensor) -> Any:
    # Of the bias, only the dtype is used.
    return layer_norm.layer_norm_backward(dy, x, gamma, gamma, mu, rsigma)


def declare_rms_forward(mode: str, where: str) -> None:
    @kernel("rmsnorm_fwd", mode, where, "fast_math")
    def forward(
        x: Tensor,
        gamma: Tensor,
        residual: Tensor | None,
        epsilon: float,
        zero_centered_gamma: bool,
        norm_input: str,
    ) -> Any:
        options = epsilon, float(zero_centered_gamma), mode
        if residual is None:
            y, _, rsigma, *_ = rms_norm.rms_norm_forward(x, gamma, *options, None)
            return {"y": y, "rsigma": rsigma}
        if norm_input == "exact" and x.element_size() == 2:
            raise karat.Unsupported("it rounds the sum, which is norm_input=rounded")
        y, total, rsigma, *_ = fused_add_rms_norm.fused_add_rms_norm_forward(x, residual, gamma, *options)
        return {"y": y, "rsigma": rsigma, "residual_out": total}


def declare_rms_backward(mode: str, allow: str) -> None:
    @kernel("rmsnorm_bwd", mode, ROWS, allow)
    def backward(
        dy: Tensor,
        x: Tensor,
        rsigma: Tensor,
        gamma: Tensor,
        dresidual_out: Tensor | None,
        zero_centered_gamma: bool,
    ) -> Any:
        code, settings = rms_norm._str_to_casting_mode[mode], calculate_settings(x.shape[1])
        arguments = x, gamma, rsigma, float(zero_centered_gamma), code, *settings
        if dresidual_out is None:
            return rms_norm.rms_norm_backward(dy, *arguments, in_place=False, row_mode=None)
        backward = fused_add_rms_norm.fused_add_rms_norm_backward
        return backward(dy, dresidual_out, *arguments, num_stages=2, in_place=False)[1:]


declare_rms_forward("gemma", ROWS)
declare_rms_forward("llama", f"{WIDTHS} round_before_gain=true")
declare_rms_backward("gemma", "fast_math")
declare_rms_backward("llama", "fast_math,narrow_intermediates")


# It rounds the normalised row, and modulates in the dtype of x.
@kernel("rmsnorm_fwd", "modulated", ROWS, "fast_math,narrow_intermediates")
def modulated(
    x: Tensor,
    gamma: Tensor,
    mod_scale: Tensor | None,
    mod_shift: Tensor | None,
    epsilon: float,
    zero_centered_gamma: bool,
    rows_per_mod: int,
) -> Steps:
    given = mod_shift if mod_scale is None else mod_scale
    if given is None:
        raise karat.Unsupported("it needs mod_scale or mod_shift")
    factors = [torch.zeros_like(given) if mod_scale is None else mod_scale, mod_shift]
    if len(given) > 1 and len(x) % rows_per_mod != 0:  # it takes as many rows of x for each
        rows = torch.arange(len(x), device=x.device) // rows_per_mod
        factors = [None if each is None else each[rows] for each in factors]
    options = epsilon, float(zero_centered_gamma), "gemma"
    y, rsigma, *_ = yield lambda: modulated_rms_norm.modulated_rms_norm_forward(x, gamma, *factors, *options)
    return {"y": y, "rsigma": rsigma}
