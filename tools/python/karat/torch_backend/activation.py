from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from karat.torch_backend.block_scale import COMPILED_CODES, store_result
from karat.torch_backend.mapping import EVERY_OPTION, compiled, eager_with, native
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


def gate_parts(x: Tensor, gate_layout: str) -> tuple[Tensor, Tensor]:
    """The activated columns, and the linear ones."""
    if gate_layout == "interleaved":
        return x[:, 0::2], x[:, 1::2]
    first, second = x.tensor_split(2, dim=1)
    return (first, second) if gate_layout == "act_first" else (second, first)


def activated_first(x: Tensor, gate_layout: str) -> Tensor:
    return x if gate_layout == "act_first" else torch.cat(gate_parts(x, gate_layout), dim=1)


def in_gate_layout(x: Tensor, gate_layout: str) -> Tensor:
    if gate_layout == "interleaved":
        return torch.stack(x.tensor_split(2, dim=1), dim=2).flatten(1)
    return activated_first(x, gate_layout)


def clamped_swiglu(a: Tensor, g: Tensor, *, limit: float, slope: float, offset: float, **_: object) -> Tensor:
    a = a.clamp(max=limit)
    return a * torch.sigmoid(slope * a) * (g.clamp(-limit, limit) + offset)


def clamped_gradient(
    dy: Tensor, a: Tensor, g: Tensor, *, limit: float, slope: float, offset: float, **_: object
) -> Tensor:
    clamped = a.clamp(max=limit)
    da = torch.ops.aten.silu_backward(dy * (g.clamp(-limit, limit) + offset), slope * clamped)
    dg = dy * (clamped * torch.sigmoid(slope * clamped))
    return torch.cat([da.masked_fill(a > limit, 0), dg.masked_fill(g.abs() > limit, 0)], dim=1)


@native(EVERY_OPTION)
@eager_with(where=EVERY_OPTION)
@compiled(f"{EVERY_OPTION} {COMPILED_CODES}")
def activation_fwd(
    x: Tensor,
    y: Tensor | None,
    kind: str,
    relu_nan: str,
    gate_layout: str,
    widen: Widen = to_f32,
    **form: Any,
) -> None:
    if kind == "swiglu_clamped":
        store_result(clamped_swiglu(*gate_parts(widen(x), gate_layout), **form), y, **form)
    else:
        store_result(activate(activated_first(widen(x), gate_layout), kind, relu_nan), y, **form)


@native(EVERY_OPTION)
@eager_with(where=EVERY_OPTION)
@compiled(EVERY_OPTION)
def activation_bwd(
    dy: Tensor,
    x: Tensor,
    dx: Tensor,
    kind: str,
    relu_nan: str,
    gate_layout: str,
    widen: Widen = to_f32,
    **form: Any,
) -> None:
    if kind == "swiglu_clamped":
        result = clamped_gradient(widen(dy), *gate_parts(widen(x), gate_layout), **form)
    else:
        result = gradient(widen(dy), activated_first(widen(x), gate_layout), kind, relu_nan)
    store(in_gate_layout(result, gate_layout), dx, **form)
