from typing import Any

import torch
from torch import Tensor

from karat.torch_backend.activation import gradient
from karat.torch_backend.mapping import compiled, eager
from karat.torch_backend.tensors import store


@eager
def add(a: Tensor, b: Tensor, y: Tensor, **_: object) -> None:
    torch.add(a, b, out=y)


@eager
@compiled()
def quantize(x: Tensor, y: Tensor, **form: Any) -> None:
    store(x, y, **form)


@eager
@compiled()
def dequantize(x: Tensor, scale_inv: Tensor, y: Tensor, **_: object) -> None:
    y.copy_(x.float() * scale_inv)


@eager
@compiled()
def transpose(x: Tensor, y: Tensor, **_: object) -> None:
    y.copy_(x.T)


@eager
@compiled()
def cast_transpose(y: Tensor, y_t: Tensor, fusion: str, dbias: Tensor | None = None, **case: Any) -> None:
    result = case["x" if fusion == "none" else "dy"].float()
    if fusion in ("dact_dbias", "dgated"):
        result = gradient(result, case["x"].float(), case["kind"], case["relu_nan"])
    y_t.copy_(store(result, y, **case).T)
    if dbias is not None:
        dbias.copy_(result.sum(0))
