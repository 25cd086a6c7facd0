"""FLA's causal attention. Its lse is in base 2, with the tokens before the heads."""

import math

from fla.ops.attn import parallel
from torch import Tensor

from karat._kernel import Steps
from karat._peers import library_kernel as kernel

CAUSAL = "dtype=f16,bf16 mask=causal skv=sq d<=256"


def window_of(window_left: int) -> int | None:
    return None if window_left < 0 else window_left + 1


def in_base_2(sinks: Tensor | None) -> Tensor | None:
    return None if sinks is None else sinks / math.log(2)


def unit_of(lse_base: str) -> float:
    return 1 if lse_base == "2" else math.log(2)


@kernel("attention_fwd", "parallel", CAUSAL, "fast_math")
def forward(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, scale: float, window_left: int, lse_base: str
) -> Steps:
    options = in_base_2(sinks), scale, window_of(window_left)
    o, lse = yield lambda: parallel.parallel_attn_fwd(q, k, v, None, *options)
    return o, lse.mT * unit_of(lse_base)


@kernel("attention_bwd", "parallel", CAUSAL, "fast_math")
def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    o: Tensor,
    lse: Tensor,
    dout: Tensor,
    sinks: Tensor | None,
    scale: float,
    window_left: int,
    lse_base: str,
) -> Steps:
    arguments = q, k, v, o, None, (lse.mT / unit_of(lse_base)).contiguous(), dout
    options = in_base_2(sinks), scale, window_of(window_left)
    dq, dk, dv, _, dsinks = yield lambda: parallel.parallel_attn_bwd(*arguments, *options)
    return {"dq": dq.to(q.dtype), "dk": dk.to(q.dtype), "dv": dv.to(q.dtype), "dsinks": dsinks}
