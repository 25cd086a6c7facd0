"""Attention with every option, from plain f32 operations on whole score matrices."""

import math
from typing import Any

import torch
from torch import Tensor

import karat
from karat.torch_backend.tensors import to_fp8

Case = dict[str, Any]

MOST_PAIRS = 2**27
# In thd, padding many short sequences to the longest can dwarf the tensors.
MOST_PADDED_ELEMENTS = 2**24

# From [b, h, s, d] to a format; each permutation is followed by its inverse.
AXES = {
    "bshd": ((0, 2, 1, 3), (0, 2, 1, 3)),
    "sbhd": ((2, 0, 1, 3), (1, 2, 0, 3)),
    "bhsd": ((0, 1, 2, 3), (0, 1, 2, 3)),
}


def tensor_names(case: Case) -> tuple[str, str, str]:
    """The tensors that hold q, k and v."""
    return {"separate": ("q", "k", "v"), "kv": ("q", "kv", "kv"), "qkv": ("qkv",) * 3}[case["packing"]]


def packed_axis(case: Case) -> int:
    return -4 if case["format"] == "bhsd" else -3


def unpack(case: Case) -> list[Tensor]:
    """Views of q, k and v."""
    return [
        part
        for name in dict.fromkeys(tensor_names(case))
        for part in (case[name].unbind(packed_axis(case)) if len(name) > 1 else [case[name]])
    ]


def pack_gradients(case: Case, gradients: list[Tensor]) -> dict[str, Tensor]:
    return {
        f"d{name}": torch.stack(gradients[-len(name) :], packed_axis(case))
        if len(name) > 1
        else gradients["qkv".index(name)]
        for name in tensor_names(case)
    }


