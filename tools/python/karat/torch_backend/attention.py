"""Attention through PyTorch's fused kernels, and for the rest through a plain composition.

These kernels return their results, so a benchmark times no copy. A backward runs no forward.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import karat
from karat.torch_backend import attention_composed
from karat.torch_backend.attention_composed import AXES, Case, pack_gradients, unpack
from karat.torch_backend.mapping import EVERY_OPTION, EVERY_PLACEMENT

Results = dict[str, Tensor]
Pass = Callable[..., Results]

aten = torch.ops.aten

FUSED = (
    "dtype=f16,bf16 out_dtype=default dvo=d d%8=0 d<=256 bias_type=none segments=false dropout=0 lse_base=e"
)
TOP_LEFT = "format!=thd mask=none,causal window_left=-1 window_right=-1"


def heads_first(case: Case, *tensors: Tensor) -> list[Tensor]:
    return [tensor.permute(AXES[case["format"]][1]) for tensor in tensors]


def in_format(case: Case, *tensors: Tensor) -> list[Tensor]:
    return [tensor.permute(AXES[case["format"]][0]) for tensor in tensors]


def cudnn_operands(case: Case) -> list[Tensor]:
    q, k, v = heads_first(case, *unpack(case))
    params = torch.backends.cuda.SDPAParams(q, k, v, None, 0.0, False, case["h"] != case["hk"])
    if not q.is_cuda or not torch.backends.cuda.can_use_cudnn_attention(params):
        raise karat.Unsupported("PyTorch does not give this case to cuDNN")
    return [q, k, v]


def cudnn_forward(**case: Any) -> Results:
    o, lse, *_ = aten._scaled_dot_product_cudnn_attention(
        *cudnn_operands(case), None, True, 0.0, case["mask"] == "causal", scale=case["scale"]
    )
    return {"o": in_format(case, o)[0], "lse": lse.flatten(2)}


def cudnn_backward(**case: Any) -> Results:
    dout, o = heads_first(case, case["dout"], case["o"])
    no_seed = dout.new_empty((), dtype=torch.int64)
    gradients = aten._scaled_dot_product_cudnn_attention_backward(
        *(dout, *cudnn_operands(case), o, case["lse"][..., None], no_seed, no_seed, None, None, None),
        *(case["sq"], case["skv"], 0.0, case["mask"] == "causal"),
        scale=case["scale"],
    )
    return pack_gradients(case, in_format(case, *gradients))


class Flash:
    """A case in FlashAttention-2's terms: tokens before heads, and the diagonal at the bottom right."""

    def __init__(self, case: Case) -> None:
        self.case, self.is_thd = case, case["format"] == "thd"
        is_causal = "causal" in case["mask"]
        has_window = max(case["window_left"], case["window_right"]) >= 0
        is_aligned = (case["mask"] if is_causal else case["window_align"]).endswith("bottom_right")
        if not unpack(case)[0].is_cuda:
            raise karat.Unsupported("FlashAttention-2 needs a GPU")
        if "seqlens_q" in case or "offsets_q" in case or "offsets_kv" in case:
            raise karat.Unsupported("FlashAttention-2 takes no padding between sequences")
        if (is_causal or has_window) and not is_aligned and (self.is_thd or case["sq"] != case["skv"]):
            raise karat.Unsupported("FlashAttention-2 aligns masks at the bottom right")
        right = 0 if is_causal else case["window_right"]
        lengths = case.get("cu_seqlens_q"), case.get("cu_seqlens_kv"), case["sq"], case["skv"]
        self.arguments = (*lengths, 0.0, is_causal and not has_window)
        self.options = {"scale": case["scale"]}
        if has_window:
            self.options |= {"window_size_left": case["window_left"], "window_size_right": right}

    def load(self, *tensors: Tensor) -> list[Tensor]:
        return (
            [*tensors] if self.is_thd else [each.transpose(1, 2) for each in heads_first(self.case, *tensors)]
        )

    def lay_out(self, result: Tensor, side: str) -> Tensor:
        if not self.is_thd:
            return in_format(self.case, result.transpose(1, 2))[0]
        is_used = torch.arange(len(result), device=result.device) < self.case[f"cu_seqlens_{side}"][-1]
        return result.where(is_used[:, None, None], 0)


def flash_forward(**case: Any) -> Results:
    flash = Flash(case)
    o, lse, *_ = aten._flash_attention_forward(
        *flash.load(*unpack(case)), *flash.arguments, False, **flash.options
    )
    lse = lse.masked_fill(lse == torch.inf, -torch.inf)  # its mark of a row without keys
    return {"o": flash.lay_out(o, "q"), "lse": lse.T if flash.is_thd else lse}


def flash_backward(**case: Any) -> Results:
    flash = Flash(case)
    lse = case["lse"].masked_fill(case["lse"] == -torch.inf, torch.inf)
    no_seed = lse.new_empty(2, dtype=torch.uint64)
    gradients = aten._flash_attention_backward(
        *flash.load(case["dout"], *unpack(case), case["o"]),
        (lse.T if flash.is_thd else lse).contiguous(),
        *(*flash.arguments, no_seed, no_seed),
        **flash.options,
    )
    sides = zip(gradients, ("q", "kv", "kv"), strict=True)
    return pack_gradients(case, [flash.lay_out(gradient, side) for gradient, side in sides])


def cpu_flash_forward(**case: Any) -> Results:
    torch.backends.mkldnn.enabled = False  # the CPU's bf16 instructions flush subnormals
    o, lse = aten._scaled_dot_product_flash_attention_for_cpu(
        *heads_first(case, *unpack(case)), 0.0, case["mask"] == "causal", scale=case["scale"]
    )
    return {"o": in_format(case, o)[0], "lse": lse}


def summed_heads(h: int, hk: int) -> str:
    """Both GPU kernels round each query head's dk and dv to 16 bits before they add up a group."""
    return "narrow_partial_sums" if h != hk else ""


def declare(op: str, name: str, run: Pass, where: str, allow: str | Callable[..., str] = "") -> None:
    karat.kernel(op, name=name, where=where, allow=allow, arrays="torch", vary_all=True)(run)


# Benchmarks take the first kernel that accepts a case.
if torch.cuda.is_available():
    # A bf16 result below 2^-126 comes out of cuDNN as 0. The gradients' bounds allow for that anyway.
    declare("attention_fwd", "cudnn", cudnn_forward, f"{FUSED} {TOP_LEFT}", "flush_subnormals")
    declare("attention_bwd", "cudnn", cudnn_backward, f"{FUSED} {TOP_LEFT} grad_dtype=default", summed_heads)
    declare("attention_fwd", "flash", flash_forward, FUSED)
    declare("attention_bwd", "flash", flash_backward, f"{FUSED} grad_dtype=default", summed_heads)
else:
    # Its exponential is a short polynomial, which is good for 16-bit results only.
    declare("attention_fwd", "cpu_flash", cpu_flash_forward, f"{FUSED} {TOP_LEFT}", "narrow_intermediates")
declare("attention_fwd", "eager", attention_composed.forward, f"{EVERY_PLACEMENT} {EVERY_OPTION}")
declare("attention_bwd", "eager", attention_composed.backward, f"{EVERY_PLACEMENT} {EVERY_OPTION}")
