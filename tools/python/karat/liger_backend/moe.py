from liger_kernel.ops import fused_moe
from torch import Tensor

import karat
from karat._kernel import Steps
from karat._peers import library_kernel as kernel

# One block holds a token's routes, or every expert's count, and the loop along a row is unrolled. Larger ones
# take Triton minutes to compile.
ROUTES = "k<=256 e<=4096 ids>=0"
ROWS = "k<=256 n<=16384"


def require_every_route(indices: Tensor, count: int) -> None:
    if ((indices < 0) | (indices >= count)).any():
        raise karat.Unsupported("Liger has no route without an expert")


@kernel("moe_permute", "routing_metadata", f"stable=false {ROUTES}")
def moe_permute(ids: Tensor, e: int) -> Steps:
    require_every_route(ids, e)
    _, offsets, _, order, row_of, *_ = yield lambda: fused_moe.compute_routing_metadata(ids, e)
    return {"order": order, "offsets": offsets, "row_of": row_of.view_as(ids)}


@kernel("moe_combine", "token_aggregation", f"{ROWS} row_of>=0")
def moe_combine(y: Tensor, row_of: Tensor, weights: Tensor) -> Steps:
    require_every_route(row_of, len(y))
    arguments = y, weights.flatten(), row_of.flatten(), *row_of.shape, y.shape[1]
    return (yield lambda: fused_moe._token_aggregation(*arguments))


@kernel("fused_moe", "fused_moe", f"dtype=f16,bf16 kind=swiglu {ROUTES} {ROWS}", "fast_math")
def experts(x: Tensor, w1: Tensor, w2: Tensor, ids: Tensor, weights: Tensor, e: int) -> Steps:
    require_every_route(ids, e)
    return (yield lambda: fused_moe.LigerFusedMoEFunction.apply(x, w1, w2, ids, weights))