def philox_words(case: Case, device: torch.device) -> Tensor:
    b, h, sq, skv = (case[name] for name in ("b", "h", "sq", "skv"))
    low = 2**32 - 1
    heads, rows, quads = torch.meshgrid(
        [torch.arange(count, device=device) for count in (b * h, sq, (skv + 3) // 4)], indexing="ij"
    )
    words = [quads, rows, heads, torch.full_like(rows, case["offset"])]
    for step in range(10):
        first, second = 0xD2511F53 * words[0], 0xCD9E8D57 * words[2]
        keys = (case["seed"] + step * 0x9E3779B9) & low, ((case["seed"] >> 32) + step * 0xBB67AE85) & low
        mixed = (second >> 32) ^ words[1] ^ keys[0], second, (first >> 32) ^ words[3] ^ keys[1], first
        words = [word & low for word in mixed]
    return torch.stack(words, -1).flatten(-2)[..., :skv].reshape(b, h, sq, skv)


class Side:
    """The queries or the keys. It moves tensors between their format and a zero-padded [b, h, s, d]."""

    def __init__(self, case: Case, side: str, device: torch.device) -> None:
        self.format, self.slot_count = case["format"], case[f"t{side}"]
        self.positions = torch.arange(case[f"s{side}"], device=device)
        self.lengths = case.get(f"seqlens_{side}", torch.full([case["b"]], case[f"s{side}"], device=device))
        if self.format == "thd":
            self.lengths = case[f"cu_seqlens_{side}"].diff()
        self.is_valid = self.positions < self.lengths[:, None]
        if self.format == "thd":
            offsets: Tensor = case.get(f"offsets_{side}", case[f"cu_seqlens_{side}"])
            slots = offsets[:-1, None] + self.positions
            self.slots = slots.where(self.is_valid, self.slot_count)  # padding goes to one extra slot

    def load(self, stored: Tensor, scale_inv: Tensor | float = 1.0) -> Tensor:
        real = stored.float() * scale_inv
        if self.format == "thd":
            return torch.cat([real, real.new_zeros(1, *real.shape[1:])])[self.slots].transpose(1, 2)
        return real.permute(AXES[self.format][1]).where(self.is_valid[:, None, :, None], 0)

    def lay_out(self, result: Tensor) -> Tensor:
        result = result.where(self.is_valid[:, None, :, None], 0)
        if self.format != "thd":
            return result.permute(AXES[self.format][0])
        tokens = result.new_zeros(self.slot_count + 1, result.shape[1], result.shape[3])
        tokens[self.slots] = result.transpose(1, 2)
        return tokens[:-1]


class Composition:
    def __init__(self, case: Case) -> None:
        if case["b"] * case["h"] * case["sq"] * case["skv"] > MOST_PAIRS:
            raise karat.Unsupported(
                f"score matrices of more than {MOST_PAIRS} elements are too large to hold"
            )
        padded = case["b"] * case["h"] * max(case["sq"], case["skv"]) * max(case["d"], case["dvo"])
        if padded > MOST_PADDED_ELEMENTS:
            raise karat.Unsupported(f"sequences are padded to at most {MOST_PADDED_ELEMENTS} elements in all")
        torch.backends.cuda.matmul.fp32_precision = "ieee"
        self.case = case
        stored = unpack(case)
        self.device = stored[0].device
        self.queries, self.keys = Side(case, "q", self.device), Side(case, "kv", self.device)
        self.q, k, v = (
            side.load(part, case.get(f"{name}_scale_inv", 1.0))
            for side, part, name in zip(
                (self.queries, self.keys, self.keys), stored, tensor_names(case), strict=True
            )
        )
        self.k, self.v = (each.repeat_interleave(case["h"] // case["hk"], 1) for each in (k, v))
        self.bias_scale = case["scale"] if case["bias_type"] == "pre_scale" else 1.0
        self.lse_unit = math.log(2) if case["lse_base"] == "2" else 1.0
        scores = case["scale"] * (self.q @ self.k.mT)
        self.cap_slopes: Tensor | float = 1.0
        if case["soft_cap"] > 0:
            tanh = torch.tanh(scores / case["soft_cap"])
            scores, self.cap_slopes = case["soft_cap"] * tanh, 1 - tanh * tanh
        if "slopes" in case:
            scores -= (
                case["slopes"][:, :, None, None] * (self.keys.positions - self.positions()).abs()[:, None]
            )
        if "bias" in case:
            scores += self.bias_scale * case["bias"].float()
        self.scores = scores.where(self.visibility()[:, None], -torch.inf)

    def positions(self) -> Tensor:
        """Of the queries, as [b, sq, 1]."""
        alignment = self.case["mask" if "causal" in self.case["mask"] else "window_align"]
        shifts = (self.keys.lengths - self.queries.lengths) * alignment.endswith("bottom_right")
        return (self.queries.positions + shifts[:, None])[..., None]

    def visibility(self) -> Tensor:
        case, mask = self.case, self.case["mask"]
        visible = self.queries.is_valid[:, :, None] & self.keys.is_valid[:, None, :]
        ahead = self.keys.positions - self.positions()
        if case["chunk"] > 0:
            visible &= self.keys.positions // case["chunk"] == self.positions() // case["chunk"]
        right = 0 if "causal" in mask else case["window_right"]
        if right >= 0:
            visible &= ahead <= right
        if case["window_left"] >= 0:
            visible &= ahead >= -case["window_left"]
        if case["segments"]:
            visible &= case["segment_ids_q"][:, :, None] == case["segment_ids_kv"][:, None, :]
        return visible

    def probabilities(self, lse: Tensor) -> Tensor:
        return (self.scores - lse).exp().where(self.scores != -torch.inf, 0)

    def dropout_factors(self) -> Tensor | float:
        dropout: float = self.case["dropout"]
        if dropout == 0:
            return 1.0
        keeps = self.case.get("keep_mask")
        if keeps is None:
            keeps = philox_words(self.case, self.device) >= int(dropout * 2**32)
        return keeps.float() / (1 - dropout)


def amax(values: Tensor) -> Tensor:
    return (values.abs().amax() if values.numel() > 0 else values.new_zeros(())).reshape(1)


def rounded(case: Case, results: dict[str, Tensor], dtype_name: str) -> dict[str, Tensor]:
    dtypes = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
    if dtype_name in dtypes:
        return {name: result.to(dtypes[dtype_name]) for name, result in results.items()}
    fp8 = torch.float8_e4m3fn if dtype_name == "e4m3" else torch.float8_e5m2
    stored = {name: to_fp8(result * case[f"{name}_scale"], fp8) for name, result in results.items()}
    return stored | {f"{name}_amax": amax(result) for name, result in results.items()}


def forward(**case: Any) -> dict[str, Tensor]:
    attention = Composition(case)
    lse = attention.scores.logsumexp(-1, keepdim=True)
    if "sinks" in case:
        lse = lse.logaddexp(case["sinks"][:, None, None])
    p = attention.probabilities(lse)
    o = attention.queries.lay_out((p * attention.dropout_factors()) @ attention.v)
    lse = attention.queries.lay_out(lse) if case["format"] == "thd" else lse
    results = rounded(case, {"o": o}, case["out_dtype"]) | {"lse": lse[..., 0] / attention.lse_unit}
    return results | ({"p_amax": amax(p)} if "p_scale" in case else {})


def backward(**case: Any) -> dict[str, Tensor]:
    attention = Composition(case)
    queries, keys = attention.queries, attention.keys
    o, dout = (queries.load(case[name], case.get(f"{name}_scale_inv", 1.0)) for name in ("o", "dout"))
    lse = queries.load(case["lse"][..., None]) if case["format"] == "thd" else case["lse"][..., None]
    p, m = attention.probabilities(lse * attention.lse_unit), attention.dropout_factors()
    delta = (dout * o).sum(-1, keepdim=True)
    dscores = p * (m * (dout @ attention.v.mT) - delta)
    ds = (dscores * attention.cap_slopes).where(dscores != 0, 0)
    dk, dv = (
        keys.lay_out(each.unflatten(1, (case["hk"], case["h"] // case["hk"])).sum(2))
        for each in (case["scale"] * (ds.mT @ attention.q), (p * m).mT @ dout)
    )
    dq = queries.lay_out(case["scale"] * (ds @ attention.k))
    results = rounded(case, pack_gradients(case, [dq, dk, dv]), case["grad_dtype"])
    if "bias" in case:
        results["dbias"] = (
            (attention.bias_scale * dscores).sum_to_size(case["bias"].shape).to(case["bias"].dtype)
        )
    if "sinks" in case:
        sinks = case["sinks"][:, None, None]
        counts = queries.is_valid[:, None, :, None] & (sinks > -torch.inf)
        results["dsinks"] = (
            -((sinks - lse * attention.lse_unit).exp() * delta).where(counts, 0).sum((0, 2, 3))
        )
    return results | ({"ds_amax": amax(case["scale"] * ds)} if "ds_scale" in case else {})
