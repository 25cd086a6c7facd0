"""FlashInfer's entry points on the CPU, with its layouts, its base-2 lse and its ranges of arguments."""

import math
import sys
from functools import partial
from itertools import pairwise

import torch
from torch.nn import functional

__version__ = "mock"
__path__ = []
norm = sampling = sys.modules["flashinfer.fused_moe"] = sys.modules[__name__]


def rmsnorm(x, weight, eps, out, offset=0):
    out.copy_(functional.rms_norm(x.float(), weight.shape, weight.float() + offset, eps))


def fused_add_rmsnorm(x, residual, weight, eps, offset=0):
    total = x.float() + residual
    residual.copy_(total)
    rmsnorm(total, weight, eps, x, offset)


def layernorm(x, gamma, beta, eps):
    assert (x.dtype, gamma.dtype) == (torch.bfloat16, torch.float32)
    return functional.layer_norm(x.double(), gamma.shape, gamma.double(), beta.double(), eps).to(x.dtype)


def _and_mul(function, x, out):
    a, g = x.float().chunk(2, dim=1)
    out.copy_(function(a) * g)


gemma_rmsnorm = partial(rmsnorm, offset=1)
gemma_fused_add_rmsnorm = partial(fused_add_rmsnorm, offset=1)
silu_and_mul = partial(_and_mul, functional.silu)
gelu_and_mul = partial(_and_mul, functional.gelu)
gelu_tanh_and_mul = partial(_and_mul, partial(functional.gelu, approximate="tanh"))


def softmax(logits):
    assert logits.ndim == 2
    return logits.softmax(1)


