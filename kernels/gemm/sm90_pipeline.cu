// A product on Hopper, from its plan to its last kernel, and the instances of the pipeline without scales.
#include "gemm/kernels.h"
#include "gemm/sm90_multipliers.cuh"

namespace karat::kernels::pipeline {

const char* hopper_declines(const Product& product) {
  return device_info().compute_capability != 90 ? "the GPU is not a Hopper" : declines(product);
}

size_t hopper_workspace_bytes(const Product& product, const Launch& launch, Splitting splitting) {
  return make_plan(product, launch, usable_sms(launch), splitting).workspace_bytes;
}

void run_hopper(const Product& product, const Launch& launch, Splitting splitting) {
  const Plan plan = make_plan(product, launch, usable_sms(launch), splitting);
  stage(plan, launch);
  if (plan.fuses) {
    launch_fused(plan, launch);
  } else if (plan.method == Method::plain) {
    launch_width<Plain, kPlainWidths>(plan, launch);
  } else if (plan.method == Method::integers) {
    launch_width<Integers, kIntegerWidths>(plan, launch);
  } else if (plan.method == Method::prenorm) {
    launch_pipeline<Prenorm>(plan, launch);
  } else {
    launch_scaled(plan, launch);
  }
  finish_sums(plan, launch);
}

}  // namespace karat::kernels::pipeline
