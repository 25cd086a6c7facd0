import ml_dtypes
import numpy as np
from scipy.special import logsumexp, softmax

from outside import outside


def token_addresses(stored, page_size):
    if "slots" in stored:
        return [(i, *divmod(slot, page_size)) for i, slot in enumerate(stored["slots"]) if slot >= 0]
    tables = stored.get("block_tables")
    if tables is None:
        tables = np.split(stored["kv_indices"], stored["kv_indptr"][1:])
    tokens = enumerate(zip(stored["batch_index"], stored["position"], strict=True))
    return [(i, tables[b][at // page_size], at % page_size) for i, (b, at) in tokens if b >= 0]


@outside("kv_append")
def kv_append(stored, page_size, kv_layout="hpsd"):
    caches = {f"{name}_out": each.copy() for name, each in stored.items() if name.endswith("_cache")}
    axes = {"hpsd": "hp2sd", "nhd": "p2shd", "hnd": "p2hsd"}[kv_layout]
    for half, side in enumerate("kv"):
        cache = caches.get("kv_cache_out", caches.get(f"{side}_cache_out"))
        if cache is None:
            cache = np.split(caches["joined_cache_out"], [stored["k"].shape[2]], 3)[half]
        for token, page, slot in token_addresses(stored, page_size):
            index = {"p": page, "s": slot, "2": half}
            row = stored[side][token]
            if cache.itemsize == 1:
                largest, scale = float(ml_dtypes.finfo(cache.dtype).max), stored[f"{side}_scale"]
                if scale.ndim == 3:
                    scale = scale[tuple(index.get(axis, slice(None)) for axis in axes if axis in "hps")]
                row = (row.astype(np.float32) / scale[:, None]).clip(-largest, largest).astype(cache.dtype)
            cache[tuple(index.get(axis, slice(None)) for axis in axes if axis != "2" or cache.ndim == 5)] = (
                row
            )
    return caches


@outside("merge_attention")
def merge_attention(o_parts, lse_parts, lse_base="e", empty="minus_inf"):
    is_empty = np.isinf(lse_parts) if empty == "any_inf" else np.isneginf(lse_parts)
    to_natural = np.log(2) if lse_base == "2" else 1
    z = np.where(is_empty, -np.inf, lse_parts * to_natural)
    terms = np.where(is_empty[..., None], 0, softmax(z, 0)[..., None] * o_parts)
    return {"o": terms.sum(0), "lse": logsumexp(z, 0) / to_natural}
