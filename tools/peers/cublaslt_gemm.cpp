// gemm, einsum and scaled_gemm through cuBLASLt, with the algorithm that its heuristic ranks first and
// split-k sums kept in f32.
//
// cuBLASLt is column-major, so it computes the transpose: d^T = B^T * A^T.
#include <memory>

#include "tools/peers/cublaslt_scales.h"

namespace karat::vendor {
namespace {

using kernels::DType;
using kernels::TensorView;

/// What NVIDIA recommends for Hopper.
constexpr size_t kLargestWorkspace = size_t{32} << 20;
constexpr const char* kFastAccumulation = "fp8_fast_accum";

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cublasStatus_t (*)(Handle)>;

cublasLtHandle_t library() {
  static cublasLtHandle_t handle = nullptr;
  if (handle == nullptr) check(cublasLtCreate(&handle), "cublasLtCreate");
  return handle;
}

cudaDataType data_type(DType dtype) {
  switch (dtype) {
    case DType::f16:
      return CUDA_R_16F;
    case DType::bf16:
      return CUDA_R_16BF;
    case DType::e4m3:
      return CUDA_R_8F_E4M3;
    case DType::e5m2:
      return CUDA_R_8F_E5M2;
    default:
      return CUDA_R_32F;
  }
}

/// A matrix, or a batch of them along `batch_axis` of a tensor with three axes.
class Matrices {
 public:
  Matrices(const TensorView& view, int batch_axis) : data_(view.data) {
    const bool is_batch = view.rank == 3;
    const int row_axis = is_batch ? 1 - batch_axis : 0;
    const int64_t batch_stride = is_batch ? view.strides[batch_axis] : 0;
    cublasLtMatrixLayout_t created = nullptr;
    check(cublasLtMatrixLayoutCreate(&created, data_type(view.dtype), view.shape[view.rank - 1],
                                     view.shape[row_axis], view.strides[row_axis]),
          "cublasLtMatrixLayoutCreate");
    layout_.reset(created);
    const auto set = [&](cublasLtMatrixLayoutAttribute_t which, auto value) {
      check(cublasLtMatrixLayoutSetAttribute(created, which, &value, sizeof value), "describing a batch");
    };
    set(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(is_batch ? view.shape[batch_axis] : 1));
    set(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, batch_stride);
    const uintptr_t bits = reinterpret_cast<uintptr_t>(data_) |
                           (view.strides[row_axis] | batch_stride) * size_of(view.dtype) | 256;
    alignment_ = static_cast<uint32_t>(bits & -bits);
  }

  [[nodiscard]] void* data() const { return data_; }
  [[nodiscard]] cublasLtMatrixLayout_t layout() const { return layout_.get(); }
  /// Of the base and the strides, up to 256 bytes.
  [[nodiscard]] uint32_t alignment() const { return alignment_; }

 private:
  void* data_;
  Owned<cublasLtMatrixLayout_t> layout_ = {nullptr, cublasLtMatrixLayoutDestroy};
  uint32_t alignment_ = 1;
};

/// gemm's `layout`, and the batch axes of a, b and d.
struct Form {
  std::string_view layout;
  std::array<int, 3> batch_axes{};

  static Form of(const kernels::Call& call) {
    if (call.op() != "einsum") return {call.text("layout")};
    if (call.text("expr") == "bhd_bhr_hdr") return {"tn", {1, 1, 0}};
    return {call.text("expr") == "bhr_hdr_bhd" ? "nt" : "nn", {1, 0, 1}};
  }
};

bool has_bias_or_activation(const kernels::Call& call) {
  return call.tensor("bias").present() || (call.has("kind") && call.text("kind") != "none");
}

class Product {
 public:
  Product(const karat_kernel& kernel, const kernels::Call& call)
      : form_(Form::of(call)),
        a_(call.tensor("a"), form_.batch_axes[0]),
        b_(call.tensor("b"), form_.batch_axes[1]),
        c_(call.tensor(call.flag("accumulate") ? "c" : "d"), form_.batch_axes[2]),
        d_(call.tensor("d"), form_.batch_axes[2]),
        alpha_(call.has("alpha") ? call.real("alpha") : 1),
        beta_(call.has("beta") ? call.real("beta") : static_cast<float>(call.integer("accumulate"))) {
    const bool is_scaled = call.op() == "scaled_gemm";
    const bool is_tf32 = !is_scaled && call.text("dtype") == "tf32";
    cublasLtMatmulDesc_t created = nullptr;
    check(cublasLtMatmulDescCreate(&created, is_tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F,
                                   CUDA_R_32F),
          "cublasLtMatmulDescCreate");
    product_.reset(created);
    set(CUBLASLT_MATMUL_DESC_TRANSA, form_.layout[1] == 't' ? CUBLAS_OP_T : CUBLAS_OP_N);
    set(CUBLASLT_MATMUL_DESC_TRANSB, form_.layout[0] == 't' ? CUBLAS_OP_T : CUBLAS_OP_N);
    if (has_bias_or_activation(call)) describe_epilogue(call);
    if (!is_scaled) return;
    const bool is_fast = kernel.allow != nullptr && std::string_view(kernel.allow) == kFastAccumulation;
    set(CUBLASLT_MATMUL_DESC_FAST_ACCUM, static_cast<int8_t>(is_fast ? 1 : 0));
    scales_.emplace_back(call.tensor("b_scale"), call.integer("b_block_n"));
    scales_.emplace_back(call.tensor("a_scale"), call.integer("a_block_m"));
    set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, static_cast<int32_t>(scales_[0].mode()));
    set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, static_cast<int32_t>(scales_[1].mode()));
    // The heuristic wants aligned addresses, and does not read them.
    for (const auto which : kScalePointers) set(which, a_.data());
  }

