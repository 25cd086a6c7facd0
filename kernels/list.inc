// One line per op: its name and its argument struct.
KARAT_OP(add, AddArgs)
KARAT_OP(quantize, QuantizeArgs)
KARAT_OP(dequantize, DequantizeArgs)

KARAT_OP(block_quantize, BlockQuantizeArgs)
KARAT_OP(block_dequantize, BlockDequantizeArgs)
KARAT_OP(scale_layout, ScaleLayoutArgs)
KARAT_OP(transpose, TransposeArgs)
KARAT_OP(cast_transpose, CastTransposeArgs)

KARAT_OP(activation_fwd, ActivationFwdArgs)
KARAT_OP(activation_bwd, ActivationBwdArgs)

KARAT_OP(tile, TileArgs)
KARAT_OP(untile, UntileArgs)
KARAT_OP(flip_sequences, FlipSequencesArgs)
KARAT_OP(shift_right, ShiftRightArgs)
KARAT_OP(sinusoidal_positions, SinusoidalPositionsArgs)
KARAT_OP(layernorm_fwd, NormFwdArgs)
KARAT_OP(layernorm_bwd, NormBwdArgs)
KARAT_OP(rmsnorm_fwd, NormFwdArgs)
KARAT_OP(rmsnorm_bwd, NormBwdArgs)

KARAT_OP(softmax_fwd, SoftmaxFwdArgs)
KARAT_OP(softmax_bwd, SoftmaxBwdArgs)

KARAT_OP(attention_fwd, AttentionFwdArgs)
KARAT_OP(attention_bwd, AttentionBwdArgs)

KARAT_OP(gemm, GemmArgs)
KARAT_OP(scaled_gemm, ScaledGemmArgs)
KARAT_OP(grouped_gemm, GroupedGemmArgs)
KARAT_OP(scaled_grouped_gemm, ScaledGroupedGemmArgs)
KARAT_OP(einsum, EinsumArgs)
KARAT_OP(scaled_einsum, ScaledEinsumArgs)
KARAT_OP(hc_prenorm_gemm, HcPrenormGemmArgs)
KARAT_OP(weight_only_gemm, WeightOnlyGemmArgs)
KARAT_OP(fused_moe, FusedMoeArgs)

KARAT_OP(getrf, GetrfArgs)
KARAT_OP(geqrf, GeqrfArgs)

KARAT_OP(paged_attention, PagedAttentionArgs)
KARAT_OP(mqa_logits, MqaLogitsArgs)
KARAT_OP(paged_mqa_logits, PagedMqaLogitsArgs)

KARAT_OP(rope, RopeArgs)
KARAT_OP(kv_append, KvAppendArgs)
KARAT_OP(merge_attention, MergeAttentionArgs)
KARAT_OP(mla_attention, MlaAttentionArgs)

KARAT_OP(cross_entropy_fwd, CrossEntropyFwdArgs)
KARAT_OP(cross_entropy_bwd, CrossEntropyBwdArgs)

KARAT_OP(topk, TopkArgs)
KARAT_OP(filter_probs, FilterProbsArgs)
KARAT_OP(sample, SampleArgs)

KARAT_OP(moe_route, MoeRouteArgs)
KARAT_OP(moe_permute, MoePermuteArgs)
KARAT_OP(moe_combine, MoeCombineArgs)

KARAT_OP(causal_conv1d, CausalConv1dArgs)
KARAT_OP(linear_recurrence, LinearRecurrenceArgs)
