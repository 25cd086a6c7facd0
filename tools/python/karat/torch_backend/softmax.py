from typing import Any

import torch
from torch import Tensor

from karat.torch_backend.mapping import compiled, eager, native
from karat.torch_backend.tensors import Widen, to_f32

MASK_FILL = -10000


def causally_hidden(x: Tensor, mask: str) -> Tensor:
    rows, cols = x.shape[-2:]
    diagonal = 0 if mask == "causal" else cols - rows
    return torch.ones(rows, cols, dtype=torch.bool, device=x.device).triu(diagonal + 1)


def masked_softmax(z: Tensor, hidden: Tensor, axis: int, mask_fill: str, empty_row: str) -> Tensor:
    if mask_fill == "minus_10000":
        z = z.masked_fill(hidden, MASK_FILL)
        return z.softmax(axis).masked_fill(z.amax(axis, keepdim=True) == MASK_FILL, 0)
    is_empty = hidden.expand_as(z).all(axis, keepdim=True)
    probabilities = z.masked_fill(hidden, -torch.inf).softmax(axis)
    return probabilities.masked_fill(is_empty, 1 / z.shape[axis] if empty_row == "uniform" else 0)


@native()
@eager
@compiled()
def softmax_fwd(
    x: Tensor, y: Tensor, scale: float, axis: int, mask: str, widen: Widen = to_f32, **case: Any
) -> None:
    if x.numel() == 0:
        return
    z = widen(x) * scale
    if mask == "none":
        y.copy_(z.softmax(axis))
        return
    hidden = case["mask_tensor"].bool() if mask == "tensor" else causally_hidden(x, mask)
    y.copy_(masked_softmax(z, hidden, axis, case["mask_fill"], case["empty_row"]))


@native()
@eager
@compiled()
def softmax_bwd(
    dy: Tensor, y: Tensor, dx: Tensor, scale: float, axis: int, mask: str, widen: Widen = to_f32, **_: object
) -> None:
    dy, y = widen(dy), widen(y)
    if mask.startswith("causal"):
        hidden = causally_hidden(y, mask)
        dy, y = dy.masked_fill(hidden, 0), y.masked_fill(hidden, 0)
    result = torch.ops.aten._softmax_backward_data(dy, y, axis, y.dtype) * scale
    dx.copy_(result.masked_fill(hidden, 0) if mask.startswith("causal") else result)