  /// Returns false if cuBLASLt has no algorithm for the case.
  bool choose(cublasLtMatmulHeuristicResult_t& chosen) const {
    cublasLtMatmulPreference_t preference = nullptr;
    check(cublasLtMatmulPreferenceCreate(&preference), "cublasLtMatmulPreferenceCreate");
    const Owned<cublasLtMatmulPreference_t> owner(preference, cublasLtMatmulPreferenceDestroy);
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t which, auto value) {
      check(cublasLtMatmulPreferenceSetAttribute(preference, which, &value, sizeof value),
            "setting a preference");
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kLargestWorkspace);
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, b_.alignment());
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, a_.alignment());
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, c_.alignment());
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, d_.alignment());
    int found = 0;
    const cublasStatus_t status =
        cublasLtMatmulAlgoGetHeuristic(library(), product_.get(), b_.layout(), a_.layout(), c_.layout(),
                                       d_.layout(), preference, 1, &chosen, &found);
    return status == CUBLAS_STATUS_SUCCESS && found > 0;
  }

  /// At the start of the workspace.
  [[nodiscard]] size_t scale_bytes() const {
    return scales_.empty() ? 0 : scales_[0].workspace_bytes() + scales_[1].workspace_bytes();
  }

  [[nodiscard]] cublasStatus_t run(const cublasLtMatmulAlgo_t& algorithm, const kernels::Launch& launch) {
    auto* const stream = static_cast<cudaStream_t>(launch.stream);
    auto* workspace = static_cast<char*>(launch.workspace);
    for (size_t s = 0; s < scales_.size(); ++s) {
      set(kScalePointers.at(s), scales_[s].arranged(workspace, stream));
      workspace += scales_[s].workspace_bytes();
    }
    return cublasLtMatmul(library(), product_.get(), &alpha_, b_.data(), b_.layout(), a_.data(), a_.layout(),
                          &beta_, c_.data(), c_.layout(), d_.data(), d_.layout(), &algorithm, workspace,
                          launch.workspace_bytes - scale_bytes(), stream);
  }

 private:
  static constexpr std::array kScalePointers = {CUBLASLT_MATMUL_DESC_A_SCALE_POINTER,
                                                CUBLASLT_MATMUL_DESC_B_SCALE_POINTER};

  template <class Setting>
  void set(cublasLtMatmulDescAttributes_t which, Setting value) {
    check(cublasLtMatmulDescSetAttribute(product_.get(), which, static_cast<const void*>(&value),
                                         sizeof(Setting)),
          "describing a product");
  }

  void describe_epilogue(const kernels::Call& call) {
    const TensorView bias = call.tensor("bias");
    const uint32_t activation = call.text("kind") == "gelu" ? uint32_t{CUBLASLT_EPILOGUE_GELU} : 0;
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, activation | (bias.present() ? uint32_t{CUBLASLT_EPILOGUE_BIAS} : 0));
    if (bias.present()) set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias.data);
  }

  Form form_;
  Matrices a_, b_, c_, d_;
  float alpha_, beta_;
  std::vector<Scales> scales_;  ///< none, or those of b and a
  Owned<cublasLtMatmulDesc_t> product_ = {nullptr, cublasLtMatmulDescDestroy};
};

