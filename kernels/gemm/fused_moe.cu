// fused_moe from the other ops' kernels: moe_permute, a grouped product with a gated epilogue, block_quantize
// if it is asked for, another grouped product, and moe_combine. The routes stay on the device.
#include "karat/fused_moe.h"

#include "common/checks.h"
#include "common/overlap.cuh"
#include "common/strided.cuh"
#include "gemm/families.h"
#include "gemm/workspace.h"
#include "karat/block_scale.h"
#include "karat/call.h"
#include "karat/moe.h"

namespace karat::kernels {
namespace {

struct Scales {
  Strided<2> of_tokens, row_of, of_rows;
  int64_t items;
};

/// Gives each route's row the scales of its token.
__global__ void __launch_bounds__(kItemThreads) permute_scales_kernel(const __grid_constant__ Scales p) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  for (int64_t item = first_item(); item < p.items; item += item_stride()) {
    const auto [route, block] = divide(item, p.of_tokens.length);
    const auto [token, choice] = divide(route, p.row_of.length);
    const int row = p.row_of.at<int>(token, choice);
    if (p.of_tokens.dtype == DType::f32) {
      const float scale = p.of_tokens.at<float>(token, block);
      if (row >= 0) p.of_rows.at<float>(row, block) = scale;
    } else if (row >= 0) {
      p.of_rows.at<uint8_t>(row, block) = p.of_tokens.at<uint8_t>(token, block);
    }
  }
}

int64_t count_blocks(int64_t extent, int64_t block) { return block > 0 ? ceil_div(extent, block) : 1; }

class Layer {
 public:
  Layer(const FusedMoeArgs& args, const Launch& launch) : args_(args), workspace_(launch.workspace) {
    const int64_t routes = args.ids.size(), experts = args.w1.shape[0];
    const int64_t n = args.out.shape[1], f = args.w2.shape[2];
    const auto indices = [&](std::initializer_list<int64_t> shape, int64_t count) {
      return TensorView::dense(workspace_.take<int>(count), DType::i32, shape);
    };
    permute_ = {.ids = args.ids,
                .order = indices({routes}, routes),
                .offsets = indices({experts + 1}, experts + 1),
                .block_expert = indices({routes}, routes),
                .row_of = indices({args.ids.shape[0], args.ids.shape[1]}, routes),
                .x = args.x,
                .y = workspace_.take_matrix(args.x.dtype, routes, n),
                .expert_offset = args.expert_offset};
    if (args.x_scale.present())
      x_scale_ = workspace_.take_matrix(args.x_scale.dtype, routes, args.x_scale.shape[1]);
    const TensorView gated = workspace_.take_matrix(args.out.dtype, routes, f);
    if (args.requantize) {
      const int64_t blocks = count_blocks(f, args.w_block_k);
      quantize_ = {
          .x = gated,
          .q = workspace_.take_matrix(DType::e4m3, routes, f),
          .scale = TensorView::dense(workspace_.take<float>(routes * blocks), DType::f32, {routes, blocks}),
          .block = {1, args.w_block_k}};
    }
    combine_ = {workspace_.take_matrix(args.out.dtype, routes, n), permute_.row_of, args.weights, args.out};
    up_ = product(permute_.y, x_scale_, args.w1, args.w1_scale, gated, {.activation = args.activation});
    down_ = product(args.requantize ? quantize_.q : gated, quantize_.scale, args.w2, args.w2_scale,
                    combine_.y, {});
    launch_ = workspace_.rest_of(launch);
  }

  [[nodiscard]] const char* declines(const Family& family) const {
    const char* reason = family.declines(up_);
    return reason != nullptr ? reason : family.declines(down_);
  }

  /// The steps take turns at what follows the tensors.
  [[nodiscard]] size_t workspace_bytes(const Family& family) const {
    return workspace_.used() + std::max({kernels::workspace_bytes(permute_, launch_),
                                         family.workspace_bytes(up_, launch_, Splitting::never),
                                         quantizes() ? kernels::workspace_bytes(quantize_, launch_) : 0,
                                         family.workspace_bytes(down_, launch_, Splitting::never),
                                         kernels::workspace_bytes(combine_, launch_)});
  }

  void run(const Family& family) const {
    kernels::run(permute_, launch_);
    if (x_scale_.present()) {
      launch_overlapped(permute_scales_kernel, grid_of_items(x_scale_.size(), launch_), launch_,
                        Scales{args_.x_scale, permute_.row_of, x_scale_, x_scale_.size()});
    }
    family.run(up_, launch_, Splitting::never);
    if (quantizes()) kernels::run(quantize_, launch_);
    family.run(down_, launch_, Splitting::never);
    kernels::run(combine_, launch_);
  }

