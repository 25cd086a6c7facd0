from typing import Any

from liger_kernel.ops import layer_norm, rms_norm
from liger_kernel.ops.utils import calculate_settings
from torch import Tensor

from karat._peers import library_kernel as kernel

ROWS = "cols<=65536 weight_dtype=f32,f16,bf16"


@kernel("layernorm_fwd", "layer_norm", ROWS, "fast_math")
def layernorm_fwd(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> Any:
    y, _, mu, rsigma, *_ = layer_norm.layer_norm_forward(x, gamma, beta, epsilon)
    return {"y": y, "mu": mu, "rsigma": rsigma}


@kernel("layernorm_bwd", "layer_norm", ROWS, "fast_math")
def layernorm_bwd(dy: Tensor, x: Tensor, mu: Tensor, rsigma: Tensor, gamma: Tensor) -> Any:
    # Of the bias, only the dtype is used.
    return layer_norm.layer_norm_backward(dy, x, gamma, gamma, mu, rsigma)


def declare_rms_norm(mode: str, allow: str) -> None:
    @kernel("rmsnorm_fwd", mode, ROWS, allow)
    def forward(x: Tensor, gamma: Tensor, epsilon: float, zero_centered_gamma: bool) -> Any:
        y, _, rsigma, *_ = rms_norm.rms_norm_forward(
            x, gamma, epsilon, float(zero_centered_gamma), mode, None
        )
        return {"y": y, "rsigma": rsigma}

    @kernel("rmsnorm_bwd", mode, ROWS, allow)
    def backward(dy: Tensor, x: Tensor, rsigma: Tensor, gamma: Tensor, zero_centered_gamma: bool) -> Any:
        settings = rms_norm._str_to_casting_mode[mode], *calculate_settings(x.shape[1])
        return rms_norm.rms_norm_backward(
            dy, x, gamma, rsigma, float(zero_centered_gamma), *settings, in_place=False, row_mode=None
        )


declare_rms_norm("gemma", "fast_math")
declare_rms_norm("llama", "fast_math,narrow_intermediates")  # rounds before the gain
