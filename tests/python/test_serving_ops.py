"""The ops that take indices: their typical faults, the other answers that are right, and invalid contents."""

import contextlib
import functools
import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from package import karat, needs_golden_kernels

from karat._binding import declarations  # isort: skip
from karat.sharpness import serving  # isort: skip
from karat.sharpness.arithmetic import Arithmetic  # isort: skip

F32 = np.float32


def rope_forms_angles_in_bf16(q, positions, faulty):
    pairs = q.shape[2] // 2
    angles = positions.astype(F32)[:, None, None] * F32(10000) ** -(np.arange(pairs, dtype=F32) / F32(pairs))
    if faulty:
        angles = angles.astype(ml_dtypes.bfloat16).astype(F32)
    m, n, rest = np.split(q, [pairs, 2 * pairs], 2)
    return np.concatenate(
        [m * np.cos(angles) - n * np.sin(angles), n * np.cos(angles) + m * np.sin(angles), rest], 2
    )


def mean_loss_counts_ignored_tokens(logits, labels, faulty):
    peak, counts = logits.max(1), labels != -100
    lse = peak + np.log(np.exp(logits - peak[:, None]).sum(1))
    total = (lse[counts] - logits[counts, labels[counts]]).sum(keepdims=True)
    return total / F32(len(labels) if faulty else counts.sum()), lse


def append_writes_padding_to_the_last_slot(k, v, k_cache, v_cache, slots, faulty):
    caches = k_cache.copy(), v_cache.copy()
    tokens = slice(None) if faulty else slots >= 0
    for cache, x in zip(caches, (k, v), strict=True):
        page, slot = np.divmod(slots[tokens], cache.shape[2])
        cache[:, page, slot] = x[tokens].swapaxes(0, 1)
    return caches


def merge_subtracts_infinities(o_parts, lse_parts, faulty):
    peak = lse_parts.max(0) if faulty else np.nan_to_num(lse_parts.max(0), neginf=0)
    powers = np.exp(lse_parts - peak)
    return (powers[..., None] * o_parts).sum(0) / np.maximum(powers.sum(0), 1)[..., None], peak + np.log(
        powers.sum(0)
    )


def topk_keeps_16_bits(x, k, faulty):
    ranked = x.astype(ml_dtypes.bfloat16).astype(F32) if faulty else x
    # Of equal elements this takes the last, where the reference takes the first.
    best = np.argsort(ranked, 1, kind="stable")[:, ::-1][:, :k]
    return np.pad(best, [(0, 0), (0, k - best.shape[1])], constant_values=-1).astype(np.int32)


def top_p_drops_the_token_that_crosses_it(probs, top_p, faulty):
    order = np.argsort(-probs, 1)
    ranked = np.take_along_axis(probs, order, 1).astype(float)
    limit = np.ones((len(probs), 1)) if top_p is None else top_p[:, None]
    stays = (ranked.cumsum(1) - (0 if faulty else ranked) < limit) | (limit >= 1)
    stays[:, 0] = True
    kept = np.take_along_axis(ranked * stays, order.argsort(1), 1)
    return (kept / kept.sum(1, keepdims=True)).astype(F32)


def rows_share_a_random_number(probs, faulty):
    uniform = np.random.default_rng(7).random((1 if faulty else len(probs), 1))
    totals = probs.cumsum(1, dtype=float)
    return (totals <= uniform * totals[:, -1:]).sum(1).astype(np.int32)


def row_of_nan_picks_one_expert_twice(logits, k, faulty):
    powers = np.exp(logits - logits.max(1, keepdims=True))
    scores = powers / powers.sum(1, keepdims=True)
    left, ids = scores.copy() if faulty else np.nan_to_num(scores), np.zeros((len(logits), k), np.int32)
    for choice in range(k):
        ids[:, choice] = np.where(left > -1, left, -1).argmax(1)
        left[np.arange(len(ids)), ids[:, choice]] = -1
    return ids, np.take_along_axis(scores, ids, 1)


def row_of_follows_another_order(ids, e, faulty):
    """Within a group the routes descend."""
    routes = np.flatnonzero(ids >= 0)
    ascending, descending = (
        each[np.argsort(ids.flat[each], kind="stable")] for each in (routes, routes[::-1])
    )
    row_of = np.full(ids.shape, -1, np.int32)
    row_of.flat[ascending if faulty else descending] = np.arange(len(routes))
    order, experts = (
        np.resize(each, ids.size).astype(np.int32) for each in (descending, ids.flat[descending])
    )
    return (
        order,
        np.cumsum([0, *np.bincount(ids.flat[routes], minlength=e)]).astype(np.int32),
        experts,
        row_of,
    )


