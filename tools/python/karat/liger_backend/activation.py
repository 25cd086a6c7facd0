from typing import Any

import torch
from liger_kernel.ops import geglu, relu_squared, softmax, swiglu
from liger_kernel.ops.utils import calculate_settings
from torch import Tensor

from karat._kernel import Steps
from karat._peers import library_kernel as kernel

WIDEST = 65536
ROWS = f"cols<={WIDEST}"
# The activation is rounded before the gate multiplies it.
ROUNDED = "fast_math,narrow_intermediates"


def halves(x: Tensor) -> list[Tensor]:
    return [half.clone(memory_format=torch.contiguous_format) for half in x.chunk(2, dim=1)]


@kernel("activation_fwd", "fused_gate_up", f"{ROWS} kind=swiglu", ROUNDED)
def fused_gate_up_fwd(x: Tensor) -> Any:
    return swiglu.swiglu_fused_gate_up_forward(x)[-1]


@kernel("activation_bwd", "fused_gate_up", f"{ROWS} kind=swiglu", ROUNDED)
def fused_gate_up_bwd(dy: Tensor, x: Tensor) -> Any:
    return swiglu.swiglu_fused_gate_up_backward(x, dy)


@kernel("activation_fwd", "gated", f"{ROWS} kind=swiglu,geglu", ROUNDED)
def gated_fwd(x: Tensor, kind: str) -> Steps:
    a, g = halves(x)
    *_, y = yield lambda: (swiglu.swiglu_forward if kind == "swiglu" else geglu.geglu_forward)(a, g)
    return y


@kernel("activation_bwd", "gated", f"{ROWS} kind=swiglu,geglu", ROUNDED)
def gated_bwd(dy: Tensor, x: Tensor, kind: str) -> Steps:
    a, g = halves(x)
    gradients = yield lambda: (swiglu.swiglu_backward if kind == "swiglu" else geglu.geglu_backward)(a, g, dy)
    return torch.cat(gradients, dim=1)


@kernel("activation_fwd", "relu_squared", f"{ROWS} kind=srelu")
def relu_squared_fwd(x: Tensor) -> Any:
    return relu_squared.relu_squared_forward(x)


@kernel("activation_bwd", "relu_squared", f"{ROWS} kind=srelu", "narrow_intermediates")
def relu_squared_bwd(dy: Tensor, x: Tensor) -> Any:
    return relu_squared.relu_squared_backward(x, dy)


@kernel("softmax_fwd", "softmax", allow="fast_math")
def softmax_fwd(x: Tensor) -> Any:
    return softmax._softmax_forward(x)[0]


# It multiplies and sums in the dtype of its inputs.
@kernel("softmax_bwd", "softmax", allow="narrow_intermediates,narrow_partial_sums")
def softmax_bwd(dy: Tensor, y: Tensor, cols: int) -> Any:
    return softmax._softmax_backward(dy, y, *calculate_settings(min(cols, WIDEST)), cols > WIDEST)
