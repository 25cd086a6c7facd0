"""FLA takes a state for each sequence and no slots, so the states are gathered first and scattered after."""

from collections.abc import Callable
from typing import Any

import torch
from fla.modules.causal_conv1d import ops as convolution
from fla.ops import gated_delta_rule, gla, kda, simple_gla
from torch import Tensor
from torch.nn import functional

import karat
from karat._kernel import Steps
from karat._peers import library_kernel as kernel
from karat._peers import updated

CHUNKS = "dtype=f16,bf16 dk<=256"
ANY_FORM = "alias=true beta_dtype=f32,f16,bf16"
ROUNDED = "fast_math,narrow_intermediates"


def gather(state: Tensor, slots: Tensor, has_state: Tensor | None) -> Tensor:
    states = state[slots.clamp(min=0)]
    states[slots < 0 if has_state is None else (slots < 0) | (has_state == 0)] = 0
    return states


def scatter(states: Tensor, slots: Tensor, state: Tensor, state_out: Tensor) -> None:
    updated(state, state_out)[slots[slots >= 0]] = states[slots >= 0]


def with_unused_column(states: Tensor) -> Tensor:
    """FLA's convolutions keep w tokens, of which they never read the oldest."""
    return functional.pad(states, (1, 0))


@kernel("causal_conv1d", "update", "t=b alias=true", "fast_math")
def convolution_update(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor,
    cu_seqlens: Tensor,
    slots: Tensor,
    has_state: Tensor | None,
    state_out: Tensor,
    activation: str,
    w: int,
) -> Steps:
    if (cu_seqlens.diff() != 1).any():
        raise karat.Unsupported("it takes one token of each sequence")
    cache = with_unused_column(gather(state, slots, has_state))

    y, cache = yield lambda: convolution.causal_conv1d_update(
        x, cache, weight=weight, bias=bias, activation=None if activation == "none" else activation
    )
    scatter(cache[..., 1:w], slots, state, state_out)
    return y


@kernel("causal_conv1d", "chunk", "alias=true", "fast_math")
def convolution_chunk(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor,
    cu_seqlens: Tensor,
    slots: Tensor,
    has_state: Tensor | None,
    state_out: Tensor,
    activation: str,
    w: int,
) -> Steps:
    options = {
        "initial_state": with_unused_column(gather(state, slots, has_state)),
        "activation": None if activation == "none" else activation,
        "cu_seqlens": cu_seqlens.long(),
    }

    y, states = yield lambda: convolution.causal_conv1d(
        x[None], weight, bias, output_final_state=True, **options
    )
    scatter(states[..., 1:w], slots, state, state_out)
    return y[0]


def recur(function: Callable[..., Any], tokens: dict[str, Tensor], first: Tensor, **options: Any) -> Steps:
    """Returns the output and the last states."""
    batched = {name: each[None] for name, each in tokens.items()}

    o, states = yield lambda: function(**batched, initial_state=first, output_final_state=True, **options)
    return o[0], states


def declare_delta_rule(name: str, function: Callable[..., Any], where: str, allow: str) -> None:
    @kernel("linear_recurrence", name, f"rule=delta gates=given,raw {ANY_FORM} {where}", allow)
    def delta_rule(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        state: Tensor,
        cu_seqlens: Tensor,
        slots: Tensor,
        has_state: Tensor | None,
        a_log: Tensor | None,
        dt_bias: Tensor | None,
        state_out: Tensor,
        scale: float,
        state_layout: str,
        l2norm: bool,
    ) -> Steps:
        gates = {}
        if dt_bias is not None:
            gates = {
                "use_gate_in_kernel": True,
                "use_beta_sigmoid_in_kernel": True,
                "A_log": a_log,
                "dt_bias": dt_bias.repeat_interleave(g.shape[2]) if g.ndim == 3 else dt_bias,
            }
        o, states = yield from recur(
            function,
            {"q": q, "k": k, "v": v, "g": g, "beta": beta},
            gather(state, slots, has_state),
            scale=scale,
            cu_seqlens=cu_seqlens.long(),
            state_v_first=state_layout == "k_last",
            use_qk_l2norm_in_kernel=l2norm,
            **gates,
        )
        scatter(states, slots, state, state_out)
        return o


def declare_plain_rule(
    name: str, function: Callable[..., Any], where: str, allow: str, decay: str = "g"
) -> None:
    """These take a key head for each value head, and no beta, which therefore goes into v."""

    @kernel("linear_recurrence", name, f"rule=plain {ANY_FORM} {where}", allow)
    def plain_rule(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        state: Tensor,
        cu_seqlens: Tensor,
        slots: Tensor,
        has_state: Tensor | None,
        state_out: Tensor,
        scale: float,
        state_layout: str,
    ) -> Steps:
        q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], dim=1) for x in (q, k))
        written = (v * beta[..., None].float()).to(v.dtype if allow == ROUNDED else torch.float32)
        o, states = yield from recur(
            function,
            {"q": q, "k": k, "v": written, decay: g},
            gather(state, slots, has_state),
            scale=scale,
            cu_seqlens=cu_seqlens.long(),
            state_v_first=state_layout == "k_last",
        )
        scatter(states, slots, state, state_out)
        return o.to(v.dtype)


declare_delta_rule(
    "chunk_gated_delta", gated_delta_rule.chunk_gated_delta_rule, f"decay=head {CHUNKS}", ROUNDED
)
declare_delta_rule("chunk_kda", kda.chunk_kda, f"decay=channel {CHUNKS}", ROUNDED)
declare_plain_rule("chunk_simple_gla", simple_gla.chunk_simple_gla, f"decay=head {CHUNKS}", ROUNDED)
declare_plain_rule("chunk_gla", gla.chunk_gla, f"decay=channel {CHUNKS}", ROUNDED)
declare_delta_rule(
    "recurrent_gated_delta", gated_delta_rule.fused_recurrent_gated_delta_rule, "decay=head", "fast_math"
)
declare_delta_rule("recurrent_kda", kda.fused_recurrent_kda, "decay=channel", "fast_math")
declare_plain_rule("recurrent_simple_gla", simple_gla.fused_recurrent_simple_gla, "decay=head", "fast_math")
declare_plain_rule("recurrent_gla", gla.fused_recurrent_gla, "decay=channel", "fast_math", decay="gk")
