import ml_dtypes
import numpy as np
from scipy.special import logsumexp

from outside import outside, takes_everything


def unpaged(pages, table, length):
    """A sequence's tokens from [pages, page_size, ...]."""
    t = np.arange(length)
    return pages[table[t // pages.shape[1]], t % pages.shape[1]]


DEFAULTS = {
    **{"scale": 1.0, "soft_cap": 0.0, "causal": True, "window_left": -1, "chunk": 0, "index_block": 1},
    **{"kv_layout": "hpsd", "with_lse": False, "lse_base": "e", "dc": 512},
}
OPTIONAL = [
    *("q", "k_pages", "v_pages", "kv_pages", "k_scale", "v_scale", "q_nope", "q_pe", "ckv", "kpe", "kv"),
    *("lengths", "block_tables", "kv_indptr", "kv_indices", "last_page_len", "indices", "cu_seqlens_q"),
    *("slopes", "sinks"),
]


def sequences(case, pages, page_size):
    """Each sequence's rows of q, and its tokens' places."""
    places = np.arange(pages * page_size).reshape(pages, page_size)
    if "indices" in case:
        tokens = [places.reshape(-1, case["index_block"])[row[row >= 0]].ravel() for row in case["indices"]]
    elif "kv_indptr" in case:
        tables = np.split(case["kv_indices"], case["kv_indptr"][1:])
        tokens = [
            unpaged(places, table, (len(table) - 1) * page_size + last if len(table) else 0)
            for table, last in zip(tables, case["last_page_len"], strict=False)
        ]
    else:
        tokens = [unpaged(places, *each) for each in zip(case["block_tables"], case["lengths"], strict=True)]
    totals = case.get("cu_seqlens_q", np.arange(len(tokens) + 1))
    return zip(map(slice, totals, totals[1:]), tokens, strict=True)


def attend(case, q, k, v):
    """k and v are [kv_heads, pages, page_size, width]."""
    out, lse = np.zeros((*q.shape[:2], v.shape[-1])), np.zeros(q.shape[:2])
    sinks = case.get("sinks", np.full(q.shape[1], -np.inf))[:, None, None]
    for b, (rows, places) in enumerate(sequences(case, *k.shape[1:3])):
        keys, values = (
            np.repeat(x.reshape(len(x), -1, x.shape[-1])[:, places], q.shape[1] // len(x), 0) for x in (k, v)
        )
        z = case["scale"] * np.einsum("ihp,hjp->hij", q[rows], keys)
        z = case["soft_cap"] * np.tanh(z / case["soft_cap"]) if case["soft_cap"] > 0 else z
        p, j = np.ogrid[len(places) - len(q[rows]) : len(places), : len(places)]
        if "slopes" in case:
            z -= case["slopes"][b % len(case["slopes"]), :, None, None] * np.abs(p - j)
        hidden = (j > p) & case["causal"] | (j < p - case["window_left"]) & (case["window_left"] >= 0)
        if case["chunk"] > 0:
            hidden |= j // case["chunk"] != p // case["chunk"]
        z = np.concatenate([np.where(hidden, -np.inf, z), np.broadcast_to(sinks, (*z.shape[:2], 1))], 2)
        total = logsumexp(z, 2, keepdims=True)
        out[rows] = np.einsum("hij,hjp->ihp", np.exp(z[..., :-1] - np.nan_to_num(total)), values)
        lse[rows] = total[..., 0].T / (np.log(2) if str(case["lse_base"]) == "2" else 1)
    return {"out": out} | ({"lse": lse} if case["with_lse"] else {})


@outside("paged_attention")
@takes_everything(OPTIONAL, DEFAULTS)
def paged_attention(case):
    axes = {"hpsd": "hps", "nhd": "psh", "hnd": "phs"}[case["kv_layout"]]
    if "kv_pages" in case:
        case["k_pages"], case["v_pages"] = np.moveaxis(case["kv_pages"], axes.index("p") + 1, 0)

    def real(side):
        scale = case.get(f"{side}_scale", np.ones(1))
        scale = scale[:, None, None] if scale.ndim == 1 else np.einsum(f"{axes}->hps", scale)
        return np.einsum(f"{axes}d->hpsd", case[f"{side}_pages"]) * scale[..., None]

    return attend(case, case["q"], real("k"), real("v"))


@outside("mla_attention")
@takes_everything(OPTIONAL, DEFAULTS)
def mla_attention(case):
    q = case["q"] if "q" in case else np.concatenate([case["q_nope"], case["q_pe"]], 2)
    kv = case["kv"] if "kv" in case else np.concatenate([case["ckv"], case["kpe"]], 2)
    return attend(case, q, kv[None], kv[None, ..., : case["dc"]])


def scores(q, weights, keys, scales):
    return np.einsum("h,hj,j->j", weights, np.maximum(q @ keys.T, 0), scales)


@outside("mqa_logits")
def mqa_logits(q, kv, kv_scale, weights, k_start, k_end, max_seqlen_k=0):
    logits = np.full((len(q), max_seqlen_k or len(kv)), -np.inf)
    for i, window in enumerate(map(slice, k_start, k_end)):
        row = scores(q[i], weights[i], kv[window], kv_scale[window])
        logits[i, slice(len(row)) if max_seqlen_k else window] = row
    return {"logits": logits}


@outside("paged_mqa_logits")
def paged_mqa_logits(q, kv_cache, weights, lengths, block_tables, page_size, max_len=None):
    batch, next_n, _, head_dim = q.shape
    page = np.dtype([("values", "u1", (page_size, head_dim)), ("scales", "<f4", (page_size,))])
    pages = np.frombuffer(kv_cache.tobytes(), page)
    values = pages["values"].view(ml_dtypes.float8_e4m3fn).astype(np.float64)
    if lengths.ndim == 1:
        lengths = np.maximum(lengths[:, None] + np.arange(1 - next_n, 1), 0)
    logits = np.full((batch * next_n, max_len or block_tables.shape[1] * page_size), -np.inf)
    for row, ((b, u), length) in enumerate(np.ndenumerate(lengths)):
        keys, scales = (unpaged(x, block_tables[b], length) for x in (values, pages["scales"]))
        logits[row, :length] = scores(q[b, u], weights[row], keys, scales)
    return {"logits": logits}
