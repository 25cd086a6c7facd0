"""Norms, activations and softmax."""

from typing import Any

import flashinfer
from torch import Tensor

from karat._kernel import Steps
from karat.flashinfer_backend.declare import HALVES, kernel

ACTIVATIONS = {"swiglu": "silu_and_mul", "geglu": "gelu_tanh_and_mul", "geglu_erf": "gelu_and_mul"}


@kernel("rmsnorm_fwd", "rmsnorm", HALVES)
def rmsnorm(x: Tensor, gamma: Tensor, y: Tensor, epsilon: float, zero_centered_gamma: bool) -> None:
    (flashinfer.gemma_rmsnorm if zero_centered_gamma else flashinfer.rmsnorm)(x, gamma, epsilon, out=y)


@kernel("layernorm_fwd", "layernorm", "dtype=bf16 weight_dtype=f32")
def layernorm(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> Any:
    return flashinfer.norm.layernorm(x, gamma, beta, epsilon)


# It asserts that a row of x is a multiple of 16 bytes.
@kernel("activation_fwd", "act_and_mul", f"{HALVES} kind={','.join(ACTIVATIONS)} cols%4=0")
def activation(x: Tensor, y: Tensor, kind: str) -> None:
    getattr(flashinfer, ACTIVATIONS[kind])(x, out=y)


@kernel("softmax_fwd", "softmax", "dtype=f32")
def softmax(x: Tensor) -> Steps:
    y = yield lambda: flashinfer.sampling.softmax(x.flatten(0, 2))
    return y.view_as(x)
