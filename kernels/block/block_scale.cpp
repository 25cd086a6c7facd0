// Argument checks of block_quantize, block_dequantize and scale_layout.
#include "karat/block_scale.h"

#include <algorithm>
#include <cmath>

#include "common/checks.h"
#include "karat/call.h"

namespace karat::kernels {
namespace {

int64_t count_blocks(int64_t extent, int64_t block) { return extent > 0 ? (extent - 1) / block + 1 : 0; }

void check_blocks(const Checks& checks, const TensorView& x, const TensorView& q, const TensorView& scale,
                  const BlockShape& block) {
  checks.tensor("x", x, kFloats, {kAny, kAny});
  checks.tensor("q", q, {DType::e4m3, DType::e5m2, DType::e2m1}, shape_of(x));
  if (q.dtype == DType::e2m1 && q.size() > 0) {
    checks.that(q.shape[1] == 1 || q.strides[1] == 1, "the last stride of an e2m1 tensor must be 1",
                static_cast<double>(q.strides[1]));
    checks.that(q.shape[0] == 1 || q.strides[0] % 2 == 0, "the row stride of an e2m1 tensor must be even",
                static_cast<double>(q.strides[0]));
  }
  checks.that(block.m >= 0, "block_m must be at least 0", static_cast<double>(block.m));
  checks.that(block.n >= 0, "block_n must be at least 0", static_cast<double>(block.n));
  const BlockShape extents = block.within(x);
  checks.tensor("scale", scale, {DType::f32, DType::e8m0},
                {count_blocks(x.shape[0], extents.m), count_blocks(x.shape[1], extents.n)});
}

BlockShape block_of(const Call& call) { return {.m = call.integer("block_m"), .n = call.integer("block_n")}; }

}  // namespace

BlockShape BlockShape::within(const TensorView& matrix) const {
  const auto extent = [](int64_t block, int64_t whole) {
    return std::max<int64_t>(block > 0 ? std::min(block, whole) : whole, 1);
  };
  return {.m = extent(m, matrix.shape[0]), .n = extent(n, matrix.shape[1])};
}

void BlockQuantizeArgs::check() const {
  const Checks checks("block_quantize");
  check_blocks(checks, x, q, scale, block);
  if (scale_rule == ScaleRule::amax)
    checks.tensor("scale of the amax rule", scale, {DType::f32}, {kAny, kAny});
  checks.that(amax_floor >= 0x1p-100F && std::isfinite(amax_floor),
              "amax_floor must be finite and at least 2^-100", amax_floor);
}

BlockQuantizeArgs BlockQuantizeArgs::from(const Call& call) {
  return {.x = call.tensor("x"),
          .q = call.tensor("q"),
          .scale = call.tensor("scale"),
          .block = block_of(call),
          .scale_rule = call.choice<ScaleRule>("scale_rule", {"amax", "pow2_up", "mx"}),
          .amax_floor = call.real("amax_floor"),
          .tie = call.choice<Tie>("tie", {"even", "zero"})};
}

void BlockDequantizeArgs::check() const { check_blocks(Checks("block_dequantize"), x, q, scale, block); }

BlockDequantizeArgs BlockDequantizeArgs::from(const Call& call) {
  return {
      .q = call.tensor("q"), .scale = call.tensor("scale"), .x = call.tensor("x"), .block = block_of(call)};
}

void ScaleLayoutArgs::check() const {
  const Checks checks("scale_layout");
  checks.that(mn >= 0, "mn must be at least 0", static_cast<double>(mn));
  checks.that(block_mn >= 1, "block_mn must be at least 1", static_cast<double>(block_mn));
  checks.that(block_k >= 1, "block_k must be at least 1", static_cast<double>(block_k));
  const int64_t mn4 = count_blocks(mn, 4) * 4;
  if (is_grouped()) {
    checks.that(block_mn == 1, "block_mn must be 1 in the k-grouped format", static_cast<double>(block_mn));
    checks.tensor("scale", scale, {DType::f32}, {kAny, mn});
    checks.tensor("group_sizes", group_sizes, {DType::i32}, {kAny});
    checks.tensor("out", out, {DType::i32}, {kAny, mn4});
    return;
  }
  checks.tensor("scale", scale, {DType::f32}, {kAny, count_blocks(mn, block_mn), kAny});
  const bool is_packed = format == ScaleFormat::packed_ue8m0;
  checks.tensor("out", out, {is_packed ? DType::i32 : DType::f32},
                {scale.shape[0], count_blocks(scale.shape[2], is_packed ? 4 : 1), mn4});
}

ScaleLayoutArgs ScaleLayoutArgs::from(const Call& call) {
  return {
      .scale = call.tensor("scale"),
      .out = call.tensor("out"),
      .group_sizes = call.tensor("group_sizes"),
      .mn = call.integer("mn"),
      .format = call.choice<ScaleFormat>("format", {"mn_major", "packed_ue8m0", "packed_ue8m0_k_grouped"}),
      .block_mn = call.integer("block_mn"),
      .block_k = call.integer("block_k")};
}

}  // namespace karat::kernels
