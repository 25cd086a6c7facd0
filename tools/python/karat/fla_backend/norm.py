from typing import Any

import torch
from fla.modules.norm import fused_norm_gate, layernorm, layernorm_gated
from torch import Tensor

import karat
from karat._peers import library_kernel as kernel

WEIGHTS = "weight_dtype=f32,f16,bf16 cols<=32768"
ROWS = f"{WEIGHTS} out_dtype=f32,f16,bf16"
RESIDUAL = f"{ROWS} residual_dtype=f32,f16,bf16"
WIDEST_BYTES = 65536
DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def require_short_rows(x: Tensor) -> None:
    if x[0].nbytes > WIDEST_BYTES:
        raise karat.Unsupported("FLA takes rows of up to 64 KiB")


@kernel("layernorm_fwd", "layer_norm", RESIDUAL, "fast_math")
@kernel("rmsnorm_fwd", "layer_norm", RESIDUAL, "fast_math")
def forward(
    x: Tensor,
    gamma: Tensor,
    residual: Tensor | None,
    gate: Tensor | None,
    epsilon: float,
    out_dtype: str,
    gate_kind: str,
    beta: Tensor | None = None,
) -> Any:
    require_short_rows(x)
    options = {
        "eps": epsilon,
        "residual": residual,
        "out_dtype": DTYPES[out_dtype],
        "is_rms_norm": beta is None,
    }
    if gate is None:
        y, mu, rsigma, total = layernorm.layer_norm_fwd(x, gamma, beta, **options)
    else:
        y, mu, rsigma, total = fused_norm_gate.layer_norm_gated_fwd(
            x, gate, gamma, beta, gate_kind, **options
        )
    return {"y": y, "mu": mu, "rsigma": rsigma, "residual_out": total}


@kernel("layernorm_fwd", "mamba_gated", WEIGHTS, "fast_math")
@kernel("rmsnorm_fwd", "mamba_gated", WEIGHTS, "fast_math")
def mamba_gated(
    x: Tensor, gamma: Tensor, gate: Tensor | None, epsilon: float, gate_at: str, beta: Tensor | None = None
) -> Any:
    require_short_rows(x)
    y, mu, rsigma = layernorm_gated.layer_norm_fwd(
        x, gamma, beta, epsilon, gate, norm_before_gate=gate_at == "after", is_rms_norm=beta is None
    )
    return {"y": y, "mu": mu, "rsigma": rsigma}


@kernel("layernorm_bwd", "layer_norm", ROWS, "fast_math")
@kernel("rmsnorm_bwd", "layer_norm", ROWS, "fast_math")
def backward(
    dy: Tensor,
    x: Tensor,
    rsigma: Tensor,
    gamma: Tensor,
    dresidual_out: Tensor | None,
    mu: Tensor | None = None,
) -> Any:
    require_short_rows(x)
    beta = None if mu is None else gamma  # only its dtype is used
    dx, dgamma, dbeta, _ = layernorm.layer_norm_bwd(
        dy, x, gamma, beta, mu, rsigma, dresidual_out, is_rms_norm=mu is None
    )
    return {"dx": dx, "dgamma": dgamma, "dbeta": dbeta}
