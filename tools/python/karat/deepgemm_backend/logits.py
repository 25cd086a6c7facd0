from typing import Any

import deep_gemm
import torch
from torch import Tensor

import karat
from karat.deepgemm_backend.declare import kernel

INDEXER = "heads=32,64 head_dim=32,64,128"
PAGE_SIZE = 64


@kernel("mqa_logits", "fp8", INDEXER)
def mqa_logits(
    q: Tensor, kv: Tensor, kv_scale: Tensor, weights: Tensor, k_start: Tensor, k_end: Tensor, **case: Any
) -> Tensor:
    if case["clean_logits"] and case["max_seqlen_k"] > 0:
        raise karat.Unsupported("DeepGEMM does not clean logits that it moves to column 0")
    # DeepGEMM's windows lie within the keys, and an empty one ends where it starts.
    ends = k_end.clamp(max=len(kv))
    starts = torch.minimum(k_start, ends)
    return deep_gemm.fp8_mqa_logits(
        q, (kv, kv_scale), weights, starts, ends, case["clean_logits"], case["max_seqlen_k"]
    )


@kernel(
    "paged_mqa_logits",
    "fp8",
    f"{INDEXER} next_n<=2 page_size={PAGE_SIZE} clean_logits=false lengths.align=4 block_tables.align=4",
)
def paged_mqa_logits(
    q: Tensor, kv_cache: Tensor, weights: Tensor, lengths: Tensor, block_tables: Tensor, **case: Any
) -> Tensor:
    if not case["per_token_lengths"]:
        later_tokens = torch.arange(case["next_n"] - 1, -1, -1, dtype=lengths.dtype, device=lengths.device)
        lengths = (lengths[:, None] - later_tokens).clamp(min=0)
    elif (lengths.diff() < 0).any():
        raise karat.Unsupported("DeepGEMM takes a sequence's last token to see the most")
    schedule = deep_gemm.get_paged_mqa_logits_metadata(lengths, PAGE_SIZE, deep_gemm.get_num_sms())
    pages = kv_cache.unflatten(1, (PAGE_SIZE, 1, -1))
    return deep_gemm.fp8_paged_mqa_logits(q, pages, weights, lengths, block_tables, schedule, case["max_len"])
