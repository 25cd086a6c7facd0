import torch
from torch import Tensor

import karat
from karat.torch_backend.mapping import eager


def set_precision(dtype: str) -> None:
    """Partial sums stay in f32, and only tf32 operands go through TF32."""
    settings = torch.backends.cuda.matmul
    settings.fp32_precision = "tf32" if dtype == "tf32" else "ieee"
    settings.allow_bf16_reduced_precision_reduction = False
    settings.allow_fp16_reduced_precision_reduction = False


def product_in_f32(a: Tensor, b: Tensor) -> Tensor:
    if a.is_cuda and a.dtype != torch.float32:
        return torch.mm(a, b, out_dtype=torch.float32)
    return torch.mm(a.float(), b.float())


@eager
def gemm(
    a: Tensor, b: Tensor, d: Tensor, dtype: str, layout: str, c: Tensor | None = None, **_: object
) -> None:
    if d.is_cuda and max(*a.stride(), *b.stride(), *d.stride()) >= 2**31:
        raise karat.Unsupported("PyTorch gives cuBLAS 32-bit pitches")
    set_precision(dtype)
    a = a.T if layout[0] == "t" else a
    b = b.T if layout[1] == "t" else b
    if d.dtype != a.dtype:
        d.copy_(product_in_f32(a, b) if c is None else product_in_f32(a, b) + c)
    elif c is None:
        torch.mm(a, b, out=d)
    else:
        torch.addmm(c, a, b, out=d)
