// What a conventional test of each op runs: a few round shapes, normal values and default attributes.
#pragma once

#include <map>

#include "reference/core/text.h"

namespace karat {

inline Names conventional_cases(const std::string& op) {
  const Names rows = {"rows=128 cols=128", "rows=8 cols=1024 dtype=f16", "rows=4 cols=4096 dtype=bf16"};
  const Names matrices = {"batch=4 m=16 n=16", "batch=16 m=32 n=32"};
  const std::string scaled = " a_block_k=0 b_block_n=1 b_block_k=0";
  const std::map<std::string, Names> cases = {
      {"quantize", rows},
      {"block_quantize", {"m=128 n=128", "m=64 n=1024"}},
      {"cast_transpose", {"rows=128 cols=128 out_dtype=bf16", "rows=256 cols=256 out_dtype=f16"}},
      {"activation_fwd",
       {"rows=16 cols=1024 kind=geglu dtype=f16", "rows=4 cols=4096 kind=swiglu dtype=bf16"}},
      {"layernorm_fwd", rows},
      {"layernorm_bwd", rows},
      {"softmax_fwd", rows},
      {"softmax_bwd", rows},
      {"getrf", matrices},
      {"geqrf", matrices},
      {"gemm", {"m=128 n=128 k=128 dtype=f16", "m=64 n=128 k=512 dtype=bf16"}},
      {"scaled_gemm", {"m=128 n=128 k=128" + scaled, "m=64 n=256 k=512" + scaled}},
      {"grouped_gemm",
       {"g=2 m=64 n=64 k=512 grouping=k_contiguous group_sizes.data=256,256",
        "g=4 m=32 n=32 k=1024 grouping=k_contiguous group_sizes.data=128,256,384,256"}},
      {"attention_fwd", {"b=2 h=2 sq=128 skv=128 d=64", "sq=256 skv=256 d=128 dtype=bf16 mask=causal"}},
      {"attention_bwd",
       {"b=2 sq=64 skv=64 d=64 format=thd cu_seqlens_q.data=0,64,128 cu_seqlens_kv.data=0,64,128",
        "sq=128 skv=128 d=32 dtype=bf16 mask=causal format=thd cu_seqlens_q.data=0,128 "
        "cu_seqlens_kv.data=0,128"}},
      {"paged_attention",
       {"batch=4 heads=4 kv_heads=2 head_dim=64 pages=256 page_size=16 max_pages=128 scale=0.125 "
        "lengths.data=128,512,1024,2048"}},
      {"mqa_logits", {"m=16 n=256 heads=32 head_dim=128"}},
      {"paged_mqa_logits",
       {"batch=2 heads=32 head_dim=128 pages=8 page_size=64 max_pages=4 max_len=256 lengths.data=128,256"}},
  };
  return cases.at(op);
}

}  // namespace karat
