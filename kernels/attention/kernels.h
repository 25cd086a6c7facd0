#pragma once

#include "karat/attention.h"

namespace karat::kernels {

size_t portable_attention_fwd_workspace(const AttentionFwdArgs& args, const Launch& launch);
void run_portable_attention_fwd(const AttentionFwdArgs& args, const Launch& launch);

size_t portable_attention_bwd_workspace(const AttentionBwdArgs& args, const Launch& launch);
void run_portable_attention_bwd(const AttentionBwdArgs& args, const Launch& launch);

}  // namespace karat::kernels
