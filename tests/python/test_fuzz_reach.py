"""Faults that small random cases never show. Each kernel takes `faulty`, and is right without it."""

import functools

import numpy as np
import pytest
from package import karat

F32 = np.float32


def gemm_skips_a_deep_tile(a, b, faulty):
    """Only the tiled path, and only once its counter of steps along k has passed 63."""
    a, b = a.astype(F32), b.astype(F32)
    if faulty and len(a) >= 64 and len(b) >= 64:
        a[:, 4096:4160] = 0
    return a @ b.T


def attention_forgets_to_rescale(q, k, v, o, lse, scale, faulty):
    """With full-width heads, keys are split in runs of 2048, whose sums are merged unweighted."""
    q, k, v = (x.astype(F32).transpose(0, 2, 1, 3) for x in (q, k, v))
    k, v = (x.repeat(q.shape[1] // x.shape[1], 1) for x in (k, v))
    s = q @ k.swapaxes(2, 3) * F32(scale)
    peak = s.max(3, keepdims=True)
    p = np.exp(s - peak)
    lse[...] = (peak + np.log(p.sum(3, keepdims=True)))[..., 0]
    if faulty and q.shape[3] >= 64 and s.shape[3] > 2048:
        p[..., 2048:] = np.exp(s[..., 2048:] - s[..., 2048:].max(3, keepdims=True))
    o[...] = (p @ v / p.sum(3, keepdims=True)).transpose(0, 2, 1, 3)


def rmsnorm_has_a_short_cache(x, gamma, epsilon, faulty):
    """A block that takes several rows keeps 4096 weights in shared memory."""
    rsigma = 1 / np.sqrt((x * x).mean(1) + F32(epsilon))
    if faulty and len(x) >= 128:
        gamma = gamma[np.arange(len(gamma)) % 4096]
    return x * rsigma[:, None] * gamma, rsigma


def einsum_counts_groups_in(index_type):
    def einsum(a, b, faulty):
        groups = np.arange(len(b)).astype(index_type if faulty else int)
        return np.einsum("mgk,gnk->mgn", a, b[groups], optimize=True)

    return einsum


def paged_attention_packs_the_slot(q, k_pages, v_pages, lengths, block_tables, page_size, out, faulty):
    """A token's slot in its page is kept in 7 bits."""
    for b, length in enumerate(lengths):
        page, slot = np.divmod(np.arange(length), page_size)
        k, v = (x[:, block_tables[b, page], slot % 128 if faulty else slot] for x in (k_pages, v_pages))
        s = q[b].reshape(len(k), -1, q.shape[2]) @ k.swapaxes(1, 2)
        p = np.exp(s - s.max(2, keepdims=True, initial=-np.inf))
        out[b] = (p @ v / p.sum(2, keepdims=True)).reshape(out[b].shape) if length else 0


def add_has_32_bit_offsets(a, b, faulty):
    wraps = faulty and (len(b) - 1) * (b.strides[0] // b.itemsize) >= 2**31
    return a + (np.roll(b, 1) if wraps else b)


def softmax_starts_from(floor):
    """The running maximum of the first 32 scores starts at `floor`."""

    def softmax(x, faulty):
        peak = x.max(-1, keepdims=True)
        powers = np.exp(x - (np.maximum(peak, F32(floor)) if faulty and x.shape[-1] > 32 else peak))
        if faulty:  # the first tile's sum is scaled by exp(its maximum - the row's)
            first = x[..., :32].max(-1, keepdims=True, initial=floor)
            powers = powers + 0 * np.exp(first - first)
        return np.where(peak == -np.inf, 0, powers / powers.sum(-1, keepdims=True)).astype(F32)

    return softmax


F32_ONLY = "dtype=f32 out_dtype=f32 values=normal"
PAGES = "dtype=f32 k_dtype=f32 v_dtype=f32 values=normal,full"
FAULTS = {
    "deep and wide gemm": ("gemm", gemm_skips_a_deep_tile, "dtype=bf16 out_dtype=f32"),
    "deep and wide attention": ("attention_fwd", attention_forgets_to_rescale, F32_ONLY),
    "tall and wide norm": ("rmsnorm_fwd", rmsnorm_has_a_short_cache, f"{F32_ONLY} weight_dtype=f32"),
    "a model's groups": ("einsum", einsum_counts_groups_in(np.int8), F32_ONLY),
    "many groups": ("einsum", einsum_counts_groups_in(np.uint16), F32_ONLY),
    "a model's pages": ("paged_attention", paged_attention_packs_the_slot, PAGES),
    "a far vector": ("add", add_has_32_bit_offsets, "dtype=f32 strides=any"),
    "a hidden first tile": ("softmax_fwd", softmax_starts_from(-np.inf), "dtype=f32 cols>=256"),
    "far scores": ("softmax_fwd", softmax_starts_from(-5e4), "dtype=f32 values=normal,far_scores"),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("op", "kernel", "where"), FAULTS.values(), ids=FAULTS)
def test_default_fuzzing_finds_the_fault(op, kernel, where):
    report = karat.fuzz(op, functools.partial(kernel, faulty=True), where=where, cases=1000, fail_fast=True)
    assert not report.ok, report
    correct = karat.run(report.failures[0].case, functools.partial(kernel, faulty=False), where=where)
    assert correct.ok and correct.passed == 1, correct


def test_a_function_gets_the_replay_guard():
    calls = []

    def add(a, b):
        calls.append(a.tobytes())
        return a + b

    assert karat.fuzz("add", add, where="dtype=f32 n=50", cases=103).ok
    assert len(calls) == 2 * 103 + 1 + 2 * 8


def test_a_function_gets_the_copies_as_one_case_and_its_last_rows_are_judged():
    def transpose(x, faulty):
        assert x.shape == (3000, 5) and (x[:3] == x[-3:]).all()
        return x[np.arange(len(x)) % 2048 if faulty else ...].T

    case = "transpose rows=3 cols=5 launch.copies=rows:1000"
    assert karat.run(case, functools.partial(transpose, faulty=False)).ok
    assert not karat.run(case, functools.partial(transpose, faulty=True)).ok