 private:
  [[nodiscard]] bool quantizes() const { return args_.requantize && quantize_.x.size() > 0; }

  [[nodiscard]] Product product(const TensorView& a, const TensorView& a_scale, const TensorView& b,
                                const TensorView& b_scale, const TensorView& d,
                                const Epilogue& epilogue) const {
    const int* offsets = static_cast<const int*>(permute_.offsets.data);
    Product lowered =
        lower(ScaledGroupedGemmArgs{.a = a,
                                    .a_scale = a_scale,
                                    .b = b,
                                    .b_scale = b_scale,
                                    .d = d,
                                    .groups = TensorView::dense(offsets + 1, DType::i32, {b.shape[0]}),
                                    .grouping = Grouping::m_psum,
                                    .align = 1,
                                    .blocks = {1, args_.w_block_k, args_.w_block_n, args_.w_block_k},
                                    .epilogue = epilogue});
    lowered.is_scaled = b_scale.present();
    return lowered;
  }

  const FusedMoeArgs& args_;
  Workspace workspace_;
  Launch launch_;
  MoePermuteArgs permute_;
  TensorView x_scale_;
  Product up_, down_;
  BlockQuantizeArgs quantize_;
  MoeCombineArgs combine_;
};

}  // namespace

void FusedMoeArgs::check() const {
  const Checks checks("fused_moe");
  const auto reject = [](const char* rule) { throw Error(std::string("fused_moe: ") + rule); };
  checks.tensor("out", out, kFloats, {kAny, kAny});
  const int64_t t = out.shape[0], n = out.shape[1];
  checks.tensor("w2", w2, {out.dtype, DType::e4m3, DType::e5m2, DType::e2m1}, {kAny, n, kAny});
  const int64_t e = w2.shape[0], f = w2.shape[2];
  checks.that(e >= 1, "e must be at least 1", static_cast<double>(e));
  checks.tensor("w1", w1, {w2.dtype}, {e, 2 * f, n});
  const bool is_scaled = w2.dtype != out.dtype;
  checks.tensor("x", x, is_scaled ? DTypes{out.dtype, DType::e4m3} : DTypes{out.dtype}, {t, n});
  checks.tensor("ids", ids, {DType::i32}, {t, kAny});
  checks.that(ids.size() < INT32_MAX, "t * k must be below 2^31 - 1", static_cast<double>(ids.size()));
  checks.tensor("weights", weights, {DType::f32}, shape_of(ids));
  if (!activation.gated) reject("the activation must be gated");
  activation.check("fused_moe");
  if (x_scale.present() && x.dtype != DType::e4m3) reject("only an e4m3 x takes x_scale");
  if (!is_scaled) {
    if (w1_scale.present() || w2_scale.present() || requantize)
      reject("only FP8 or FP4 weights take scales or requantize");
    return;
  }
  for (const int64_t block : {w_block_n, w_block_k})
    checks.that(block >= 0, "a block's extent must be at least 0", static_cast<double>(block));
  const DTypes scales = {DType::f32, DType::e8m0};
  checks.tensor("w1_scale", w1_scale, scales,
                {e, count_blocks(2 * f, w_block_n), count_blocks(n, w_block_k)});
  checks.tensor("w2_scale", w2_scale, scales, {e, count_blocks(n, w_block_n), count_blocks(f, w_block_k)});
  if (x.dtype == DType::e4m3) checks.tensor("x_scale", x_scale, scales, {t, count_blocks(n, w_block_k)});
}

FusedMoeArgs FusedMoeArgs::from(const Call& call) {
  return {.x = call.tensor("x"),
          .w1 = call.tensor("w1"),
          .w2 = call.tensor("w2"),
          .ids = call.tensor("ids"),
          .weights = call.tensor("weights"),
          .w1_scale = call.tensor("w1_scale"),
          .w2_scale = call.tensor("w2_scale"),
          .x_scale = call.tensor("x_scale"),
          .out = call.tensor("out"),
          .activation = Activation::from(call),
          .expert_offset = static_cast<int>(call.integer("expert_offset")),
          .w_block_n = call.integer("w_block_n"),
          .w_block_k = call.integer("w_block_k"),
          .requantize = call.flag("requantize")};
}

Kernels<FusedMoeArgs> FusedMoeArgs::kernels() {
  static const auto kKernels = with_compositions<FusedMoeArgs, Layer>({});
  return kKernels;
}

}  // namespace karat::kernels
