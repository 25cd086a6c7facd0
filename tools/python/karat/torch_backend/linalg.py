import torch
from torch import Tensor

from karat.torch_backend.mapping import declare, eager, known_failure
from karat.torch_backend.tensors import fill


def matrices(tensor: Tensor, layout: str) -> Tensor:
    return tensor.mT if layout == "col" else tensor


def getrf(a: Tensor, lu: Tensor, pivots: Tensor, info: Tensor, layout: str, **_: object) -> None:
    factors = torch.linalg.lu_factor_ex(matrices(a, layout))
    has_tiny_pivot = (factors.LU.diagonal(dim1=1, dim2=2).abs() < torch.finfo(a.dtype).tiny).any()
    is_one_square = len(a) == 1 and a.shape[1] == a.shape[2]
    if a.is_cuda and not is_one_square and (has_tiny_pivot or factors.info.any()):
        known_failure("on CUDA, batches and oblong matrices go wrong after a zero or subnormal pivot")
    fill((matrices(lu, layout), pivots, info), factors)


# On CUDA, small batches go to cuBLAS.
declare(getrf, "eager", getrf, allow="modulus_pivots")


def squares_leave_the_range(a: Tensor) -> bool:
    """Whether a column's sum of squares could overflow, or lose bits to underflow."""
    limits, squares = torch.finfo(a.dtype), a.abs().square()
    is_outside = (squares < limits.tiny / limits.eps) | (squares > limits.max / max(a.shape))
    return bool((is_outside & a.isfinite() & (a != 0)).any())


@eager
def geqrf(a: Tensor, qr: Tensor, tau: Tensor, layout: str, **_: object) -> None:
    factors = torch.geqrf(matrices(a, layout))
    # R's diagonal shows the columns of a rank-deficient matrix, which shrink with every step.
    columns = a, factors.a.diagonal(dim1=1, dim2=2)
    if a.is_cuda and len(a) > 1 and any(map(squares_leave_the_range, columns)):
        known_failure("on CUDA, a batch goes to cuBLAS, which squares elements without scaling them")
    fill((matrices(qr, layout), tau), factors)
