#pragma once

#include "karat/attention.h"

namespace karat::kernels {

size_t portable_attention_fwd_workspace(const AttentionFwdArgs& args, const Launch& launch);
void run_portable_attention_fwd(const AttentionFwdArgs& args, const Launch& launch);

size_t portable_attention_bwd_workspace(const AttentionBwdArgs& args, const Launch& launch);
void run_portable_attention_bwd(const AttentionBwdArgs& args, const Launch& launch);

const char* hopper_attention_fwd_declines(const AttentionFwdArgs& args);
const char* general_hopper_attention_fwd_declines(const AttentionFwdArgs& args);
size_t hopper_attention_fwd_workspace(const AttentionFwdArgs& args, const Launch& launch);
void run_hopper_attention_fwd(const AttentionFwdArgs& args, const Launch& launch);

/// The first two take no bias, segments or dropout, and copy nothing.
enum class HopperBackward : uint8_t { one_pass, ordered, general, shared_bias };

template <HopperBackward kKind>
struct HopperAttentionBwd {
  static const char* declines(const AttentionBwdArgs& args);
  static size_t workspace_bytes(const AttentionBwdArgs& args, const Launch& launch);
  static void run(const AttentionBwdArgs& args, const Launch& launch);
};

}  // namespace karat::kernels
