// The tuned kernels of the family. product.h has the portable one.
#pragma once

#include "gemm/plan.h"

namespace karat::kernels {

const char* hopper_gemm_declines(const GemmArgs& args);
void run_hopper_gemm(const GemmArgs& args, const Launch& launch);

const char* f32_declines(const Product& product);
void run_f32(const Product& product, const Launch& launch);

namespace pipeline {

const char* hopper_declines(const Product& product);
size_t hopper_workspace_bytes(const Product& product, const Launch& launch, const Tuning& tuning);
void run_hopper(const Product& product, const Launch& launch, const Tuning& tuning);

}  // namespace pipeline
}  // namespace karat::kernels
