// gemm through cuBLASLt, with the algorithm that its heuristic ranks first and split-k sums kept in f32.
//
// cuBLASLt is column-major, so it computes the transpose: d^T = B^T * A^T.
#include <memory>

#include "tools/peers/vendor.h"

namespace karat::vendor {
namespace {

using kernels::DType;
using kernels::TensorView;

/// What NVIDIA recommends for Hopper.
constexpr size_t kLargestWorkspace = size_t{32} << 20;

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cublasStatus_t (*)(Handle)>;

cublasLtHandle_t library() {
  static cublasLtHandle_t handle = nullptr;
  if (handle == nullptr) check(cublasLtCreate(&handle), "cublasLtCreate");
  return handle;
}

Owned<cublasLtMatrixLayout_t> transposed_layout(const TensorView& view) {
  const cudaDataType type = view.dtype == DType::f32   ? CUDA_R_32F
                            : view.dtype == DType::f16 ? CUDA_R_16F
                                                       : CUDA_R_16BF;
  cublasLtMatrixLayout_t layout = nullptr;
  check(cublasLtMatrixLayoutCreate(&layout, type, view.shape[1], view.shape[0], view.strides[0]),
        "cublasLtMatrixLayoutCreate");
  return {layout, cublasLtMatrixLayoutDestroy};
}

Owned<cublasLtMatmulDesc_t> describe_product(const kernels::Call& call) {
  cublasLtMatmulDesc_t product = nullptr;
  check(cublasLtMatmulDescCreate(
            &product, call.text("dtype") == "tf32" ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F,
            CUDA_R_32F),
        "cublasLtMatmulDescCreate");
  const auto set_transpose = [&](cublasLtMatmulDescAttributes_t which, char letter) {
    const cublasOperation_t operation = letter == 't' ? CUBLAS_OP_T : CUBLAS_OP_N;
    check(cublasLtMatmulDescSetAttribute(product, which, &operation, sizeof operation),
          "setting a transpose");
  };
  set_transpose(CUBLASLT_MATMUL_DESC_TRANSA, call.text("layout")[1]);
  set_transpose(CUBLASLT_MATMUL_DESC_TRANSB, call.text("layout")[0]);
  return {product, cublasLtMatmulDescDestroy};
}

class Product {
 public:
  explicit Product(const kernels::Call& call)
      : a_(call.tensor("a")),
        b_(call.tensor("b")),
        d_(call.tensor("d")),
        c_(call.flag("accumulate") ? call.tensor("c") : d_),
        beta_(call.flag("accumulate") ? 1 : 0),
        product_(describe_product(call)),
        layouts_{transposed_layout(b_), transposed_layout(a_), transposed_layout(c_), transposed_layout(d_)} {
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
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment(b_));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment(a_));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment(c_));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment(d_));
    int found = 0;
    const cublasStatus_t status =
        cublasLtMatmulAlgoGetHeuristic(library(), product_.get(), layouts_[0].get(), layouts_[1].get(),
                                       layouts_[2].get(), layouts_[3].get(), preference, 1, &chosen, &found);
    return status == CUBLAS_STATUS_SUCCESS && found > 0;
  }

  [[nodiscard]] cublasStatus_t run(const cublasLtMatmulAlgo_t& algorithm,
                                   const kernels::Launch& launch) const {
    const float alpha = 1;
    return cublasLtMatmul(library(), product_.get(), &alpha, b_.data, layouts_[0].get(), a_.data,
                          layouts_[1].get(), &beta_, c_.data, layouts_[2].get(), d_.data, layouts_[3].get(),
                          &algorithm, launch.workspace, launch.workspace_bytes,
                          static_cast<cudaStream_t>(launch.stream));
  }

 private:
  /// Of the base and the pitch, up to 256 bytes.
  static uint32_t alignment(const TensorView& view) {
    const uintptr_t bits =
        reinterpret_cast<uintptr_t>(view.data) | view.strides[0] * size_of(view.dtype) | 256;
    return static_cast<uint32_t>(bits & -bits);
  }

  TensorView a_, b_, d_, c_;
  float beta_;
  Owned<cublasLtMatmulDesc_t> product_;
  std::array<Owned<cublasLtMatrixLayout_t>, 4> layouts_;
};

/// karat calls `plan` before `run`, from one thread.
cublasLtMatmulHeuristicResult_t planned;

karat_status plan(const karat_kernel* /*self*/, const karat_call* call, karat_plan* result,
                  karat_message* message) {
  // These are the pairings that cuBLASLt documents. Its heuristic also accepts tf32 with a 16-bit output, and
  // the algorithm then writes f32.
  const DType out_dtype = kernels::Call(*call).tensor("d").dtype;
  if (out_dtype != DType::f32 && out_dtype != kernels::Call(*call).tensor("a").dtype) {
    return karat_say(message, KARAT_UNSUPPORTED, "cuBLASLt writes f32 or the dtype of the operands");
  }
  if (!Product(kernels::Call(*call)).choose(planned))
    return karat_say(message, KARAT_UNSUPPORTED, "cuBLASLt has no algorithm for it");
  result->workspace_bytes = planned.workspaceSize;
  return KARAT_OK;
}

karat_status run(const karat_kernel* /*self*/, const karat_call* raw, karat_message* message) {
  const kernels::Call call(*raw);
  const cublasStatus_t status = Product(call).run(planned.algo, call.launch());
  if (status == CUBLAS_STATUS_NOT_SUPPORTED)
    return karat_say(message, KARAT_UNSUPPORTED, "cuBLASLt refuses it");
  check(status, "cublasLtMatmul");
  return KARAT_OK;
}

}  // namespace

karat_kernel cublaslt_gemm() {
  // Not repeatable here: the algorithm depends on the addresses' alignment, which differs between karat's two
  // runs.
  return {.op = "gemm",
          .name = "cublaslt",
          .where = "strides=padded align=1 alias=true empty=false",
          .run = run,
          .plan = plan};
}

}  // namespace karat::vendor
