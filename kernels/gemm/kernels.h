#pragma once

#include "karat/gemm.h"

namespace karat::kernels {

const char* hopper_gemm_declines(const GemmArgs& args);
void run_hopper_gemm(const GemmArgs& args, const Launch& launch);

}  // namespace karat::kernels
