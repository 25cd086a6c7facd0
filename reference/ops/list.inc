// One line per op. Each name is a function `Op declare_<name>()` in the declare*.cpp of its family.
KARAT_OP(add)
KARAT_OP(quantize)
KARAT_OP(dequantize)

KARAT_OP(block_quantize)
KARAT_OP(block_dequantize)
KARAT_OP(scale_layout)
KARAT_OP(transpose)
KARAT_OP(cast_transpose)

KARAT_OP(activation_fwd)
KARAT_OP(activation_bwd)

KARAT_OP(tile)
KARAT_OP(untile)
KARAT_OP(flip_sequences)
KARAT_OP(shift_right)
KARAT_OP(sinusoidal_positions)
KARAT_OP(layernorm_fwd)
KARAT_OP(layernorm_bwd)
KARAT_OP(rmsnorm_fwd)
KARAT_OP(rmsnorm_bwd)

KARAT_OP(softmax_fwd)
KARAT_OP(softmax_bwd)

KARAT_OP(attention_fwd)
KARAT_OP(attention_bwd)

KARAT_OP(gemm)
KARAT_OP(scaled_gemm)
KARAT_OP(grouped_gemm)
KARAT_OP(scaled_grouped_gemm)
KARAT_OP(einsum)
KARAT_OP(scaled_einsum)
KARAT_OP(hc_prenorm_gemm)
KARAT_OP(weight_only_gemm)
KARAT_OP(fused_moe)

KARAT_OP(getrf)
KARAT_OP(geqrf)

KARAT_OP(paged_attention)
KARAT_OP(mqa_logits)
KARAT_OP(paged_mqa_logits)

KARAT_OP(rope)
KARAT_OP(kv_append)
KARAT_OP(merge_attention)
KARAT_OP(mla_attention)

KARAT_OP(cross_entropy_fwd)
KARAT_OP(cross_entropy_bwd)

KARAT_OP(topk)
KARAT_OP(filter_probs)
KARAT_OP(sample)

KARAT_OP(moe_route)
KARAT_OP(moe_permute)
KARAT_OP(moe_combine)

KARAT_OP(causal_conv1d)
KARAT_OP(linear_recurrence)
