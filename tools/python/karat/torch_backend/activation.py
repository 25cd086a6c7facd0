from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from karat.torch_backend.mapping import compiled, eager, native
from karat.torch_backend.tensors import Widen, store, to_f32

GATED = {
    "geglu": "gelu",
    "geglu_erf": "gelu_erf",
    "swiglu": "silu",
    "qgeglu": "qgelu",
    "reglu": "relu",
    "sreglu": "srelu",
}
GELU_FORMS = {"gelu": "tanh", "gelu_erf": "none"}
QUICK_GELU_FACTOR = 1.702


def rectify(x: Tensor, relu_nan: str) -> Tensor:
    return torch.relu(x if relu_nan == "propagate" else x.masked_fill(x.isnan(), 0))


def activate(x: Tensor, kind: str, relu_nan: str) -> Tensor:
    if kind in GATED:
        a, g = x.tensor_split(2, dim=1)
        return activate(a, GATED[kind], relu_nan) * g
    if kind in GELU_FORMS:
        return functional.gelu(x, approximate=GELU_FORMS[kind])
    if kind == "silu":
        return functional.silu(x)
    if kind == "qgelu":
        return x * torch.sigmoid(QUICK_GELU_FACTOR * x)
    return rectify(x, relu_nan) if kind == "relu" else rectify(x, relu_nan).square()


def gradient(dy: Tensor, x: Tensor, kind: str, relu_nan: str) -> Tensor:
    if kind in GATED:
        a, g = x.tensor_split(2, dim=1)
        plain = GATED[kind]
        return torch.cat([gradient(dy * g, a, plain, relu_nan), dy * activate(a, plain, relu_nan)], dim=1)
    if kind in GELU_FORMS:
        return torch.ops.aten.gelu_backward(dy, x, approximate=GELU_FORMS[kind])
    if kind == "silu":
        return torch.ops.aten.silu_backward(dy, x)
    if kind == "qgelu":  # its slope is silu's at 1.702 x, which must not overflow
        largest = torch.finfo(x.dtype).max
        return torch.ops.aten.silu_backward(dy, (QUICK_GELU_FACTOR * x).clamp(-largest, largest))
    # PyTorch's gradient of relu selects where the op multiplies, which differs for an infinite or NaN dy.
    positive = rectify(x, relu_nan)
    return dy * (positive.masked_fill(positive > 0, 1) if kind == "relu" else 2 * positive)


@native()
@eager
@compiled()
def activation_fwd(
    x: Tensor, y: Tensor, kind: str, relu_nan: str, widen: Widen = to_f32, **form: Any
) -> None:
    store(activate(widen(x), kind, relu_nan), y, **form)


@native()
@eager
@compiled()
def activation_bwd(
    dy: Tensor, x: Tensor, dx: Tensor, kind: str, relu_nan: str, widen: Widen = to_f32, **form: Any
) -> None:
    store(gradient(widen(dy), widen(x), kind, relu_nan), dx, **form)