/// karat calls `plan` before `run`, from one thread.
cublasLtMatmulHeuristicResult_t planned;

/// Some algorithms round the product to 16 bits before an epilogue, or before they add it to d in place.
bool may_round_twice(const kernels::Call& call) {
  const TensorView d = call.tensor("d");
  const bool is_in_place = call.flag("accumulate") && call.tensor("c").data == d.data;
  return (is_in_place || has_bias_or_activation(call)) && size_of(d.dtype) == 2;
}

const char* declines(const kernels::Call& call) {
  // These are the pairings that cuBLASLt documents. Its heuristic also accepts tf32 with a 16-bit output, and
  // the algorithm then writes f32.
  const DType dtype = call.tensor("a").dtype;
  const DType out_dtype = call.tensor("d").dtype;
  if (size_of(dtype) > 1 && out_dtype != DType::f32 && out_dtype != dtype)
    return "cuBLASLt writes f32 or the dtype of the operands";
  if (call.has("alpha") && call.real("alpha") == 0) return "cuBLASLt can leave d unwritten under alpha=0";
  for (const char* name : {"a_scale", "b_scale"}) {
    if (call.tensor(name).present() && !Scales::can_arrange(call.tensor(name)))
      return "cuBLAS copies scales that have a stride of 1";
  }
  return nullptr;
}

karat_status plan(const karat_kernel* self, const karat_call* raw, karat_plan* result,
                  karat_message* message) {
  const kernels::Call call(*raw);
  if (const char* reason = declines(call)) return karat_say(message, KARAT_UNSUPPORTED, reason);
  const Product product(*self, call);
  if (!product.choose(planned))
    return karat_say(message, KARAT_UNSUPPORTED, "cuBLASLt has no algorithm for it");
  if (may_round_twice(call))
    result->allow = self->allow != nullptr ? "fp8_fast_accum,narrow_intermediates" : "narrow_intermediates";
  // Its GELU uses the tanh instruction.
  if (call.has("kind") && call.text("kind") == "gelu")
    result->allow = may_round_twice(call) ? "fast_math,narrow_intermediates" : "fast_math";
  result->workspace_bytes = product.scale_bytes() + planned.workspaceSize;
  return KARAT_OK;
}

karat_status run(const karat_kernel* self, const karat_call* raw, karat_message* message) {
  const kernels::Call call(*raw);
  const cublasStatus_t status = Product(*self, call).run(planned.algo, call.launch());
  if (status == CUBLAS_STATUS_NOT_SUPPORTED)
    return karat_say(message, KARAT_UNSUPPORTED, "cuBLASLt refuses it");
  check(status, "cublasLtMatmul");
  return KARAT_OK;
}

}  // namespace

std::vector<karat_kernel> cublaslt_products() {
  static const std::string kFp8 =
      "layout=nt a_dtype=e4m3,e5m2 b_dtype=e4m3,e5m2 scale_dtype=f32 head_mid=0 k%16=0 strides=padded "
      "align=16 "
      "a_scale.strides=any a_scale.align=4 b_scale.strides=any b_scale.align=4 alias=true empty=false ";
  static const std::string kPerBlock =
      kFp8 + "a_block_m=1 a_block_k=128 b_block_n=1,128 b_block_k=128 m%4=0 n%4=0";
  static const std::string kPerTensor = kFp8 + "a_block_m=0 a_block_k=0 b_block_n=0 b_block_k=0";
  // Not repeatable here: the algorithm depends on the addresses' alignment, which differs between karat's two
  // runs.
  const auto kernel = [](const char* op, const char* name, const char* where, const char* allow = nullptr) {
    return karat_kernel{.op = op, .name = name, .where = where, .run = run, .plan = plan, .allow = allow};
  };
  return {kernel("gemm", "cublaslt",
                 "strides=padded align=1 alias=true empty=false options=alpha,beta,bias kind=none,gelu "
                 "epilogue=act with_aux=false bias.align=16"),
          kernel("einsum", "cublaslt", "expr!=bmk_bnk_mn strides=padded align=1 alias=true empty=false"),
#if CUBLAS_VERSION >= 120900  // the first with f32 block scales
          kernel("scaled_gemm", "per_block", kPerBlock.c_str()),
#endif
          kernel("scaled_gemm", "per_tensor", kPerTensor.c_str()),
          kernel("scaled_gemm", "fast_accum", kPerTensor.c_str(), kFastAccumulation)};
}

}  // namespace karat::vendor
