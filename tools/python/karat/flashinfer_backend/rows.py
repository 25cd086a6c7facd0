"""Norms, activations and softmax."""

from typing import Any

import flashinfer
from torch import Tensor

from karat._kernel import Steps
from karat._peers import updated
from karat.flashinfer_backend.declare import HALVES, kernel, spare_the_gpu

ACTIVATIONS = {"swiglu": "silu_and_mul", "geglu": "gelu_tanh_and_mul", "geglu_erf": "gelu_and_mul"}


@kernel("rmsnorm_fwd", "rmsnorm", f"{HALVES} alias=true")
def rmsnorm(
    x: Tensor,
    gamma: Tensor,
    residual: Tensor | None,
    y: Tensor,
    residual_out: Tensor | None,
    epsilon: float,
    zero_centered_gamma: bool,
) -> Steps:
    family = "gemma_" * zero_centered_gamma
    if residual is None:
        yield lambda: getattr(flashinfer, f"{family}rmsnorm")(x, gamma, epsilon, out=y)
    else:
        in_place = updated(x, y), updated(residual, residual_out)
        yield lambda: getattr(flashinfer, f"{family}fused_add_rmsnorm")(*in_place, gamma, epsilon)


@kernel("layernorm_fwd", "layernorm", "dtype=bf16 weight_dtype=f32")
def layernorm(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> Any:
    return flashinfer.norm.layernorm(x, gamma, beta, epsilon)


# It asserts that a row of x is a multiple of 16 bytes.
@kernel("activation_fwd", "act_and_mul", f"{HALVES} kind={','.join(ACTIVATIONS)} cols%4=0")
def activation(x: Tensor, y: Tensor, rows: int, cols: int, kind: str) -> None:
    spare_the_gpu(cols % 8 == 0, rows)
    getattr(flashinfer, ACTIVATIONS[kind])(x, out=y)


@kernel("softmax_fwd", "softmax", "dtype=f32")
def softmax(x: Tensor) -> Steps:
    y = yield lambda: flashinfer.sampling.softmax(x.flatten(0, 2))
    return y.view_as(x)
