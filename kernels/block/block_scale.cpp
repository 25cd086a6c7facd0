// Argument checks of block_quantize, block_dequantize and scale_layout.
#include "karat/block_scale.h"

#include <algorithm>
#include <cmath>

#include "block/quantized_result.h"
#include "common/checks.h"
#include "karat/call.h"

namespace karat::kernels {
namespace {

int64_t count_blocks(int64_t extent, int64_t block) { return extent > 0 ? (extent - 1) / block + 1 : 0; }

/// Of all but x.
template <class Args>
void check_blocks(const Checks& checks, const Args& args, const DTypes& scale_dtypes) {
  const TensorView &q = args.q, &scale = args.scale;
  const BlockShape& block = args.block;
  checks.tensor("q", q, {DType::e4m3, DType::e5m2, DType::e2m1, DType::i8}, {kAny, kAny});
  if (q.dtype == DType::e2m1 && q.size() > 0) {
    checks.that(q.shape[1] == 1 || q.strides[1] == 1, "the last stride of an e2m1 tensor must be 1",
                static_cast<double>(q.strides[1]));
    checks.that(q.shape[0] == 1 || q.strides[0] % 2 == 0, "the row stride of an e2m1 tensor must be even",
                static_cast<double>(q.strides[0]));
  }
  checks.that(block.m >= 0, "block_m must be at least 0", static_cast<double>(block.m));
  checks.that(block.n >= 0, "block_n must be at least 0", static_cast<double>(block.n));
  const BlockShape extents = block.within(q);
  const int64_t rows = count_blocks(q.shape[0], extents.m), cols = count_blocks(q.shape[1], extents.n);
  if (args.global_scale.present()) checks.tensor("global_scale", args.global_scale, {DType::f32}, {1});
  if (!args.swizzled) return checks.tensor("scale", scale, scale_dtypes, {rows, cols});
  checks.tensor("scale", scale, scale_dtypes, {count_blocks(rows, 128) * 128, count_blocks(cols, 4) * 4});
  checks.that(scale.is_dense(), "swizzled scales must be dense, with their width as the row stride",
              static_cast<double>(scale.strides[0]));
}

size_t aligned_bytes(const TensorView& result) {
  return count_blocks(result.size() * size_of(result.dtype), 256) * 256;
}

BlockShape block_of(const Call& call) { return {.m = call.integer("block_m"), .n = call.integer("block_n")}; }

}  // namespace

BlockShape BlockShape::within(const TensorView& matrix) const {
  const auto extent = [](int64_t block, int64_t whole) {
    return std::max<int64_t>(block > 0 ? std::min(block, whole) : whole, 1);
  };
  return {.m = extent(m, matrix.shape[0]), .n = extent(n, matrix.shape[1])};
}

void check_quantize(const char* op, const BlockQuantizeArgs& quantize) {
  using enum DType;
  const Checks checks(op);
  const ScaleRule rule = quantize.scale_rule;
  check_blocks(checks, quantize,
               rule == ScaleRule::nvfp4 ? DTypes{e4m3} : DTypes{f32, rule == ScaleRule::amax ? f16 : e8m0});
  if (rule == ScaleRule::mx) checks.tensor("q of the mx rule", quantize.q, {e4m3, e5m2, e2m1}, {kAny, kAny});
  if (rule == ScaleRule::nvfp4) {
    checks.tensor("q of the nvfp4 rule", quantize.q, {e2m1}, {kAny, kAny});
    checks.tensor("global_scale", quantize.global_scale, {f32}, {1});
    if (quantize.tie != Tie::even) throw Error(std::string(op) + ": the nvfp4 rule rounds ties to even only");
  }
  checks.that(quantize.amax_floor >= 0x1p-100F && std::isfinite(quantize.amax_floor),
              "amax_floor must be finite and at least 2^-100", quantize.amax_floor);
}

void BlockQuantizeArgs::check() const {
  const Checks checks("block_quantize");
  checks.tensor("x", x, kFloats, {kAny, kAny});
  check_quantize("block_quantize", *this);
  checks.tensor("q", q, {q.dtype}, shape_of(x));
}

BlockQuantizeArgs BlockQuantizeArgs::from(const Call& call) {
  return {.x = call.tensor("x"),
          .q = call.tensor("q"),
          .scale = call.tensor("scale"),
          .block = block_of(call),
          .scale_rule = call.choice<ScaleRule>("scale_rule", {"amax", "pow2_up", "mx", "nvfp4"}),
          .amax_floor = call.real("amax_floor"),
          .tie = call.choice<Tie>("tie", {"even", "zero", "away"}),
          .global_scale = call.tensor("global_scale"),
          .swizzled = call.text("scale_layout") == "swizzled"};
}

std::optional<BlockQuantizeArgs> quantize_from(const Call& call) {
  if (!call.flag("quantize")) return std::nullopt;
  BlockQuantizeArgs quantize = BlockQuantizeArgs::from(call);
  quantize.x = {};
  return quantize;
}

void quantize_unrounded_result(BlockQuantizeArgs quantize, Launch launch) {
  quantize.x = unrounded_result(quantize, launch);
  launch.workspace = static_cast<char*>(launch.workspace) + aligned_bytes(quantize.x);
  launch.workspace_bytes -= aligned_bytes(quantize.x);
  run(quantize, launch);
}

size_t unrounded_result_bytes(BlockQuantizeArgs quantize, const Launch& launch) {
  quantize.x = unrounded_result(quantize, launch);
  return aligned_bytes(quantize.x) + workspace_bytes(BlockQuantizeArgs::kernels().back(), quantize, launch);
}

void BlockDequantizeArgs::check() const {
  const Checks checks("block_dequantize");
  checks.tensor("x", x, kFloats, {kAny, kAny});
  check_blocks(checks, *this, {DType::f32, DType::e8m0, DType::e4m3, DType::f16});
  checks.tensor("q", q, {q.dtype}, shape_of(x));
}

BlockDequantizeArgs BlockDequantizeArgs::from(const Call& call) {
  return {.q = call.tensor("q"),
          .scale = call.tensor("scale"),
          .x = call.tensor("x"),
          .block = block_of(call),
          .global_scale = call.tensor("global_scale"),
          .swizzled = call.text("scale_layout") == "swizzled"};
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
