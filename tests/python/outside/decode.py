import ml_dtypes
import numpy as np
from scipy.special import softmax

from outside import outside


def unpaged(pages, table, length):
    """A sequence's tokens from [pages, page_size, ...]."""
    t = np.arange(length)
    return pages[table[t // pages.shape[1]], t % pages.shape[1]]


@outside("paged_attention")
def paged_attention(
    q, k_pages, v_pages, block_tables, lengths, k_scale=None, v_scale=None, scale=1.0, soft_cap=0.0
):
    k_pages = k_pages if k_scale is None else k_pages * k_scale[..., None]
    v_pages = v_pages if v_scale is None else v_pages * v_scale[..., None]
    out = np.zeros_like(q)
    for b in np.flatnonzero(lengths):
        k, v = (
            np.stack([unpaged(each, block_tables[b], lengths[b]) for each in x]) for x in (k_pages, v_pages)
        )
        k, v = (np.repeat(x, q.shape[1] // len(x), axis=0) for x in (k, v))
        z = scale * np.einsum("hp,htp->ht", q[b], k)
        z = soft_cap * np.tanh(z / soft_cap) if soft_cap > 0 else z
        out[b] = np.einsum("ht,htp->hp", softmax(z, axis=1), v)
    return {"out": out}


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
