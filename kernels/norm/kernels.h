// The norms' kernels, for the lists in norm.cpp.
#pragma once

#include "karat/norm.h"

namespace karat::kernels::norm {

const char* few_rows_declines(const NormFwdArgs& args);
void run_few_rows(const NormFwdArgs& args, const Launch& launch);

const char* row_declines(const NormFwdArgs& args);
const char* row_declines(const NormBwdArgs& args);
void run_row(const NormFwdArgs& args, const Launch& launch);
void run_row(const NormBwdArgs& args, const Launch& launch);

const char* cluster_declines(const NormFwdArgs& args);
const char* cluster_declines(const NormBwdArgs& args);
void run_cluster(const NormFwdArgs& args, const Launch& launch);
void run_cluster(const NormBwdArgs& args, const Launch& launch);

void run_two_pass(const NormFwdArgs& args, const Launch& launch);
void run_two_pass(const NormBwdArgs& args, const Launch& launch);

const char* fused_declines(const NormFwdArgs& args);
void run_fused(const NormFwdArgs& args, const Launch& launch);
const char* realigned_declines(const NormFwdArgs& args);
void run_realigned(const NormFwdArgs& args, const Launch& launch);
void run_streamed(const NormFwdArgs& args, const Launch& launch);

/// The partial sums of dgamma and dbeta.
size_t partials_bytes(const NormBwdArgs& args, const Launch& launch);
/// Those, and two means for each row.
size_t two_pass_bytes(const NormBwdArgs& args, const Launch& launch);

}  // namespace karat::kernels::norm
