// Each op as it was first released: its dims, tensors and attributes, with the words that each of those took.
// Whatever else it has now is a later option. Add a row when an op is released, and never change one.
R"(
add: n a b y dtype=f32,f64,f16,bf16,i32,i64
quantize: rows cols x scale amax_in y amax scale_inv dtype=f32,f16,bf16 out_dtype=e4m3,e5m2 saturate
  amax_nan=ignore,propagate
dequantize: rows cols x scale_inv y dtype=e4m3,e5m2 out_dtype=f32,f16,bf16
block_quantize: m n x q scale dtype=bf16,f32,f16 out_dtype=e4m3,e5m2,e2m1 block_m block_n
  scale_rule=amax,pow2_up,mx scale_dtype=f32,e8m0 amax_floor tie=even,zero
block_dequantize: m n q scale x dtype=e4m3,e5m2,e2m1 out_dtype=f32,f16,bf16 block_m block_n
  scale_dtype=f32,e8m0
scale_layout: g mn k scale group_sizes out format=mn_major,packed_ue8m0,packed_ue8m0_k_grouped block_mn
  block_k scale_rows out_rows
transpose: rows cols x y dtype=f32,f64,f16,bf16,e4m3,e5m2,u8,i32,i64
cast_transpose: rows cols x scale amax_in dy y y_t amax scale_inv dbias fusion=none,dbias,dact_dbias,dgated
  kind=gelu,silu,qgelu,relu,srelu,gelu_erf,geglu,swiglu,qgeglu,reglu,sreglu,geglu_erf dtype=f32,f16,bf16
  out_dtype=e4m3,e5m2,f32,f16,bf16 relu_nan=zero,propagate saturate amax_nan=ignore,propagate
activation_fwd: rows cols x scale amax_in y amax scale_inv
  kind=gelu,silu,qgelu,relu,srelu,gelu_erf,geglu,swiglu,qgeglu,reglu,sreglu,geglu_erf dtype=f32,f16,bf16
  out_dtype=f32,f16,bf16,e4m3,e5m2 relu_nan=zero,propagate saturate amax_nan=ignore,propagate
activation_bwd: rows cols dy x scale amax_in dx amax scale_inv
  kind=gelu,silu,qgelu,relu,srelu,gelu_erf,geglu,swiglu,qgeglu,reglu,sreglu,geglu_erf dtype=f32,f16,bf16
  out_dtype=f32,f16,bf16,e4m3,e5m2 relu_nan=zero,propagate saturate amax_nan=ignore,propagate
tile: batch m n x y dtype=f32,f16,bf16,f64,tf32,e4m3,e5m2,e8m0,c64,c128,i8,u8,i32,i64 tiles swizzle
untile: batch m n y x dtype=f32,f16,bf16,f64,tf32,e4m3,e5m2,e8m0,c64,c128,i8,u8,i32,i64 tiles swizzle
flip_sequences: batch len dim x lengths y dtype=f32,f16,bf16,f64,tf32,e4m3,e5m2,e8m0,c64,c128,i8,u8,i32,i64
shift_right: batch len dim x segment_ids y dtype=f32,f16,bf16,f64,tf32,e4m3,e5m2,e8m0,c64,c128,i8,u8,i32,i64
  segmented
sinusoidal_positions: len dim y variant=interleaved,split min_scale max_scale out_dtype=f32,f16,bf16
layernorm_fwd: rows cols x gamma beta scale amax_in y mu rsigma amax scale_inv dtype=f32,f16,bf16
  weight_dtype=f32,f16,bf16 out_dtype=f32,f16,bf16,e4m3,e5m2 zero_centered_gamma round_gamma sm_margin epsilon
  saturate amax_nan=ignore,propagate
layernorm_bwd: rows cols dy x mu rsigma gamma dx dgamma dbeta dtype=f32,f16,bf16 weight_dtype=f32,f16,bf16
  out_dtype=f32,f16,bf16 zero_centered_gamma round_gamma sm_margin
rmsnorm_fwd: rows cols x gamma scale amax_in y rsigma amax scale_inv dtype=f32,f16,bf16
  weight_dtype=f32,f16,bf16 out_dtype=f32,f16,bf16,e4m3,e5m2 zero_centered_gamma round_gamma sm_margin epsilon
  saturate amax_nan=ignore,propagate
rmsnorm_bwd: rows cols dy x rsigma gamma dx dgamma dtype=f32,f16,bf16 weight_dtype=f32,f16,bf16
  out_dtype=f32,f16,bf16 zero_centered_gamma round_gamma sm_margin
softmax_fwd: b h rows cols x mask_tensor y dtype=f32,f16,bf16 scale axis
  mask=none,tensor,causal,causal_bottom_right mask_b mask_h mask_fill=exclude,minus_10000
  empty_row=zero,uniform,unspecified
