import torch
from torch import Tensor

from karat.torch_backend.mapping import declare, eager
from karat.torch_backend.tensors import fill


def matrices(tensor: Tensor, layout: str) -> Tensor:
    return tensor.mT if layout == "col" else tensor


def getrf(a: Tensor, lu: Tensor, pivots: Tensor, info: Tensor, layout: str, **_: object) -> None:
    fill((matrices(lu, layout), pivots, info), torch.linalg.lu_factor_ex(matrices(a, layout)))


# On CUDA, small batches go to cuBLAS.
declare(getrf, "eager", getrf, allow="modulus_pivots")


@eager
def geqrf(a: Tensor, qr: Tensor, tau: Tensor, layout: str, **_: object) -> None:
    fill((matrices(qr, layout), tau), torch.geqrf(matrices(a, layout)))
