// The arguments of weight_only_gemm, and its kernels.
#include "gemm/weight_only.h"

#include "common/checks.h"
#include "gemm/families.h"
#include "gemm/workspace.h"
#include "karat/call.h"

namespace karat::kernels {
namespace {

constexpr int64_t kBlockTerms = 32, kBlockBytes = 18;  // of q4_0

int64_t count_of(int64_t x, int64_t each) { return (x + each - 1) / each; }

Stack stack_of(const TensorView& view) {
  return {view.data, view.dtype, view.shape[0], view.shape[1], 0, view.strides[0], view.strides[1]};
}

/// The weights as 16-bit numbers in the workspace, and then a dense product.
class Dequantized {
 public:
  Dequantized(const WeightOnlyGemmArgs& args, const Launch& launch)
      : args_(args),
        workspace_(launch.workspace),
        wide_(workspace_.take_matrix(args.a.dtype, args.d.shape[1], args.a.shape[1])),
        launch_(workspace_.rest_of(launch)),
        product_(lower(GemmArgs{.a = args.a, .b = wide_, .d = args.d})) {}

  [[nodiscard]] const char* declines(const Family& family) const { return family.declines(product_); }
  [[nodiscard]] size_t workspace_bytes(const Family& family) const {
    return workspace_.used() + family.workspace_bytes(product_, launch_, Splitting::allowed);
  }

  /// No model could keep its weights in 16 bits, so this leaves nothing to prepare.
  void run(const Family& family) const {
    if (args_.steps == Steps::prepare) return;
    dequantize_weights(Weights::of(args_), wide_, launch_);
    family.run(product_, launch_, Splitting::allowed);
  }

 private:
  const WeightOnlyGemmArgs& args_;
  Workspace workspace_;
  TensorView wide_;
  Launch launch_;
  Product product_;
};

}  // namespace

Weights Weights::of(const WeightOnlyGemmArgs& args) {
  const int64_t k = args.a.shape[1];
  const int64_t group = args.packing == WeightPacking::q4_0 ? kBlockTerms
                        : args.group > 0 && args.group < k  ? args.group
                                                            : std::max<int64_t>(k, 1);
  return {.code = stack_of(args.code),
          .scale = stack_of(args.scale),
          .zero = stack_of(args.zero),
          .group_index = stack_of(args.group_index),
          .packing = args.packing,
          .n = args.d.shape[1],
          .k = k,
          .group = group,
          .zero_offset = args.zero.present() ? args.zero_offset : 0};
}

void WeightOnlyGemmArgs::check() const {
  const Checks checks("weight_only_gemm");
  checks.tensor("d", d, kFloats, {kAny, kAny});
  checks.tensor("a", a, {DType::f16, DType::bf16}, {d.shape[0], kAny});
  const int64_t n = d.shape[1], k = a.shape[1];
  if (packing == WeightPacking::q4_0) {
    if (scale.present() || zero.present() || group_index.present())
      throw Error("weight_only_gemm: q4_0 takes no scale, zero or group_index");
    return checks.tensor("code", code, {DType::u8}, {n, count_of(k, kBlockTerms) * kBlockBytes});
  }
  const int64_t words_across = count_of(n, kCodesPerWord);
  checks.tensor("code", code, {DType::i32},
                packing == WeightPacking::k8 ? std::vector{count_of(k, kCodesPerWord), n}
                                             : std::vector{k, words_across});
  checks.that(group >= 0, "group must be at least 0", static_cast<double>(group));
  checks.that(zero_offset == 0 || zero_offset == 1, "zero_offset must be 0 or 1", zero_offset);
  const int64_t groups = group > 0 ? count_of(k, group) : 1;
  checks.tensor("scale", scale, {a.dtype}, {groups, n});
  if (zero.present())
    checks.tensor("zero", zero, {DType::u8, DType::i32},
                  {groups, zero.dtype == DType::i32 ? words_across : n});
  if (group_index.present()) checks.tensor("group_index", group_index, {DType::i32}, {k});
}

WeightOnlyGemmArgs WeightOnlyGemmArgs::from(const Call& call) {
  return {.a = call.tensor("a"),
          .code = call.tensor("code"),
          .scale = call.tensor("scale"),
          .zero = call.tensor("zero"),
          .group_index = call.tensor("group_index"),
          .d = call.tensor("d"),
          .packing = call.choice<WeightPacking>("packing", {"k8", "n8", "q4_0"}),
          .group = call.integer("group"),
          .zero_offset = static_cast<int>(call.integer("zero_offset"))};
}

Kernels<WeightOnlyGemmArgs> WeightOnlyGemmArgs::kernels() {
  static const auto kKernels = with_compositions<WeightOnlyGemmArgs, Dequantized>({streaming_kernel()});
  return kKernels;
}

}  // namespace karat::kernels
