#pragma once

#include "karat/attention.h"

namespace karat::kernels {

size_t portable_attention_fwd_workspace(const AttentionFwdArgs& args, const Launch& launch);
void run_portable_attention_fwd(const AttentionFwdArgs& args, const Launch& launch);

size_t portable_attention_bwd_workspace(const AttentionBwdArgs& args, const Launch& launch);
void run_portable_attention_bwd(const AttentionBwdArgs& args, const Launch& launch);

namespace attention {

struct Problem;
struct ForwardInstance;
struct Recipe;

/// The kernels for one kind of tensor cores. All that is done before and after them is the same for each.
struct Family {
  bool needs_hopper;
  ForwardInstance (*forward)(const Problem& problem, int sms);
  Recipe (*backward)(const Problem& problem, bool in_one_pass);
  /// For e4m3 as it is, without extras. If it is null, FP8 is widened.
  ForwardInstance (*fp8_forward)(const Problem& problem) = nullptr;
};

ForwardInstance hopper_forward(const Problem& problem, int sms);
ForwardInstance hopper_fp8_forward(const Problem& problem);
Recipe hopper_backward(const Problem& problem, bool in_one_pass);
ForwardInstance mma_forward(const Problem& problem, int sms);
Recipe mma_backward(const Problem& problem, bool in_one_pass);

/// A plain kernel takes no extras (staging.cuh), and copies nothing.
enum class Forward : uint8_t { plain, general };

const char* forward_declines(const Family& family, Forward kind, const AttentionFwdArgs& args);
size_t forward_workspace(const Family& family, const AttentionFwdArgs& args, const Launch& launch);
void run_forward(const Family& family, const AttentionFwdArgs& args, const Launch& launch);

/// The first two are plain.
enum class Backward : uint8_t { one_pass, ordered, general, shared_bias, general_one_pass };

constexpr bool is_one_pass(Backward kind) {
  return kind == Backward::one_pass || kind == Backward::general_one_pass;
}
constexpr bool uses_atomics(Backward kind) { return is_one_pass(kind) || kind == Backward::shared_bias; }

const char* backward_declines(const Family& family, Backward kind, const AttentionBwdArgs& args);
size_t backward_workspace(const Family& family, Backward kind, const AttentionBwdArgs& args,
                          const Launch& launch);
void run_backward(const Family& family, Backward kind, const AttentionBwdArgs& args, const Launch& launch);

}  // namespace attention
}  // namespace karat::kernels
