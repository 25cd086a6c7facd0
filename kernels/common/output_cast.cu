#include "common/output_cast.cuh"

#include "common/checks.h"
#include "karat/call.h"

namespace karat::kernels {
namespace {

bool is_fp8(DType dtype) { return dtype == DType::e4m3 || dtype == DType::e5m2; }

__global__ void begin_fp8_output_kernel(const float* scale, const float* amax_in, float* amax,
                                        float* scale_inv) {
  *amax = amax_in != nullptr ? fabsf(*amax_in) : 0;  // -0 would order above every magnitude
  *scale_inv = __fdiv_rn(1, *scale);
}

}  // namespace

void begin_fp8_output(const Fp8Output& fp8, DType out_dtype, const Launch& launch) {
  if (!is_fp8(out_dtype)) return;
  const auto floats = [](const TensorView& view) { return static_cast<float*>(view.data); };
  launch_kernel(begin_fp8_output_kernel, {.blocks = 1, .threads = 1}, launch, floats(fp8.scale),
                floats(fp8.amax_in), floats(fp8.amax), floats(fp8.scale_inv));
}

void Fp8Output::check(const char* op, DType out_dtype) const {
  if (!is_fp8(out_dtype)) return;
  const Checks checks(op);
  checks.tensor("scale", scale, {DType::f32}, {1});
  if (amax_in.present()) checks.like("amax_in", amax_in, scale);
  checks.like("amax", amax, scale);
  checks.like("scale_inv", scale_inv, scale);
}

Fp8Output Fp8Output::from(const Call& call) {
  return {.scale = call.tensor("scale"),
          .amax_in = call.tensor("amax_in"),
          .amax = call.tensor("amax"),
          .scale_inv = call.tensor("scale_inv"),
          .saturate = call.flag("saturate"),
          .propagate_nan = call.text("amax_nan") == "propagate"};
}

}  // namespace karat::kernels
