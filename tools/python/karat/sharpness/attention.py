"""Honest attention, for one sequence and one KV head, and the indexers' logits."""

import numpy as np

from karat._dtypes import Array
from karat.sharpness.arithmetic import Arithmetic, Tensors, dtype_of, rounded

SOFT_CAP = 8


def scale_of(x: Tensors, name: str) -> Array:
    """1 unless the case is in FP8."""
    return x.get(name, np.ones(1, np.float32))


def head(x: Tensors, name: str) -> tuple[Array, Array]:
    """The [tokens, d] codes of a tensor, and their scale."""
    return x[name][0, :, 0], scale_of(x, f"{name}_scale_inv")


def scores(x: Tensors, math: Arithmetic) -> Array:
    (q, q_scale), (k, k_scale) = head(x, "q"), head(x, "k")
    s = math.step(math.step(math.product(q, k) * (q_scale * k_scale)) * q.shape[1] ** -0.5)
    return math.step(s + x["bias"][0, 0]) if "bias" in x else s


def modified(x: Tensors, s: Array, math: Arithmetic) -> tuple[Array, Array]:
    """Scores under ALiBi and the cap, and the cap's derivative. Only the rows with slopes have a cap."""
    if "slopes" not in x:
        return s, np.ones(1, np.float32)
    tanh = math.step(1 - 2 / (1 + math.exp(s * (2 / SOFT_CAP))))
    distances = np.abs(np.subtract.outer(*map(np.arange, s.shape))).astype(np.float32)
    return math.step(math.step(SOFT_CAP * tanh) - x["slopes"][0, 0] * distances), 1 - tanh * tanh


def attend(s: Array, v: Array, math: Arithmetic, p_scale: Array) -> tuple[Array, Array]:
    """softmax(s) @ v and its lse. A flash kernel rounds the weights before it normalises them."""
    largest = s.max(1, keepdims=True)
    weights = math.step(math.exp(math.step(s - largest)))
    total = weights.sum(1, keepdims=True)
    lse = math.step(largest + math.step(np.log(math.step(total))))[:, 0]
    if math.allowance == "narrow_intermediates":
        weights, total = math.step(weights / total), np.ones_like(total)
    return math.split_product(rounded(weights * p_scale, math.dtype), v.T) / (total * p_scale), lse


def attention_fwd(x: Tensors, math: Arithmetic) -> Tensors:
    v, v_scale = head(x, "v")
    s = modified(x, scores(x, math), math)[0]
    if "sinks" in x:
        s, v = np.pad(s, [(0, 0), (0, 1)], constant_values=x["sinks"][0]), np.pad(v, [(0, 1), (0, 0)])
    o, lse = attend(s, v, math, scale_of(x, "p_scale"))
    return {"o": (o * v_scale * scale_of(x, "o_scale"))[None, :, None], "lse": lse[None, None]}


def attention_bwd(x: Tensors, math: Arithmetic) -> Tensors:
    (v, v_scale), (o, o_scale), (dout, dout_scale) = head(x, "v"), head(x, "o"), head(x, "dout")
    s, cap_slopes = modified(x, scores(x, math), math)
    p = math.step(math.exp(s - x["lse"][0, 0, :, None]))
    dp = math.step(math.product(dout, v) * (dout_scale * v_scale))
    delta = (dout * o).sum(1, keepdims=True) * (dout_scale * o_scale)
    ds = math.step(p * (dp - delta))

    def gradient(name: str, weights: Array, weight_scale: Array, weight_dtype: str, source: str) -> Array:
        codes, scale = head(x, source)
        result = math.split_product(rounded(weights * weight_scale, weight_dtype), codes.T)
        stored: Array = result * (scale / weight_scale) * scale_of(x, f"{name}_scale")
        return stored[None, :, None]

    ds_dtype = math.out_dtype if dtype_of(math.out_dtype).itemsize == 1 else math.dtype
    scaled_ds, ds_scale = ds * cap_slopes * v.shape[1] ** -0.5, scale_of(x, "ds_scale")
    return {
        "dq": gradient("dq", scaled_ds, ds_scale, ds_dtype, "k"),
        "dk": gradient("dk", scaled_ds.T, ds_scale, ds_dtype, "q"),
        "dv": gradient("dv", p.T, scale_of(x, "p_scale"), math.dtype, "dout"),
        "dbias": ds[None, None],
    }


def paged_attention(x: Tensors, math: Arithmetic) -> Tensors:
    """For `scale=0.125` and a sequence that fills its table."""

    def tokens(name: str) -> Array:
        codes = x[f"{name}_pages"][0].astype(np.float32)
        values: Array = codes * x[f"{name}_scale"][0, ..., None] if f"{name}_scale" in x else codes
        in_order: Array = values[x["block_tables"][0]]
        return in_order.reshape(-1, codes.shape[-1])

    s = math.step(math.product(x["q"][0], tokens("k"))) * 0.125
    return {"out": attend(s, tokens("v"), math, np.ones(1, np.float32))[0][None]}


def paged_prefill(x: Tensors, math: Arithmetic) -> Tensors:
    """For `scale=0.125`, one head, and one sequence that fills its table."""
    k, v = (
        x[name][0, x["block_tables"][0]].reshape(-1, x[name].shape[-1]) for name in ("k_pages", "v_pages")
    )
    s = math.step(math.product(x["q"][:, 0], k)) * 0.125
    s = np.where(np.tri(len(s), len(k), len(k) - len(s), dtype=bool), s, -np.inf)
    out, lse = attend(s, v, math, np.ones(1, np.float32))
    return {"out": out[:, None], "lse": lse[:, None]}


def mla_attention(x: Tensors, math: Arithmetic) -> Tensors:
    """For `scale=0.0625`, joined tensors, and one sequence that fills its table."""
    kv = x["kv"][x["block_tables"][0]].reshape(-1, x["kv"].shape[-1])
    s = math.step(math.product(x["q"][0], kv)) * 0.0625
    out, lse = attend(s, kv[:, :512], math, np.ones(1, np.float32))
    return {"out": out[None], "lse": lse[None]}


def logits(q: Array, weights: Array, keys: Array, key_scales: Array, math: Arithmetic) -> Array:
    dots = math.step(math.product(q.reshape(-1, q.shape[-1]), keys)).reshape(*q.shape[:2], len(keys))
    result: Array = math.step(weights[:, :, None] * dots.clip(0)).sum(1) * key_scales
    return result


def mqa_logits(x: Tensors, math: Arithmetic) -> Tensors:
    return {"logits": logits(x["q"], x["weights"], x["kv"], x["kv_scale"], math)}


def paged_mqa_logits(x: Tensors, math: Arithmetic) -> Tensors:
    """For `next_n=1` and sequences that fill their tables."""
    head_dim, rows = x["q"].shape[-1], []
    for q, weights, table in zip(x["q"], x["weights"], x["block_tables"], strict=True):
        pages = x["kv_cache"][table]
        codes, scales = np.split(pages, [pages.shape[1] // (head_dim + 4) * head_dim], 1)
        keys = codes.reshape(-1, head_dim).view(dtype_of("e4m3")).astype(np.float32)
        rows.append(logits(q, weights[None], keys, scales.flatten().view(np.float32), math))
    return {"logits": np.concatenate(rows)}
