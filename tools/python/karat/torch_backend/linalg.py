import torch
from torch import Tensor

from karat.torch_backend.mapping import eager, known_failure
from karat.torch_backend.tensors import fill


def matrices(tensor: Tensor, layout: str) -> Tensor:
    return tensor.mT if layout == "col" else tensor


@eager
def getrf(a: Tensor, lu: Tensor, pivots: Tensor, info: Tensor, layout: str, **_: object) -> None:
    factors = torch.linalg.lu_factor_ex(matrices(a, layout))
    if a.is_cuda and a.shape[1] != a.shape[2] and factors.info.any():
        known_failure("on CUDA, a matrix that is not square is wrongly pivoted after a zero pivot")
    fill((matrices(lu, layout), pivots, info), factors)


def squares_leave_the_range(a: Tensor) -> bool:
    """Whether a column's sum of squares could overflow, or lose bits to underflow."""
    limits, squares = torch.finfo(a.dtype), a.abs().square()
    is_outside = (squares < limits.tiny / limits.eps) | (squares > limits.max / max(a.shape))
    return bool((is_outside & a.isfinite() & (a != 0)).any())


@eager
def geqrf(a: Tensor, qr: Tensor, tau: Tensor, layout: str, **_: object) -> None:
    if a.is_cuda and len(a) > 1 and a.numel() > 0 and squares_leave_the_range(a):
        known_failure("on CUDA, a batch goes to cuBLAS, which squares elements without scaling them")
    fill((matrices(qr, layout), tau), torch.geqrf(matrices(a, layout)))
