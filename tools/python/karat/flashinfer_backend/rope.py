import flashinfer
from torch import Tensor

from karat._kernel import Steps
from karat._peers import updated
from karat.flashinfer_backend.declare import HALVES, HEAD_SIZES, kernel, spare_the_gpu

IN_PLACE = f"{HALVES} has_k=true index_dtype=i64,i32 alias=true"


@kernel("rope", "cos_sin_cache", f"{IN_PLACE} source=table table_dtype=f32")
def from_table(
    q: Tensor,
    k: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    q_out: Tensor,
    k_out: Tensor,
    d: int,
    rotary_dim: int,
    style: str,
) -> Steps:
    spare_the_gpu(d % 32 == rotary_dim % 32 == 0, len(q))
    q, k, table = updated(q, q_out).flatten(1), updated(k, k_out).flatten(1), cos_sin
    yield lambda: flashinfer.apply_rope_with_cos_sin_cache_inplace(positions, q, k, d, table, style == "half")


@kernel("rope", "pos_ids", f"{IN_PLACE} source=computed,llama3 d={HEAD_SIZES}")
def computed(
    q: Tensor,
    k: Tensor,
    positions: Tensor,
    q_out: Tensor,
    k_out: Tensor,
    rotary_dim: int,
    style: str,
    source: str,
    factor: float,
    theta: float,
    low: float,
    high: float,
    context: float,
) -> Steps:
    spare_the_gpu(rotary_dim % 32 == 0, len(q))
    arguments = updated(q, q_out), updated(k, k_out), positions, rotary_dim, style == "interleaved"
    if source == "computed":
        yield lambda: flashinfer.apply_rope_pos_ids_inplace(*arguments, factor, theta)
    else:
        yield lambda: flashinfer.apply_llama31_rope_pos_ids_inplace(
            *arguments, factor, theta, low, high, context
        )