def short_sequence_loses_the_old_state(x, weight, state, cu_seqlens, slots, faulty):
    y, state_out = np.zeros_like(x), state.copy()
    for start, end, slot in zip(cu_seqlens, cu_seqlens[1:], slots, strict=False):
        if slot >= 0 and start < end:
            padded = np.vstack([state[slot].T, x[start:end]])
            y[start:end] = sum(padded[j : j + end - start] * weight[:, j] for j in range(4))
            padded[:3] = 0 if faulty else padded[:3]
            state_out[slot] = padded[-3:].T
    return y, state_out


def delta_reads_the_state_before_it_decays(q, k, v, g, beta, state, cu_seqlens, slots, scale, faulty):
    o, state_out = np.zeros_like(v), state.copy()
    q, k = (x.repeat(v.shape[1] // x.shape[1], 1)[..., None] for x in (q, k))
    for start, end, slot in zip(cu_seqlens, cu_seqlens[1:], slots, strict=False):
        for i in range(start, end if slot >= 0 else start):
            decayed = state_out[slot] * np.exp(g[i])[:, None, None]
            recalled = (k[i] * (state_out[slot] if faulty else decayed)).sum(1)
            state_out[slot] = decayed + k[i] * (beta[i][:, None] * (v[i] - recalled))[:, None]
            o[i] = F32(scale) * (q[i] * state_out[slot]).sum(1)
    return o, state_out


FAULTS = {
    "rope": (rope_forms_angles_in_bf16, "source=computed"),
    "cross_entropy_fwd": (mean_loss_counts_ignored_tokens, "reduction=mean"),
    "kv_append": (append_writes_padding_to_the_last_slot, "cache_dtype=f32"),
    "merge_attention": (merge_subtracts_infinities, ""),
    "topk": (topk_keeps_16_bits, ""),
    "filter_probs": (top_p_drops_the_token_that_crosses_it, ""),
    "sample": (rows_share_a_random_number, ""),
    "moe_route": (row_of_nan_picks_one_expert_twice, ""),
    "moe_permute": (row_of_follows_another_order, ""),
    "causal_conv1d": (short_sequence_loses_the_old_state, ""),
    "linear_recurrence": (delta_reads_the_state_before_it_decays, "state_dtype=f32 t<=100"),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("op", FAULTS)
def test_default_fuzzing_finds_the_typical_fault_and_passes_the_repair(op):
    kernel, where = FAULTS[op]
    options = {"where": f"dtype=f32 {where}", "cases": 90, "fail_fast": True}
    assert not karat.fuzz(op, functools.partial(kernel, faulty=True), **options).ok
    repaired = karat.fuzz(op, functools.partial(kernel, faulty=False), **options)
    assert repaired.ok and repaired.passed >= 80, repaired


CACHE = "kv_append t=2 d=1 pages=2 page_size=4"
TABLE = f"{CACHE} address=position max_pages=2 batch_index.data=0,0"
INVALID = {
    "rope t=2 d=2 max_pos=4 positions.data=0,4": "positions must be from 0 to 3, got positions[1] = 4",
    "rope t=1 d=8 sections=1,1,1": "sections must sum to rotary_dim / 2 = 4, got 1x1x1",
    "cross_entropy_fwd n=2 v=3 labels.data=-100,-1": "0 to 2, or ignore_index=-100, got labels[1] = -1",
    f"{CACHE} slots.data=5,5": "got slots[0] = 5 and slots[1] = 5, which both name slot 1 of page 1",
    f"{CACHE} slots.data=-7,8": "slots must be below pages * page_size = 8, got slots[1] = 8",
    f"{CACHE} cache_dtype=e4m3 v_scale.data=0": "must be positive and finite, got v_scale[0] = 0",
    f"{TABLE} position.data=0,8": "within the 2 pages of sequence 0, got position[1] = 8",
    f"{TABLE} position.data=0,4 block_tables.data=0,2": "below pages=2, got block_tables[0,1] = 2",
    f"{TABLE} table=csr kv_indptr.data=0,3": "must rise from 0 to at most 2, got kv_indptr[1] = 3",
    "topk rows=1 n=4 starts.present=true starts.data=2 lengths.present=true lengths.data=3": "lengths[0] = 3",
    "topk rows=1 n=2 paged=true table.data=3,3": "differ and be from 0 to 2147483646, got 3 in row 0",
    "sample b=1 v=2 probs.data=1,1": "each row of probs must sum to 1 within 0.01, got 2 in row 0",
    "filter_probs b=1 v=2 top_p.present=true top_p.data=90": "top_p must be from 0 to 1, got top_p[0] = 90",
    "moe_permute t=1 k=2 e=4 ids.data=-1,4": "ids must be -1, or at least 0 and below e=4, got ids[0,1] = 4",
    "moe_combine t=1 n=1 row_of.data=1": "below rows=1, got row_of[0,0] = 1",
    "causal_conv1d t=2 b=2 c=1 slots.data=1,1": "and name no slot twice, got slots[1] = 1",
    "linear_recurrence t=1 dk=1 dv=1 g.data=0.5": "must be at most 0, got g[0,0] = 0.5",
}


@pytest.mark.parametrize("case", INVALID)
def test_invalid_contents_are_named(case):
    with pytest.raises(karat.Error) as error:
        karat.reference(case)
    assert INVALID[case] in str(error.value)


def test_names_that_filters_and_tensors_share_still_reach_the_attributes():
    assert karat.reference("causal_conv1d t=1 c=1 slots=3")["state"].shape[0] == 3
    for op, where, word in [
        ("merge_attention", "empty=any_inf", "empty=any_inf"),
        ("moe_permute", "attr.align=4", "align=4"),
    ]:
        assert word in karat.fuzz(op, lambda **_: 1 / 0, where=where, cases=1).failures[0].case


# A valid case, an index input, what to put in its last two elements, and part of the error.
STRAY_INDICES = [
    ("rope t=2 d=2 max_pos=4", "positions", 4, "from 0 to 3"),
    ("cross_entropy_fwd n=2 v=3", "labels", 3, "from 0 to 2"),
    ("cross_entropy_bwd n=2 v=3", "labels", -1, "from 0 to 2"),
    (CACHE, "slots", 5, "both name slot 1 of page 1"),
    (TABLE, "batch_index", 1, "below batch=1"),
    (TABLE, "position", 8, "within the 2 pages"),
    (TABLE, "block_tables", 2, "below pages=2"),
    (f"{TABLE} table=csr", "kv_indptr", 3, "rise from 0"),
    (f"{TABLE} table=csr", "kv_indices", -2, "at least 0"),
    ("topk rows=2 n=4 starts.present=true", "starts", 5, "from 0 to n=4"),
    ("topk rows=2 n=4 lengths.present=true", "lengths", 5, "end within its row"),
    ("topk rows=1 n=2 paged=true", "table", 3, "must all differ"),
    ("moe_permute t=1 k=2 e=4", "ids", 4, "below e=4"),
    ("moe_combine t=2 n=1", "row_of", 2, "below rows=2"),
    ("causal_conv1d t=2 b=2 c=1", "slots", 1, "no slot twice"),
    ("linear_recurrence t=2 b=2 dk=1 dv=1", "cu_seqlens", 3, "rise from 0 to at most 2"),
]


@needs_golden_kernels
@pytest.mark.parametrize(("case", "name", "value", "rule"), STRAY_INDICES)
def test_a_stray_index_is_named_on_every_path(program, case, name, value, rule):
    torch = pytest.importorskip("torch")
    program("reference", case, "--out", "valid.npz")
    op, *words = (word for word in case.split() if "." not in word)
    arrays = dict(np.load("valid.npz"))
    arrays[name].flat[-2:] = value
    np.savez("stray.npz", **arrays)
    inputs = {key: torch.from_numpy(arrays[key]) for key in declarations()[op].inputs if key in arrays}
    attributes = {key: int(each) for key, each in (word.split("=") for word in words) if each.isdigit()}
    line = " ".join([op, *words])
    messages = [
        program("run", line, "--inputs", "stray.npz", status=2),
        program("compare", line, "--inputs", "stray.npz", "--outputs", "valid.npz", status=2),
    ]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for place, mode in [("cpu", contextlib.nullcontext()), (device, karat.torch.checking())]:
        with pytest.raises(karat.Error) as error, mode:
            getattr(karat.torch.ops, op)(**{key: x.to(place) for key, x in inputs.items()}, **attributes)
        messages.append(str(error.value))
    assert all(name in text and rule in text and str(value) in text for text in messages), messages


# The groups' best logits are 5, 5, 5 and 0, so any two of the first three groups may stay.
ROUTING = "moe_route t=1 e=8 k=3 scoring=sigmoid groups=4 groups_kept=2"
LOGITS = np.array([[5, 4, 5, 3, 5, 1, 0, -1]], F32)


@pytest.mark.parametrize(
    ("ids", "is_right"),
    [
        ((0, 2, 1), True),
        ((3, 4, 2), True),
        ((4, 0, 1), True),
        ((0, 2, 4), False),
        ((0, 2, 3), False),
        ((0, 1, 6), False),
    ],
)
def test_routing_takes_the_best_experts_of_any_groups_that_tie(ids, is_right):
    def route(logits):
        return np.array([ids], np.int32), 1 / (1 + np.exp(-logits[:, ids]))

    case = f"{ROUTING} logits.data={','.join(map(str, LOGITS[0]))}"
    assert karat.run(case, route, where="align=1").ok == is_right


@pytest.mark.parametrize(("power", "is_right"), [(1, True), (1.05, False)])
def test_frequencies_show_a_temperature_that_is_5_percent_off(power, is_right):
    def sample(probs):
        return rows_share_a_random_number(probs**power, faulty=False)

    assert karat.run("sample b=262144 v=16 values=repeated:1", sample, where="align=1").ok == is_right


@pytest.mark.parametrize(("decay", "is_right"), [(1, True), (1.1, False)])
def test_narrow_chunks_pass_but_not_with_a_decay_that_is_10_percent_off(decay, is_right):
    def kernel(q, k, v, g, beta, state):
        tensors = {"q": q, "k": k, "v": v, "g": g * F32(decay), "beta": beta, "state": state}
        results = serving.linear_recurrence({name: x.astype(F32) for name, x in tensors.items()}, math)
        return results["o"].astype(v.dtype), results["state_out"]

    math = Arithmetic("bf16", "bf16", "narrow_intermediates")
    case = "linear_recurrence t=200 dk=64 dv=32 scale=1 dtype=bf16"
    assert karat.run(case, kernel, allow=math.allowance).ok == is_right


ROWS = "kv_append t=3 d=8 pages=4 page_size=4 slots.data=9,-1,2"
STEP = "linear_recurrence t=1 num_slots=5 dk=8 dv=8 state_out.alias=state"


@needs_golden_kernels
@pytest.mark.parametrize(
    ("case", "moved"),
    [
        (ROWS, 216 + 4 * 512),
        (f"{ROWS} k_cache_out.alias=k_cache v_cache_out.alias=v_cache", 216 + 4 * 32),
        (STEP, 148 + 2 * 256),
    ],
)
def test_bench_counts_what_an_update_moves(program, case, moved):
    program("bench", "--backend", "emulator", case, "--json", "report.json")
    assert json.loads(Path("report.json").read_text())["rows"][0]["bytes"] == moved


@needs_golden_kernels
def test_a_seed_repeats_and_other_seeds_and_offsets_differ():
    torch = pytest.importorskip("torch")
    probs = torch.full((32, 16), 1 / 16, device="cuda" if torch.cuda.is_available() else "cpu")
    states = [(1, 0), (1, 0), (2, 0), (1, 1), (0, 1)]
    draws = [tuple(karat.torch.ops.sample(probs, seed=seed, offset=at).tolist()) for seed, at in states]
    assert draws[0] == draws[1] and len(set(draws)) == 4


@needs_golden_kernels
def test_the_loss_and_its_gradient_are_pytorchs():
    torch = pytest.importorskip("torch")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    logits, labels = (
        torch.randn(4, 50, device=device, requires_grad=True),
        torch.tensor([3, -100, 49, 0], device=device),
    )
    ours = karat.torch.ops.cross_entropy_fwd(logits, labels, reduction="mean", smoothing=0.1)[0][0]
    theirs = torch.nn.functional.cross_entropy(logits, labels, label_smoothing=0.1)
    torch.testing.assert_close(*((loss, *torch.autograd.grad(3 * loss, logits)) for loss in (ours, theirs)))