softmax_bwd: b h rows cols dy y dx dtype=f32,f16,bf16 scale axis mask=none,tensor,causal,causal_bottom_right
attention_fwd: b h hk sq skv d dvo tq tkv q k v cu_seqlens_q offsets_q cu_seqlens_kv offsets_kv kv qkv
  q_scale_inv k_scale_inv v_scale_inv p_scale o_scale seqlens_q seqlens_kv bias segment_ids_q segment_ids_kv
  keep_mask kv_scale_inv qkv_scale_inv o lse o_amax p_amax format=bshd,sbhd,thd,bhsd packing=separate,kv,qkv
  dtype=f16,bf16,f32,e4m3,e5m2 out_dtype=f16,bf16,f32,e4m3,e5m2 scale
  mask=none,padding,causal,padding_causal,causal_bottom_right,padding_causal_bottom_right window_left
  window_right window_align=top_left,bottom_right bias_type=none,pre_scale,post_scale bias_b bias_h segments
  dropout keep_source=philox,tensor seed offset lse_base=e,2 empty_row=zero,unspecified
attention_bwd: b h hk sq skv d dvo tq tkv q k v o lse dout cu_seqlens_q offsets_q cu_seqlens_kv offsets_kv kv
  qkv q_scale_inv k_scale_inv v_scale_inv p_scale o_scale_inv dout_scale_inv dq_scale dk_scale dv_scale
  ds_scale seqlens_q seqlens_kv bias segment_ids_q segment_ids_kv keep_mask kv_scale_inv dkv_scale
  qkv_scale_inv dqkv_scale dq dk dv dkv dqkv dq_amax dk_amax dv_amax ds_amax dbias dkv_amax dqkv_amax
  format=bshd,sbhd,thd,bhsd packing=separate,kv,qkv dtype=f16,bf16,f32,e4m3,e5m2
  out_dtype=f16,bf16,f32,e4m3,e5m2 grad_dtype=f16,bf16,f32,e4m3,e5m2 scale
  mask=none,padding,causal,padding_causal,causal_bottom_right,padding_causal_bottom_right window_left
  window_right window_align=top_left,bottom_right bias_type=none,pre_scale,post_scale bias_b bias_h segments
  dropout keep_source=philox,tensor seed offset lse_base=e,2 empty_row=zero,unspecified deterministic
gemm: m n k a b c d dtype=f32,tf32,f16,bf16 out_dtype=f32,f16,bf16 layout=nt,nn,tn,tt accumulate
scaled_gemm: m n k a b a_scale b_scale c d a_dtype=e4m3,e5m2,e2m1 b_dtype=e4m3,e5m2,e2m1 scale_dtype=f32,e8m0
  a_block_m a_block_k b_block_n b_block_k out_dtype=f32,f16,bf16 layout=nt,nn,tn,tt accumulate head_left
  head_mid head_right
grouped_gemm: g m n k group_ids a b group_ends group_sizes c d
  grouping=m_contiguous,m_psum,m_masked,k_contiguous,ragged layout=nt,nn,tn align accumulate
  dtype=f32,tf32,f16,bf16 out_dtype=f32,f16,bf16
scaled_grouped_gemm: g m n k a_kb b_kb group_ids a b a_scale b_scale group_ends group_sizes c d
  grouping=m_contiguous,m_psum,m_masked,k_contiguous,ragged layout=nt,nn,tn align accumulate
  a_dtype=e4m3,e5m2,e2m1 b_dtype=e4m3,e5m2,e2m1 scale_dtype=f32,e8m0 a_block_m a_block_k b_block_n b_block_k
  out_dtype=f32,f16,bf16
einsum: g m n k a b c d expr=bhr_hdr_bhd,bmk_bnk_mn,bhd_hdr_bhr,bhd_bhr_hdr dtype=f32,tf32,f16,bf16
  out_dtype=f32,f16,bf16 accumulate
scaled_einsum: g m n k a b a_scale b_scale c d expr=bhr_hdr_bhd,bmk_bnk_mn,bhd_hdr_bhr,bhd_bhr_hdr
  a_dtype=e4m3,e5m2,e2m1 b_dtype=e4m3,e5m2,e2m1 scale_dtype=f32,e8m0 a_block_m a_block_k b_block_n b_block_k
  out_dtype=f32,f16,bf16 accumulate
hc_prenorm_gemm: m n k a b d sqr_sum num_splits
getrf: batch m n a lu pivots info dtype=f32,f64,c64,c128 layout=col,row
geqrf: batch m n a qr tau dtype=f32,f64,c64,c128 layout=col,row
paged_attention: batch heads kv_heads head_dim pages page_size max_pages q lengths block_tables k_pages
  v_pages k_scale v_scale out dtype=f16,f32,bf16 k_dtype=f32,f16,bf16,i8,e4m3,e5m2
  v_dtype=f32,f16,bf16,i8,e4m3,e5m2 scale soft_cap k_splits
mqa_logits: m n heads head_dim q kv kv_scale weights k_start k_end logits clean_logits max_seqlen_k
paged_mqa_logits: batch next_n heads head_dim pages page_size max_pages max_len q lengths block_tables
  kv_cache weights logits clean_logits per_token_lengths
)"
