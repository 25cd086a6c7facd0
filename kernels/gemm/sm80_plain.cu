// The instances of the mma.sync products for f16, bf16, tf32 and i8, and the kernels that make up a call.
#include "gemm/kernels.h"
#include "gemm/sm80_multipliers.cuh"

namespace karat::kernels::pipeline {
namespace mma {
namespace {

template <int... kIndices>
void launch_plain(const Plan& plan, const Launch& launch, std::integer_sequence<int, kIndices...>) {
  ((kPlainShapes[kIndices].is_of(plan.schedule) ? launch_product<Plain<kIndices>>(plan, launch) : void()),
   ...);
}

}  // namespace
}  // namespace mma

size_t mma_workspace_bytes(const Product& product, const Launch& launch, Splitting splitting) {
  return mma::make_plan(product, launch, usable_sms(launch), splitting).workspace_bytes;
}

void run_mma(const Product& product, const Launch& launch, Splitting splitting) {
  const Plan plan = mma::make_plan(product, launch, usable_sms(launch), splitting);
  stage(plan, launch);
  if (mma::promotes(plan)) {
    mma::launch_scaled(plan, launch);
  } else {
    mma::launch_plain(plan, launch, std::make_integer_sequence<int, std::size(mma::kPlainShapes)>());
  }
  finish_sums(plan, launch);
}

}  // namespace karat::kernels::pipeline
