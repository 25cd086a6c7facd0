// getrf and geqrf through cuBLAS's batched routines.
//
// These work in place, so a call that is not in place first copies its input, and that copy is timed. The
// tables of pointers that they take are uploaded in `plan`, which is not timed and has no workspace yet.
#include <cublas_v2.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <climits>
#include <vector>

#include "tools/peers/vendor.h"

namespace karat::vendor {
namespace {

using kernels::DType;
using kernels::TensorView;

void check_cuda(cudaError_t status, const char* what) {
  if (status != cudaSuccess) throw kernels::Error(std::string(what) + ": " + cudaGetErrorString(status));
}

/// The address of each item of a batch, in device memory.
class PointerTable {
 public:
  void upload(const TensorView& view) {
    std::vector<char*> pointers(view.shape[0]);
    for (int64_t b = 0; b < view.shape[0]; ++b)
      pointers[b] = static_cast<char*>(view.data) + b * view.strides[0] * size_of(view.dtype);
    const size_t bytes = pointers.size() * sizeof(char*);
    if (bytes > capacity_) {
      check_cuda(cudaFree(table_), "freeing a pointer table");
      table_ = nullptr;
      capacity_ = 0;
      check_cuda(cudaMalloc(&table_, bytes), "allocating a pointer table");
      capacity_ = bytes;
    }
    check_cuda(cudaMemcpy(table_, static_cast<const void*>(pointers.data()), bytes, cudaMemcpyHostToDevice),
               "uploading a pointer table");
    // A copy from pageable memory may return before it arrives, and the call's stream would not wait for it.
    check_cuda(cudaStreamSynchronize(nullptr), "uploading a pointer table");
  }

  template <class T>
  [[nodiscard]] T* const* as() const {
    return static_cast<T* const*>(table_);
  }

 private:
  void* table_ = nullptr;
  size_t capacity_ = 0;
};

/// karat calls `plan` before `run`, with the same addresses and from one thread.
PointerTable matrices;
PointerTable taus;

TensorView factors_of(const kernels::Call& call) {
  return call.tensor("lu").present() ? call.tensor("lu") : call.tensor("qr");
}

karat_status plan(const karat_kernel* /*self*/, const karat_call* raw, karat_plan* /*result*/,
                  karat_message* message) {
  const kernels::Call call(*raw);
  if (std::max({call.integer("batch"), call.integer("m"), call.integer("n")}) > INT_MAX)
    return karat_say(message, KARAT_UNSUPPORTED, "cuBLAS takes 32-bit dims");
  cublas_library();
  matrices.upload(factors_of(call));
  if (call.tensor("tau").present()) taus.upload(call.tensor("tau"));
  return KARAT_OK;
}

/// A call whose input is on its way to the output, with the library on its stream.
struct InPlace {
  DType dtype;
  int batch, m, n;

  explicit InPlace(const kernels::Call& call)
      : dtype(call.tensor("a").dtype),
        batch(static_cast<int>(call.integer("batch"))),
        m(static_cast<int>(call.integer("m"))),
        n(static_cast<int>(call.integer("n"))) {
    auto* stream = static_cast<cudaStream_t>(call.launch().stream);
    check(cublasSetStream(cublas_library(), stream), "cublasSetStream");
    const TensorView a = call.tensor("a");
    void* factors = factors_of(call).data;
    if (factors == a.data) return;
    check_cuda(cudaMemcpyAsync(factors, a.data, a.size() * size_of(dtype), cudaMemcpyDeviceToDevice, stream),
               "copying the input");
  }
};

karat_status run_getrf(const karat_kernel* /*self*/, const karat_call* raw, karat_message* /*message*/) {
  const kernels::Call call(*raw);
  const InPlace p(call);
  auto* pivots = static_cast<int*>(call.tensor("pivots").data);
  auto* info = static_cast<int*>(call.tensor("info").data);
  const auto run = [&]<class T>(auto routine, T /*zero*/) {
    check(routine(cublas_library(), p.n, matrices.as<T>(), p.n, pivots, info, p.batch),
          "cublasXgetrfBatched");
  };
  if (p.dtype == DType::f32) run(cublasSgetrfBatched, float{});
  if (p.dtype == DType::f64) run(cublasDgetrfBatched, double{});
  if (p.dtype == DType::c64) run(cublasCgetrfBatched, cuComplex{});
  if (p.dtype == DType::c128) run(cublasZgetrfBatched, cuDoubleComplex{});
  return KARAT_OK;
}

karat_status run_geqrf(const karat_kernel* /*self*/, const karat_call* raw, karat_message* message) {
  const InPlace p{kernels::Call(*raw)};
  int bad_argument = 0;
  const auto run = [&]<class T>(auto routine, T /*zero*/) {
    check(routine(cublas_library(), p.m, p.n, matrices.as<T>(), p.m, taus.as<T>(), &bad_argument, p.batch),
          "cublasXgeqrfBatched");
  };
  if (p.dtype == DType::f32) run(cublasSgeqrfBatched, float{});
  if (p.dtype == DType::f64) run(cublasDgeqrfBatched, double{});
  if (p.dtype == DType::c64) run(cublasCgeqrfBatched, cuComplex{});
  if (p.dtype == DType::c128) run(cublasZgeqrfBatched, cuDoubleComplex{});
  return bad_argument == 0 ? KARAT_OK : karat_say(message, KARAT_ERROR, "cuBLAS rejects an argument");
}

}  // namespace

karat_kernel cublas_getrf() {
  return {.op = "getrf",
          .name = "cublas",
          .where = "m=n layout=col strides=dense align=1 alias=true empty=false",
          .run = run_getrf,
          .plan = plan,
          .allow = "modulus_pivots"};
}

karat_kernel cublas_geqrf() {
  return {.op = "geqrf",
          .name = "cublas",
          .where = "layout=col strides=dense align=1 alias=true empty=false",
          .run = run_geqrf,
          .plan = plan};
}

}  // namespace karat::vendor
