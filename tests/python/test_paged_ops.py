"""Paged prefill, MLA and the score modifiers: their typical faults, and their calls in PyTorch and JAX."""

import functools

import numpy as np
import pytest
from package import karat, needs_golden_kernels

F32 = np.float32


def weights_of(scores, sink=-np.inf):
    """Zeros for a row that sees nothing."""
    largest = np.maximum(scores.max(-1, keepdims=True, initial=np.finfo(F32).min), F32(sink))
    weights = np.exp(scores - largest)
    total = weights.sum(-1, keepdims=True) + np.exp(F32(sink) - largest)
    return weights / np.where(total == 0, 1, total)


def sink_counts_in_every_split(q, k, v, scale, faulty, sinks=None):
    splits = -(-k.shape[1] // 32) if faulty else 1
    scores = F32(scale) * (q[0, :, 0] @ k[0, :, 0].T)
    return {"o": (weights_of(scores, sinks[0] + np.log(splits)) @ v[0, :, 0])[None, :, None]}


def prefill_masks_from_the_top_left(q, k_pages, v_pages, lengths, block_tables, cu_seqlens_q, varlen, faulty):
    out = np.zeros((*q.shape[:2], v_pages.shape[3]), F32)
    for length, table, first, end in zip(lengths, block_tables, cu_seqlens_q, cu_seqlens_q[1:], strict=False):
        column, slot = np.divmod(np.arange(length), k_pages.shape[2])
        k, v = k_pages[0, table[column], slot], v_pages[0, table[column], slot]
        sees = np.tri(end - first, length, 0 if faulty and end - first > 1 else length - (end - first), bool)
        out[first:end] = weights_of(np.where(sees[:, None], q[first:end] @ k.T, -np.inf)) @ v
    return out


def sparse_row_ends_at_its_first_gap(q, kv, indices, scale, dc, faulty):
    out = np.zeros((*q.shape[:2], dc), F32)
    for i, row in enumerate(indices):
        listed = np.logical_and.accumulate(row >= 0) if faulty else row >= 0
        tokens = kv.reshape(-1, kv.shape[2])[row[listed]]
        out[i] = weights_of(F32(scale) * (q[i] @ tokens.T)) @ tokens[:, :dc]
    return out


FAULTS = {
    "attention_fwd": (sink_counts_in_every_split, "b=1 h=1 sq<=100 skv<=300 sinks.present=true"),
    "paged_attention": (prefill_masks_from_the_top_left, "varlen=true kv_heads=1 heads<=4 tq<=100"),
    "mla_attention": (sparse_row_ends_at_its_first_gap, "table=sparse packing=joined tq<=20 h<=4"),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("op", FAULTS)
def test_default_fuzzing_finds_the_typical_fault_and_passes_the_repair(op):
    kernel, where = FAULTS[op]
    options = {"where": f"dtype=f32 {where}", "cases": 40, "fail_fast": True}
    assert not karat.fuzz(op, functools.partial(kernel, faulty=True), **options).ok
    repaired = karat.fuzz(op, functools.partial(kernel, faulty=False), **options)
    assert repaired.ok and repaired.passed >= 35, repaired


@needs_golden_kernels
@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_tables_and_queries_follow_from_the_tensors(framework):
    if framework == "torch":
        torch = pytest.importorskip("torch")
        ops, convert = karat.torch.ops, torch.from_numpy
    else:
        import jax.numpy as jnp

        ops, convert = karat.jax, jnp.asarray
    random = np.random.default_rng(0)
    q, cache = random.standard_normal((3, 2, 8), F32), random.standard_normal((4, 2, 1, 8), F32)
    table = {
        "kv_indptr": [0, 1, 3],
        "kv_indices": [3, 0, 2],
        "last_page_len": [2, 1],
        "cu_seqlens_q": [0, 1, 3],
    }
    table = {name: convert(np.array(values, np.int32)) for name, values in table.items()}
    out, lse = ops.paged_attention(
        convert(q), convert(cache), convert(cache), **table, kv_layout="nhd", with_lse=True
    )

    # With one head of keys that are their own values, MLA over the same tokens is the same.
    indices = np.array([[6, 7, -1], [0, -1, 1], [4, 1, 0]], np.int32)
    same, same_lse = ops.mla_attention(
        q=convert(q),
        kv=convert(cache[:, :, 0]),
        indices=convert(indices),
        dc=8,
        dr=0,
        scale=1.0,
        with_lse=True,
    )
    np.testing.assert_allclose(np.asarray(out), np.asarray(same), atol=1e-5)
    np.testing.assert_allclose(np.asarray(lse), np.asarray(same_lse), atol=1e-5)
    np.testing.assert_allclose(
        np.asarray(out)[0], weights_of(q[0] @ cache[3, :, 0].T) @ cache[3, :, 0], atol=1e-5
    )
