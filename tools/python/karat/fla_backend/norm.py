from typing import Any

import torch
from fla.modules.norm import layernorm
from torch import Tensor

import karat
from karat._peers import library_kernel as kernel

ROWS = "weight_dtype=f32,f16,bf16 out_dtype=f32,f16,bf16 cols<=32768"
WIDEST_BYTES = 65536
DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def require_short_rows(x: Tensor) -> None:
    if x[0].nbytes > WIDEST_BYTES:
        raise karat.Unsupported("FLA takes rows of up to 64 KiB")


@kernel("layernorm_fwd", "layer_norm", ROWS, "fast_math")
@kernel("rmsnorm_fwd", "layer_norm", ROWS, "fast_math")
def forward(x: Tensor, gamma: Tensor, epsilon: float, out_dtype: str, beta: Tensor | None = None) -> Any:
    require_short_rows(x)
    y, mu, rsigma, _ = layernorm.layer_norm_fwd(
        x, gamma, beta, epsilon, out_dtype=DTYPES[out_dtype], is_rms_norm=beta is None
    )
    return {"y": y, "mu": mu, "rsigma": rsigma}


@kernel("layernorm_bwd", "layer_norm", ROWS, "fast_math")
@kernel("rmsnorm_bwd", "layer_norm", ROWS, "fast_math")
def backward(dy: Tensor, x: Tensor, rsigma: Tensor, gamma: Tensor, mu: Tensor | None = None) -> Any:
    require_short_rows(x)
    beta = None if mu is None else gamma  # only its dtype is used
    dx, dgamma, dbeta, _ = layernorm.layer_norm_bwd(dy, x, gamma, beta, mu, rsigma, is_rms_norm=mu is None)
    return {"dx": dx, "dgamma": dgamma, "dbeta": dbeta}
