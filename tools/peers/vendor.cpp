#include "tools/peers/vendor.h"

const karat_backend* karat_get_backend() {
  static const std::vector<karat_kernel> kKernels = [] {
    std::vector<karat_kernel> kernels = karat::vendor::cublaslt_products();
    kernels.insert(kernels.end(), {karat::vendor::cublas_getrf(), karat::vendor::cublas_geqrf()});
    return kernels;
  }();
  static const std::string kVersions = "cuBLASLt " + std::to_string(cublasLtGetVersion());
  static const karat_backend kBackend = {.abi_version = KARAT_ABI_VERSION,
                                         .device = KARAT_DEVICE_CUDA,
                                         .kernels = kKernels.data(),
                                         .num_kernels = static_cast<int32_t>(kKernels.size()),
                                         .versions = kVersions.c_str()};
  return &kBackend;
}