def _rotate(q, k, cos, sin, interleave):
    r = 2 * cos.shape[1]
    m, n = (slice(0, r, 2), slice(1, r, 2)) if interleave else (slice(r // 2), slice(r // 2, r))
    for x in (q, k):
        a, b, c, s = x[..., m].double(), x[..., n].double(), cos[:, None], sin[:, None]
        x[..., m], x[..., n] = a * c - b * s, b * c + a * s


def apply_rope_with_cos_sin_cache_inplace(positions, query, key, head_size, cos_sin_cache, is_neox):
    heads = (x.unflatten(1, (-1, head_size)) for x in (query, key))
    _rotate(*heads, *cos_sin_cache[positions].chunk(2, dim=1), not is_neox)


def apply_rope_pos_ids_inplace(q, k, positions, r, interleave, scale, theta, *llama3):
    w, share = theta ** -(torch.arange(0, r, 2, dtype=torch.float64) / r), 0
    if llama3:
        low, high, context = llama3
        share = ((context * w / math.tau - low) / (high - low)).clamp(0, 1)
    angles = positions[:, None] * w * (share + (1 - share) / scale)
    _rotate(q, k, angles.cos(), angles.sin(), interleave)


apply_llama31_rope_pos_ids_inplace = apply_rope_pos_ids_inplace


def append_paged_kv_cache(k, v, batch_indices, positions, caches, kv_indices, kv_indptr, kv_last_page_len):
    assert batch_indices.min() >= 0 and len(kv_last_page_len) == len(kv_indptr) - 1
    page_size = caches[0].shape[1]
    pages = kv_indices[kv_indptr[batch_indices] + positions // page_size]
    caches[0][pages, positions % page_size], caches[1][pages, positions % page_size] = k, v


def append_paged_mla_kv_cache(ckv, kpe, batch_indices, positions, ckv_cache, kpe_cache, *table):
    assert (ckv.shape[1:], ckv_cache.ndim) == ((512,), 3)
    append_paged_kv_cache(ckv, kpe, batch_indices, positions, (ckv_cache, kpe_cache), *table)


def _softmax_and_lse(z, axis):
    return z.softmax(axis).nan_to_num(), z.logsumexp(axis) / math.log(2)


def merge_states(v, s):
    weights, lse = _softmax_and_lse(s.double() * math.log(2), 1)
    return (weights[..., None] * v).sum(1).to(v.dtype), lse.float()


def merge_state(v_a, s_a, v_b, s_b):
    return merge_states(torch.stack([v_a, v_b], 1), torch.stack([s_a, s_b], 1))


def _attend(q, k, v, sm_scale, q_data_type, causal=False, window_left=-1, logits_soft_cap=0):
    assert q.dtype == q_data_type
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    z = torch.einsum("ihd,jhd->ihj", q.double(), k) * sm_scale
    z = logits_soft_cap * (z / logits_soft_cap).tanh() if logits_soft_cap else z
    behind = torch.arange(len(k) - len(q), len(k))[:, None, None] - torch.arange(len(k))
    is_hidden = (causal & (behind < 0)) | ((window_left >= 0) & (behind > window_left))
    weights, lse = _softmax_and_lse(z.masked_fill(is_hidden, -torch.inf), 2)
    return torch.einsum("ihj,jhd->ihd", weights, v), lse


def _ranges(indptr):
    assert indptr.dtype == torch.int32
    return [slice(*each) for each in pairwise(indptr.tolist())]


class _Wrapper:
    def __init__(self, workspace, **_):
        assert workspace.dtype == torch.uint8

    def plan(self, *arguments, **options):
        self.arguments, self.options = arguments, options


def _attend_to_pages(q, caches, out, qo_indptr, indptr, indices, lengths, **options):
    lse = torch.empty(q.shape[:2])
    for rows, run, length in zip(_ranges(qo_indptr), _ranges(indptr), lengths, strict=True):
        k, v = (cache[indices[run]].flatten(0, 1)[:length] for cache in caches)
        out[rows], lse[rows] = _attend(q[rows], k, v, **options)
    return out, lse


class BatchPrefillWithPagedKVCacheWrapper(_Wrapper):
    def run(self, q, caches, out, return_lse):
        *table, last_page_len, heads, kv_heads, head_dim, page_size = self.arguments
        assert (q.shape[1], *caches[0].shape[1:]) == (heads, page_size, kv_heads, head_dim)
        lengths = (table[1].diff() - 1).clamp(min=0) * page_size + last_page_len
        return _attend_to_pages(q, caches, out, *table, lengths, **self.options)


class BatchDecodeWithPagedKVCacheWrapper(BatchPrefillWithPagedKVCacheWrapper):
    def plan(self, indptr, *arguments, **options):
        super().plan(torch.arange(len(indptr), dtype=torch.int32), indptr, *arguments, **options)


class BatchMLAPagedAttentionWrapper(_Wrapper):
    def run(self, q_nope, q_pe, ckv, kpe, out, return_lse):
        *table, heads, dc, dr, page_size, causal, scale, dtype, _ = self.arguments
        assert (q_pe.shape[1:], ckv.shape[1:]) == ((heads, dr), (page_size, dc))
        q, caches = torch.cat([q_nope, q_pe], 2), (torch.cat([ckv, kpe], 2)[:, :, None], ckv[:, :, None])
        return _attend_to_pages(q, caches, out, *table, sm_scale=scale, q_data_type=dtype, causal=causal)


class BatchPrefillWithRaggedKVCacheWrapper(_Wrapper):
    def run(self, q, k, v, out, return_lse):
        lse = torch.empty(q.shape[:2])
        for rows, keys in zip(*map(_ranges, self.arguments[:2]), strict=True):
            out[rows], lse[rows] = _attend(q[rows], k[keys], v[keys], **self.options)
        return out, lse


class SegmentGEMMWrapper:
    def __init__(self, workspace, backend):
        assert backend in ("sm80", "sm90")

    def run(self, x, weights, batch_size, weight_column_major, out, seg_indptr):
        for rows, weight in zip(_ranges(seg_indptr.int()), weights[:batch_size], strict=True):
            out[rows] = x[rows].double() @ (weight.T if weight_column_major else weight).double()


def top_k(x, k, sorted, tie_break):
    columns = torch.arange(x.shape[1]).flip([0] if tie_break == 2 else [])
    indices = columns[(x[:, columns] + 0).argsort(descending=True, stable=True)[:, :k]]
    return x.gather(1, indices), indices


def top_k_ragged_transform(x, offsets, lengths, k, tie_break, row_starts):
    out = torch.full((len(x), k), -1, dtype=torch.int32)
    for row, length in enumerate(lengths):
        window = x[row, None, 0 if row_starts is None else row_starts[row] :][:, :length]
        out[row, : min(k, length)] = top_k(window, k, False, tie_break)[1] + offsets[row]
    return out


def top_k_page_table_transform(x, table, lengths, k, page_size, page_table_row_starts, **options):
    chosen = top_k_ragged_transform(x, 0 * lengths, lengths, k, **options)
    pages = table.gather(1, chosen.clamp(min=0).long() // page_size)
    return torch.where(chosen < 0, -1, pages * page_size + chosen % page_size)


def _is_top_k(x, top_k):
    assert top_k.min() >= 1 and top_k.max() <= x.shape[1]
    return x >= x.sort(descending=True).values.gather(1, top_k[:, None].long() - 1)


def _is_top_p(probs, top_p):
    ranked = probs.double().sort(descending=True).values
    last = (ranked.cumsum(1)[:, :-1] < top_p[:, None]).sum(1, keepdim=True)
    return (probs >= ranked.gather(1, last)) | (top_p[:, None] >= 1)


def top_k_mask_logits(logits, top_k):
    return logits.masked_fill(~_is_top_k(logits, top_k), -torch.inf)


def top_k_renorm_probs(probs, top_k):
    return functional.normalize(probs * _is_top_k(probs, top_k), 1, eps=0)


def top_p_renorm_probs(probs, top_p):
    return functional.normalize(probs * _is_top_p(probs, top_p), 1, eps=0)


def sampling_from_probs(probs, seed, offset, top_k=None, top_p=None, min_p=None, filter_apply_order="joint"):
    kept = probs if top_k is None else top_k_renorm_probs(probs, top_k)
    kept = (
        kept if top_p is None else kept * _is_top_p(probs if filter_apply_order == "joint" else kept, top_p)
    )
    kept = kept if min_p is None else kept * (probs >= min_p[:, None] * probs.amax(1, keepdim=True))
    generator = torch.Generator().manual_seed(seed + offset)
    return torch.multinomial(kept.nan_to_num(1), 1, generator=generator)[:, 0].int()


top_k_sampling_from_probs = top_p_sampling_from_probs = sampling_from_probs
min_p_sampling_from_probs = top_k_top_p_sampling_from_probs = sampling_from_probs


def sampling_from_logits(logits, **options):
    return sampling_from_probs(logits.softmax(1).nan_to_num(1), **options)


def top_k_top_p_sampling_from_logits(logits, top_k, top_p, indices, order, **state):
    top_k, top_p = (torch.as_tensor(each).expand(len(logits)) for each in (top_k, top_p))
    return sampling_from_logits(logits, top_k=top_k, top_p=top_p, filter_apply_order=order, **state)


def fused_topk_deepseek(logits, bias, n_group, topk_group, topk, factor, values, indices):
    scores = logits.sigmoid()
    grouped = (scores + bias).unflatten(1, (n_group, -1))
    ranks = grouped.topk(2).values.sum(2).argsort(descending=True).argsort()
    indices.copy_(
        grouped.masked_fill(ranks[..., None] >= topk_group, -torch.inf).flatten(1).topk(topk).indices
    )
    picked = scores.gather(1, indices.long())
    values.copy_(picked / picked.sum(1, keepdim=True) * factor)
